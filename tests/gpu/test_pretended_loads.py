"""What a load and a gather ask of CUDA, with the CPU playing the GPU."""

import threading
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import lightning_ckpt
from lightning_ckpt import CorruptCheckpointError, SafeCheckpointIO
from lightning_ckpt.formats import transfers
from lightning_ckpt.formats.opening import open_checkpoint
from lightning_ckpt.formats.sharded import safetensors_reader
from lightning_ckpt.shard import Shard
from lightning_ckpt.storage.local import files
from tests.support.compare import assert_same, whole
from tests.support.pretend_gpu import is_on_gpu, pretend_gpu, the_package_asks, to_gpu
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, every_epoch, make_strategy, make_trainer

MIB = 1 << 20


@pytest.fixture
def gpu():
    """The slabs are small, so that a small load goes round the ring several times."""
    small_slabs = mock.patch.object(transfers, "SLAB_SIZE", 4 * MIB)
    with pretend_gpu() as gpu, small_slabs, mock.patch.object(safetensors_reader, "_PIECE_SIZE", 2 * MIB):
        yield gpu


def saved(root, state):
    SafeCheckpointIO(layout="shards").save_checkpoint(state, root / "a.ckpt")
    return root / "a.ckpt"


def read(path, shards_by_key):
    with open_checkpoint(path) as reader:
        for key, shards in shards_by_key.items():
            reader.tensors.start_reading(key, shards)
        reader.tensors.finish_reading()


def test_reads_for_a_gpu_overlap_and_go_through_bounded_pinned_memory(tmp_path, gpu):
    state = {f"tensor{index}": torch.rand(MIB // 8) for index in range(80)}
    targets = {key: to_gpu(torch.zeros_like(tensor)) for key, tensor in state.items()}
    path, read_into, two_at_once = saved(tmp_path, state), files.Reader.read_into, threading.Barrier(2, timeout=10)
    first_two = iter(range(2))

    def meet_another_read(file, offset, into):
        if len(into) == MIB // 2 and next(first_two, None) is not None:
            two_at_once.wait()
        return read_into(file, offset, into)

    with mock.patch.object(files.Reader, "read_into", meet_another_read), mock.patch("os.cpu_count", return_value=2):
        read(path, {key: [Shard((0,), tensor)] for key, tensor in targets.items()})
    assert_same(targets, state)
    assert (gpu.pageable_bytes, sum(gpu.pinned.values())) == (0, 16 * MIB)


def test_so_do_those_of_a_load_that_is_mapped_to_a_gpu(tmp_path, gpu):
    state = {f"tensor{index}": torch.rand(MIB // 8) for index in range(9)}
    loaded = lightning_ckpt.load(saved(tmp_path, state), map_location="cuda")
    assert_same(loaded, state)
    assert (gpu.pageable_bytes, all(map(is_on_gpu, loaded.values()))) == (0, True)


class OnGpu(Net):
    """It trains only its last layer, as a LoRA run trains little of its model."""

    def configure_model(self):
        self.layers[:-1].requires_grad_(False)
        super().configure_model()
        list(map(to_gpu, self.parameters()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.layers[-1].parameters(), lr=0.01)


class SeesTheWeights(OnGpu):
    """Its hook keeps a load from filling the weights in place."""

    def on_load_checkpoint(self, checkpoint):
        pass


def count_what_a_load_allocates(root, strategy, kind):
    def trainer(**options):
        return make_trainer(root, strategy=make_strategy(strategy), plugins=[SafeCheckpointIO()], epochs=1, **options)

    (saving := trainer(enable_checkpointing=False)).fit(saved := OnGpu())
    saving.save_checkpoint(root / "a.ckpt")
    counts = []
    for run in ("fit", "test"):
        with pretend_gpu() as gpu:
            getattr(trainer(enable_checkpointing=False), run)(loaded := kind(seed=1), ckpt_path=root / "a.ckpt")
        loaded.layers.reshard()
        assert_same(whole(dict(loaded.named_parameters())), whole(dict(saved.named_parameters())))
        counts.append(gpu.allocated_bytes)
    return counts, sum(parameter.to_local().nbytes for parameter in saved.layers[-1].parameters())


@pytest.mark.parametrize("kind", [OnGpu, SeesTheWeights])
@pytest.mark.parametrize("strategy", ["fsdp2", pytest.param("gathered", marks=pytest.mark.slow)])
def test_a_load_puts_on_the_gpu_at_most_what_gradients_will_take_anyway(tmp_path, strategy, kind):
    for counts, trained_bytes in reuse_ranks(2, count_what_a_load_allocates, tmp_path, strategy, kind):
        fills_in_place = (strategy, kind) == ("fsdp2", OnGpu)
        assert counts == [0 if fills_in_place else trained_bytes, 0]


@pytest.mark.parametrize("place", [to_gpu, torch.detach])
@pytest.mark.parametrize(
    "box",
    [(slice(0, 3), slice(0, 700), slice(0, 1001)), (slice(1, 3), slice(5, 699), slice(500, 777)), (slice(2, 3),) * 3],
    ids=["whole", "inner", "one value"],
)
def test_any_box_of_a_tensor_larger_than_a_slab_arrives(tmp_path, gpu, place, box):
    values = torch.rand(3, 700, 1001)
    dense, transposed = (
        place(torch.zeros(values[box].shape)),
        place(torch.zeros(values[box].shape[::-1])).permute(2, 1, 0),
    )
    path, offset = saved(tmp_path, {"whole": values}), tuple(span.start for span in box)
    for target in (dense, transposed):
        read(path, {"whole": [Shard(offset, target)]})
        assert_same(target, values[box])


def test_damaged_bytes_never_reach_the_gpu(tmp_path, gpu):
    path, target = saved(tmp_path, {"ones": torch.ones(6 * MIB)}), to_gpu(torch.ones(6 * MIB))
    with next(path.glob("*/*.safetensors")).open("r+b") as file:
        file.seek(3 * MIB)
        file.write(b"damage")
    with pytest.raises(CorruptCheckpointError, match="checksum mismatch in 'ones'"):
        read(path, {"ones": [Shard((0,), target)]})
    assert (bool(target.eq(1).all()), len(gpu.default_stream.queue)) == (True, 0)


def fit_with_scores_on_a_gpu(root):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:1"):
        saving, plugins = every_epoch(root, monitor="score"), [SafeCheckpointIO(layout="shards")]
        make_trainer(root, saving, strategy="ddp", plugins=plugins).fit(WithOwnState())


class WithOwnState(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = torch.full((9,), self.global_rank)


@pytest.mark.filterwarnings("ignore:.*differs by rank")
def test_a_shard_directory_from_a_gpu_loads_on_a_host_without_one(tmp_path):
    reuse_ranks(2, fit_with_scores_on_a_gpu, tmp_path)
    assert b"cuda:1" in next(tmp_path.glob("1.ckpt/*/skeleton.pt")).read_bytes()
    for map_location, device in [(None, "cpu"), ({}, "cpu"), (lambda *_: None, "cpu"), ({"cpu": "meta"}, "meta")]:
        checkpoint = lightning_ckpt.load(tmp_path / "1.ckpt", map_location=map_location)
        (scores,) = (state for state in checkpoint["callbacks"].values() if "best_model_score" in state)
        assert {scores["best_model_score"].device.type, checkpoint["own"].device.type} == {device}


def gather_offloaded_shards(root):
    def as_nccl(tensor):
        assert is_on_gpu(tensor) or not the_package_asks(), "No backend type associated with device type cpu"
        return full_tensor(tensor)

    full_tensor = DTensor.full_tensor
    on_gpu = property(lambda _: "cuda" if the_package_asks() else "cpu", lambda *_: None)
    trainer = make_trainer(root, strategy=make_strategy("gathered"), plugins=[SafeCheckpointIO()], epochs=1)
    trainer.fit(Net())
    trainer.save_checkpoint(root / "on-cpu.ckpt")
    offloaded = mock.patch.object(DeviceMesh, "device_type", on_gpu, create=True)
    with pretend_gpu(), offloaded, mock.patch.object(DTensor, "full_tensor", as_nccl):
        trainer.save_checkpoint(root / "offloaded.ckpt")


def test_offloaded_shards_go_to_the_meshs_device_for_a_gather(tmp_path):
    reuse_ranks(2, gather_offloaded_shards, tmp_path)
    assert_same(
        *(lightning_ckpt.load(tmp_path / f"{name}.ckpt")["optimizer_states"] for name in ("offloaded", "on-cpu"))
    )
