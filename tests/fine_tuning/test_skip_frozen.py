"""`skip_frozen` saves only what has changed and loses nothing, and `initial_weights` gives way to a resume."""

import logging

import lightning as L
import pytest
import torch
from peft import LoraConfig

import lightning_ckpt
from examples.fine_tune import FineTune
from lightning_ckpt import CheckpointError, SafeCheckpointCallback
from lightning_ckpt.formats.content_hash import hash_of, hash_of_shard, joined_hash
from lightning_ckpt.shard import Shard
from lightning_ckpt.storage import size_of
from tests.fine_tuning.support import TOKENS, Tuned, fit, from_pretrained, logits, save_pretrained
from tests.support.compare import assert_same
from tests.support.faults import logged
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, every_epoch, make_trainer


def saved_names(path):
    return set(lightning_ckpt.load(path)["state_dict"])


def stop_and_resume(root, pretrained, strategy, layout):
    options = {"strategy": strategy, "layout": layout, "epochs": 2, "skip_frozen": True}
    straight = fit(root / "a", Tuned(pretrained), **options)
    return straight, fit(root / "b", Tuned(pretrained, seed=1), resume=root / "a/0.ckpt", **options)


@pytest.mark.parametrize(
    ("size", "strategy", "layout"),
    [(1, "auto", "file"), (1, "auto", "shards"), (2, "ddp", "file"), (2, "fsdp2", "shards"), (2, "gathered", "auto")],
)
def test_only_the_adapter_is_saved_and_the_resume_is_exact(tmp_path, qwen3, size, strategy, layout):
    for straight, resumed in reuse_ranks(size, stop_and_resume, tmp_path, qwen3, strategy, layout):
        assert resumed.losses == straight.losses[2:]
        assert_same(resumed.end, straight.end)
    for path in (tmp_path / "a/1.ckpt", tmp_path / "b/1.ckpt"):
        assert saved_names(path) == {name for name in straight.end["weights"] if "lora_" in name}


def test_a_checkpoint_is_hardly_larger_than_what_is_trained(tmp_path, layout):
    pretrained = save_pretrained(tmp_path / "base", hidden_size=1024, intermediate_size=1024, shard_size="1GB")
    adapter = LoraConfig(r=16, target_modules="all-linear")
    fit(tmp_path / "a", module := Tuned(pretrained, adapter), layout=layout, skip_frozen=True)
    trained = 3 * sum(value.nbytes for value in module.parameters() if value.requires_grad)  # Adam has two moments.
    assert size_of(tmp_path / "a/0.ckpt") < 1.1 * trained
    with logged(logging.INFO, "lightning.pytorch") as messages:
        fit(tmp_path / "b", Tuned(pretrained, adapter), layout=layout, epochs=2)
    assert size_of(tmp_path / "b/0.ckpt") > 5 * trained
    assert sum("skip_frozen=True" in message for message in messages) == 1


def train_or_fail(root, pretrained, strategy, resume=None):
    try:
        return fit(root, Tuned(pretrained), strategy=strategy, epochs=1 + bool(resume), resume=resume, skip_frozen=True)
    except CheckpointError as error:
        return str(error)


@pytest.mark.parametrize(("saving", "loading"), [((2, "fsdp2"), (1, "auto")), ((1, "auto"), (2, "fsdp2"))])
def test_the_base_is_recognized_on_any_number_of_ranks(tmp_path, qwen3, other_qwen3, saving, loading):
    first, *_ = reuse_ranks(saving[0], train_or_fail, tmp_path / "a", qwen3, saving[1])
    arguments = loading[1], tmp_path / "a/0.ckpt"
    for resumed in reuse_ranks(loading[0], train_or_fail, tmp_path / "b", qwen3, *arguments):
        assert_same(resumed.start, first.end)
    for message in reuse_ranks(loading[0], train_or_fail, tmp_path / "c", other_qwen3, *arguments):
        assert "was saved on another base" in message
        assert "embed_tokens.weight" in message


class Frozen(Net):
    """Only its last layer is trained. At step 1, its last rank changes one frozen value behind autograd's back."""

    def __init__(self):
        super().__init__()
        self.layers[:3].requires_grad_(False)

    def on_train_batch_end(self, *_):
        if self.global_step == 1 and self.global_rank == self.trainer.world_size - 1:
            self.layers.reshard() if hasattr(self.layers, "reshard") else None
            weight = self.layers[2].weight
            getattr(weight, "_local_tensor", weight).detach().numpy()[-1, -1] += 1


def change_without_a_gradient(root, strategy):
    straight = fit(root / "a", Frozen(), strategy=strategy, epochs=2, skip_frozen=True)
    return straight, fit(root / "b", Frozen(), strategy=strategy, epochs=2, skip_frozen=True, resume=root / "a/0.ckpt")


@pytest.mark.parametrize(("size", "strategy"), [(1, "auto"), (2, "fsdp2")])
def test_what_changes_without_a_gradient_is_saved_and_stays_saved(tmp_path, size, strategy):
    for straight, resumed in reuse_ranks(size, change_without_a_gradient, tmp_path, strategy):
        assert_same(resumed.end, straight.end)
    changed = {"1.running_mean", "1.running_var", "1.num_batches_tracked", "2.weight", "3.weight", "3.bias"}
    for path in (tmp_path / "a/0.ckpt", tmp_path / "b/1.ckpt"):
        assert saved_names(path) == {f"layers.{name}" for name in changed}


def test_a_resume_in_double_precision_still_leaves_out_the_base(tmp_path):
    for epochs, resume in ((1, None), (2, tmp_path / "0.ckpt")):
        callbacks = SafeCheckpointCallback(skip_frozen=True), every_epoch(tmp_path)
        make_trainer(tmp_path, *callbacks, epochs=epochs, precision="64-true").fit(Frozen(), ckpt_path=resume)
    assert saved_names(tmp_path / "1.ckpt") == saved_names(tmp_path / "0.ckpt")


def test_every_way_to_load_completes_the_weights_or_refuses(tmp_path, qwen3, other_qwen3, layout):
    fit(tmp_path, trained := Tuned(qwen3), layout=layout, skip_frozen=True)
    path, loader = tmp_path / "0.ckpt", torch.utils.data.DataLoader(TOKENS, batch_size=8)

    def validate(pretrained):
        make_trainer(tmp_path, SafeCheckpointCallback()).validate(module := Tuned(pretrained, seed=1), loader, path)
        return module

    def load_weights(pretrained):
        lightning_ckpt.load_weights(module := Tuned(pretrained, seed=1), path)
        return module

    def load_from_checkpoint(pretrained):
        return lightning_ckpt.load_from_checkpoint(Tuned, path, pretrained=pretrained, seed=1)

    def fabric_load(pretrained):
        lightning_ckpt.attach(fabric := L.Fabric(accelerator="cpu"))
        fabric.load(path, {"state_dict": (module := Tuned(pretrained, seed=1))})
        return module

    for load in (validate, load_weights, load_from_checkpoint, fabric_load):
        assert_same(logits(load(qwen3).model), logits(trained.model))
        with pytest.raises(CheckpointError, match="another base"):
            load(other_qwen3)


def test_a_weight_that_was_left_out_is_still_extra_for_a_model_without_it(tmp_path):
    (larger := Net(extra=True)).layers.extra.requires_grad_(False)
    fit(tmp_path, larger, skip_frozen=True)
    with pytest.raises(CheckpointError, match=r"no place for 'layers\.extra\.weight'"):
        lightning_ckpt.load_weights(Net(), path := tmp_path / "0.ckpt")
    with pytest.raises(RuntimeError, match=r"Unexpected key.*layers\.extra\.weight"):
        make_trainer(tmp_path, SafeCheckpointCallback()).test(Net(), ckpt_path=path)
    lightning_ckpt.load_from_checkpoint(Net, path, extra=False, strict=False)


def test_stock_lightning_does_not_take_such_a_file_for_whole(tmp_path, qwen3):
    fit(tmp_path, Tuned(qwen3), skip_frozen=True)
    with pytest.raises(RuntimeError, match="Missing key"):
        Tuned.load_from_checkpoint(tmp_path / "0.ckpt", pretrained=qwen3)


def from_the_meta_device(root, pretrained, strategy, skip_frozen):
    options = {"strategy": strategy, "epochs": 2, "skip_frozen": skip_frozen, "initial_weights": pretrained}
    torch.manual_seed(0)
    straight = fit(root / "a", FineTune(str(pretrained)), **options)
    return straight, fit(root / "b", FineTune(str(pretrained)), resume=root / "a/0.ckpt", **options)


@pytest.mark.sampled
@pytest.mark.parametrize("skip_frozen", [True, False])
@pytest.mark.parametrize(("size", "strategy"), [(1, "auto"), (2, "fsdp2"), (2, "ddp")])
def test_initial_weights_start_a_run_and_give_way_to_a_resume(tmp_path, qwen3, size, strategy, skip_frozen):
    embedding = from_pretrained(qwen3).model.embed_tokens.weight.detach()
    for straight, resumed in reuse_ranks(size, from_the_meta_device, tmp_path, qwen3, strategy, skip_frozen):
        assert_same(straight.start["weights"]["model.base_model.model.lm_head.weight"], embedding)
        assert resumed.losses == straight.losses[2:]
        assert_same(resumed.end, straight.end)


def test_initial_weights_are_not_read_when_a_checkpoint_has_them_all(tmp_path):
    torch.save(Net(seed=5).state_dict(), initial := tmp_path / "initial.pt")
    first = fit(tmp_path, Net(), initial_weights=initial, resume="last")
    assert_same(first.start["weights"], dict(Net(seed=5).state_dict()))
    initial.unlink()
    second = fit(tmp_path, Net(), initial_weights=initial, epochs=2, resume=tmp_path / "0.ckpt")
    assert_same(second.start, first.end)
    with pytest.raises(CheckpointError, match=r"initial\.pt"):
        fit(tmp_path / "new", Net(), initial_weights=initial)


def test_an_evaluation_before_the_fit_does_not_pass_for_one_of_the_initial_weights(tmp_path):
    torch.save(Net(seed=5).state_dict(), initial := tmp_path / "initial.pt")
    with pytest.warns(UserWarning, match="uses the module as it is"):
        make_trainer(tmp_path, SafeCheckpointCallback(initial_weights=initial)).test(Net(), verbose=False)
    make_trainer(tmp_path, SafeCheckpointCallback(initial_weights=initial)).test(
        module := Net().to("meta"), verbose=False
    )
    assert_same(dict(module.state_dict()), dict(Net(seed=5).state_dict()))


def test_the_hash_is_pinned_adds_up_over_shards_and_sees_small_changes():
    values = torch.arange(24.0).view(2, 3, 4)
    dtypes = (torch.float32, torch.bfloat16, torch.int64, torch.uint8)
    assert [hash_of(values.to(dtype)) for dtype in dtypes] == [
        "3dd6483d9a800000",
        "9dae3dd6483d9a80",
        "d42a638d00faf548",
        "23a092480fa94390",
    ]
    for tensor in (values.to(dtype) for dtype in dtypes):
        for dim in range(3):
            starts = [tuple(start * (axis == dim) for axis in range(3)) for start in (0, 1)]
            shards = map(Shard, starts, tensor.tensor_split([1], dim))
            assert joined_hash(hash_of_shard(shard, (2, 3, 4)) for shard in shards) == hash_of(tensor)
    changed = (values.flip(0), values.flip(2), -values, values.nextafter(values + 1))
    assert len({hash_of(tensor) for tensor in (values, *changed)}) == 5
