"""A real Qwen3 with torchao FP8 all-gather, under FSDP2, tensor parallelism and both."""

import pytest
import safetensors.torch
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode

import lightning_ckpt
from examples.fp8_qwen3 import Qwen3
from lightning_ckpt import SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.files import run_python, stored_tensors
from tests.support.ranks import reuse_ranks
from tests.support.training import Record, every_epoch, make_trainer

MESHES = [(2, 1), (1, 2), (2, 2)]


def fit(root, mesh, epochs, resume=None, plugin=True, module=Qwen3, saves=True, **hyperparameters):
    record = Record()
    strategy = ModelParallelStrategy(*mesh) if mesh else "auto"
    options = {"strategy": strategy, "plugins": [SafeCheckpointIO()] if plugin else None, "enable_checkpointing": saves}
    trainer = make_trainer(root, record, *[every_epoch(root)] * saves, epochs=epochs, **options)
    trainer.fit(module(seed=1 if resume else 0, **hyperparameters), ckpt_path=resume)
    return record


def fit_on(mesh, root, epochs, **options):
    return reuse_ranks(mesh[0] * mesh[1] if mesh else 1, fit, root, mesh, epochs, **options)


@pytest.fixture(scope="module", params=MESHES, ids=str)
def saved(request, tmp_path_factory):
    """A mesh, the checkpoint after two epochs on it, and the state that torch gathered at that moment."""
    root = tmp_path_factory.mktemp("qwen3")
    return request.param, root / "1.ckpt", fit_on(request.param, root, 2)[0].end


def hand_shards_to_safetensors(root, mesh):
    module = Qwen3()
    make_trainer(root, epochs=1, strategy=ModelParallelStrategy(*mesh), enable_checkpointing=False).fit(module)
    local = {k: v.to_local() if isinstance(v, DTensor) else v for k, v in module.state_dict().items()}
    with pytest.raises(RuntimeError, match="invalid python storage"):
        safetensors.torch.save_file(local, root / "weights.safetensors")


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_plain_safetensors_fails_on_these_weights(tmp_path, mesh):
    reuse_ranks(mesh[0] * mesh[1], hand_shards_to_safetensors, tmp_path, mesh)


@pytest.mark.sampled(at_least=1)
def test_the_shards_are_high_precision_safetensors_with_each_byte_once(saved):
    mesh, checkpoint, state = saved
    files = stored_tensors(checkpoint)
    weights = [tensors for name, tensors in files.items() if name.startswith("weights-")]
    assert len(weights) == mesh[0] * mesh[1]
    for name, expected in state["weights"].items():
        parts = [tensors[name] for tensors in weights if name in tensors]
        assert {part.dtype for part in parts} == {torch.float32}
        assert_same(torch.cat([part.flatten() for part in parts]).sort().values, expected.flatten().sort().values)
        assert "mlp" not in name or len(parts) == len(weights)
    moments = [tensor for fields in state["moments"].values() for tensor in fields.values()]
    on_disk = sum(t.nbytes for tensors in files.values() for name, t in tensors.items() if "callbacks." not in name)
    assert on_disk == sum(tensor.nbytes for tensor in (*state["weights"].values(), *moments))


@pytest.mark.sampled(at_least=1)
def test_a_resumed_run_ends_with_the_bits_of_one_that_never_saved(saved, tmp_path):
    mesh, checkpoint, _ = saved
    references = fit_on(mesh, tmp_path, 4, plugin=False, saves=False)
    for resumed, reference in zip(fit_on(mesh, tmp_path, 4, resume=checkpoint), references, strict=True):
        assert resumed.losses == reference.losses[4:]
        assert_same(resumed.end, reference.end)


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("mesh", [None, (1, 1), (3, 1), (4, 1), *MESHES], ids=str)
def test_any_other_mesh_resumes_with_equal_tensors(saved, tmp_path, mesh):
    _, checkpoint, state = saved
    # FSDP2's FP8 all-gather needs even shards, so three ranks train in high precision.
    for record in fit_on(mesh, tmp_path, 3, resume=checkpoint, fp8=mesh != (3, 1)):
        assert_same(record.start, state)
        assert record.losses


READ_ALONE = """
import sys
sys.modules["torchao"] = None  # importing it now fails
import torch, lightning_ckpt
checkpoint = lightning_ckpt.load(sys.argv[1], weights_only=True)
assert "lightning" not in sys.modules
from examples.fp8_qwen3 import Qwen3
module = lightning_ckpt.load_from_checkpoint(Qwen3, sys.argv[1], fp8=False)
assert not torch.distributed.is_initialized()
moments = checkpoint["optimizer_states"][0]["state"]
torch.save([dict(checkpoint["state_dict"]), moments, dict(module.state_dict())], sys.argv[2])
"""


@pytest.mark.slow
def test_one_process_reads_it_without_torchao_or_a_process_group(saved, tmp_path):
    _, checkpoint, state = saved
    run_python("-c", READ_ALONE, checkpoint, tmp_path / "read.pt")
    assert_same(torch.load(tmp_path / "read.pt"), [state["weights"], state["moments"], state["weights"]])


def count_collectives(root, distributed):
    strategy = ModelParallelStrategy(2, 2, save_distributed_checkpoint=distributed)
    trainer = make_trainer(root, epochs=1, strategy=strategy, plugins=[SafeCheckpointIO()], enable_checkpointing=False)
    trainer.fit(Qwen3())
    with CommDebugMode() as collectives:
        trainer.save_checkpoint(root / "a.ckpt")
    return {str(operation) for operation in collectives.get_comm_counts() if "gather" in str(operation)}


def test_no_rank_gathers_unless_the_user_asks_lightning_to(tmp_path):
    assert not any(reuse_ranks(4, count_collectives, tmp_path, distributed=True))
    assert all(reuse_ranks(4, count_collectives, tmp_path, distributed=False))


def test_tied_embeddings_are_written_once_and_come_back_tied(tmp_path):
    state = fit_on((2, 1), tmp_path, 1, tied=True)[0].end
    assert not any("model.lm_head.weight" in tensors for tensors in stored_tensors(tmp_path / "0.ckpt").values())
    weights = lightning_ckpt.load(tmp_path / "0.ckpt")["state_dict"]
    assert weights["model.lm_head.weight"].data_ptr() == weights["model.model.embed_tokens.weight"].data_ptr()
    assert_same(fit_on((2, 2), tmp_path, 2, tied=True, resume=tmp_path / "0.ckpt")[0].start, state)


class PrecomputesScales(Qwen3):
    """torchao's recommended loop, which caches each weight's scale."""

    def on_fit_start(self):
        self.precompute()

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.precompute()

    def precompute(self):
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

        precompute_float8_dynamic_scale_for_fsdp(self.model)


def test_a_scale_cached_for_the_old_weights_does_not_survive_a_resume(tmp_path):
    losses = {}
    for plugin in (True, False):
        root, options = tmp_path / str(plugin), {"module": PrecomputesScales, "plugin": plugin}
        reference = fit_on((2, 1), root, 3, **options)[0].losses[4:]
        losses[plugin] = fit_on((2, 1), root, 3, resume=root / "1.ckpt", **options)[0].losses
    assert losses[True] == reference
    assert losses[False] != reference


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_a_directory_that_stock_lightning_wrote_resumes_exactly(tmp_path, mesh):
    reference = fit_on(mesh, tmp_path, 3, plugin=False)[0]
    assert (tmp_path / "1.ckpt" / "meta.pt").exists()
    resumed = fit_on(mesh, tmp_path / "resumed", 3, resume=tmp_path / "1.ckpt")[0]
    assert resumed.losses == reference.losses[4:]
    assert_same(resumed.end, reference.end)


def test_one_device_writes_fp8_weights_as_plain_tensors(tmp_path):
    for plugin, plain in ((True, True), (False, False)):
        root = tmp_path / str(plugin)
        fit_on(None, root, 1, plugin=plugin)
        assert (b"torchao" not in (root / "0.ckpt").read_bytes()) == plain
