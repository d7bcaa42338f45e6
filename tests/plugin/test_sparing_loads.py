"""A resume fills the live weights instead of copying them, and an evaluation leaves the optimizer's state on disk."""

import copy
import os
from contextlib import contextmanager
from unittest import mock

import lightning as L
import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError, SafeCheckpointIO
from lightning_ckpt.engine import sparing
from lightning_ckpt.formats.arena import Arena
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.storage.local import page_cache
from tests.support.compare import assert_same, whole
from tests.support.files import data_directory, flip_bit_in, save
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer

WIDTH = 300
WEIGHT_BYTES = 4 * WIDTH * WIDTH  # Its one large weight has these, and Adam has twice as many for it.


@contextmanager
def counted_reads():
    """Counts the bytes of tensors that are read, and those for which the load takes new memory."""
    sizes, fetch, allocate = {"read": [], "allocated": []}, BlockReader._fetch, Arena.allocate

    def count_read(self, file, offset, into, is_cold):
        sizes["read"].append(len(into))  # Several threads call this at once.
        return fetch(self, file, offset, into, is_cold)

    def count_allocation(self, size, file_offset):
        sizes["allocated"].append(size)
        return allocate(self, size, file_offset)

    with mock.patch.object(BlockReader, "_fetch", count_read), mock.patch.object(Arena, "allocate", count_allocation):
        yield (counts := {})
    counts.update((name, sum(each)) for name, each in sizes.items())


def trainer_with_plugin(root, *callbacks, layout="auto", strategy="auto", **options):
    plugins = [SafeCheckpointIO(layout=layout)]
    return make_trainer(root, *callbacks, plugins=plugins, strategy=make_strategy(strategy), **options)


def first_epoch(root, module, **options):
    trainer_with_plugin(root, every_epoch(root), record := Record(), epochs=1, **options).fit(module)
    return root / "0.ckpt", record.end


def resume(path, module, *callbacks, **options):
    """Returns the state that training starts from, and the memory that the load has taken, in large weights."""
    trainer = trainer_with_plugin(path.parent, record := Record(), *callbacks, enable_checkpointing=False, **options)
    with counted_reads() as counts:
        trainer.fit(module, ckpt_path=path, weights_only=False)
    return record.start, counts["allocated"] / WEIGHT_BYTES


def assert_resumes_in_place(root, layout, strategy):
    path, saved = first_epoch(root, Net(WIDTH), layout=layout, strategy=strategy)
    start, copies = resume(path, Net(WIDTH, seed=1), strategy=strategy)
    assert_same(start, saved)
    assert round(copies * (1 if strategy == "auto" else 2)) == 2


@pytest.mark.parametrize(
    ("ranks", "strategy", "layout"),
    [(1, "auto", "file"), (1, "auto", "shards"), (2, "fsdp2", "shards"), (2, "gathered", "file")],
)
def test_a_resume_takes_memory_for_the_optimizer_alone(tmp_path, ranks, strategy, layout):
    reuse_ranks(ranks, assert_resumes_in_place, tmp_path, layout, strategy)


def test_so_it_does_for_a_checkpoint_of_other_ranks(tmp_path):
    ((path, saved),) = reuse_ranks(1, first_epoch, tmp_path, Net(WIDTH), layout="shards")
    for start, copies in reuse_ranks(2, resume, path, Net(WIDTH, seed=1), strategy="fsdp2"):
        assert_same(start, saved)
        assert round(2 * copies) == 2


class KeepsItsHead(Net):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["layers.3.weight"] = self.layers[3].weight.detach().clone()


class KeepsItsHeadInLoadStateDict(Net):
    def load_state_dict(self, state_dict, **options):
        return super().load_state_dict(state_dict | {"layers.3.weight": self.layers[3].weight.clone()}, **options)


def keeps_its_head_in_a_torch_hook(width, seed):
    def keep(head, state_dict, prefix, *_):
        state_dict[f"{prefix}weight"] = head.weight.clone()

    module = Net(width, seed)
    module.layers[3].register_load_state_dict_pre_hook(keep)
    return module


@pytest.mark.sampled
@pytest.mark.parametrize("make", [KeepsItsHead, KeepsItsHeadInLoadStateDict, keeps_its_head_in_a_torch_hook])
def test_code_that_takes_part_in_the_load_finds_the_model_unchanged(tmp_path, layout, make):
    path, saved = first_epoch(tmp_path, Net(WIDTH), layout=layout)
    head = (module := make(WIDTH, seed=1)).layers[3].weight.detach().clone()
    assert_same(resume(path, module)[0]["weights"], saved["weights"] | {"layers.3.weight": head})


class ResetsItsHeadInExtraState(Net):
    def get_extra_state(self):
        return "settings"

    def set_extra_state(self, state):
        self.layers[3].reset_parameters()  # Torch loads a module's children only after this.


def test_saved_weights_outlast_what_set_extra_state_does_to_the_model(tmp_path):
    path, saved = first_epoch(tmp_path, ResetsItsHeadInExtraState())
    assert_same(evaluate(path, ResetsItsHeadInExtraState(seed=1)), saved["weights"])


class KeepsTheLoadedWeights(L.Callback):
    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.weights = checkpoint["state_dict"]


def test_weights_that_a_callback_keeps_are_not_trained(tmp_path, layout):
    path, saved = first_epoch(tmp_path, Net(WIDTH), layout=layout)
    _, copies = resume(path, Net(WIDTH, seed=1), keeper := KeepsTheLoadedWeights())
    assert_same(dict(keeper.weights), dict(saved["weights"]))
    assert round(copies) == 3


def test_nor_are_those_that_it_keeps_from_an_evaluation(tmp_path):
    path, saved = first_epoch(tmp_path, Net())
    trainer = trainer_with_plugin(tmp_path, keeper := KeepsTheLoadedWeights(), enable_checkpointing=False)
    trainer.test(module := Net(seed=1), ckpt_path=path, verbose=False)
    trainer.fit(module)
    assert_same(dict(keeper.weights), dict(saved["weights"]))


def square(is_tied, seed=0):
    module = Net(5, seed)
    if is_tied:
        module.layers[2].weight = module.layers[0].weight
    return module


def evaluate(path, module, **options):
    trainer_with_plugin(path.parent, enable_checkpointing=False).test(module, ckpt_path=path, verbose=False, **options)
    return whole(module.state_dict())


@pytest.mark.sampled
@pytest.mark.parametrize("was_tied", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
def test_ties_that_come_or_go_give_what_load_state_dict_gives(tmp_path, layout, was_tied, is_tied):
    path, saved = first_epoch(tmp_path, square(was_tied), layout=layout)
    (expected := square(is_tied, seed=1)).load_state_dict(saved["weights"])
    assert_same(evaluate(path, square(is_tied, seed=1)), whole(expected.state_dict()))


class Borrower:
    """Holds a weight in the checkpoint, or a copy that it makes as it is unpickled."""

    def __init__(self, weight, copies):
        self.weight, self.copies = weight, copies

    def __setstate__(self, state):
        self.weight = state["weight"].clone() if state["copies"] else state["weight"]


@pytest.mark.sampled
@pytest.mark.parametrize("copies", [False, True])
def test_an_object_that_shares_a_weight_gets_its_values_and_not_the_live_weight(tmp_path, layout, copies):
    class Lends(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["BorrowerData"] = Borrower(checkpoint["state_dict"]["layers.2.weight"], copies)

    class BorrowerData(L.LightningDataModule):
        def load_state_dict(self, borrower):
            self.weight = borrower.weight

        def train_dataloader(self):
            return module.train_dataloader()

    BorrowerData.__qualname__ = "BorrowerData"  # Lightning hands it the entry of that name.
    path, saved = first_epoch(tmp_path, Lends(WIDTH), layout=layout)
    module, data = Net(WIDTH, seed=1), BorrowerData()
    trainer_with_plugin(tmp_path, enable_checkpointing=False).fit(module, data, ckpt_path=path, weights_only=False)
    assert_same(data.weight, saved["weights"]["layers.2.weight"])


def test_another_dtype_of_the_same_size_is_converted(tmp_path, layout):
    state = {"state_dict": Net(WIDTH).half().state_dict(), "pytorch-lightning_version": L.__version__}
    module = Net(WIDTH, seed=1).bfloat16()
    module.test_step = lambda batch: None
    loaded = evaluate(save(state, tmp_path / "a.ckpt", layout=layout), module)
    assert_same(loaded, whole(Net(WIDTH).half().bfloat16().state_dict()))


def file_with(path, name):
    return data_directory(path) / f"{name}-00000.safetensors" if path.is_dir() else path


@pytest.mark.sampled
@pytest.mark.parametrize("part", ["weights", "state"])
def test_damage_leaves_the_model_as_it_was(tmp_path, layout, part):
    path, saved = first_epoch(tmp_path, Net(WIDTH), layout=layout)
    last = saved["weights"]["layers.3.weight"] if part == "weights" else saved["moments"]["layers.3.weight"]["exp_avg"]
    flip_bit_in(file_with(path, part), last)
    with pytest.raises(CorruptCheckpointError, match="checksum mismatch"):
        resume(path, module := Net(WIDTH, seed=1))
    assert_same(module.state_dict(), Net(WIDTH, seed=1).state_dict())


def test_damage_between_the_check_and_the_fill_is_final(tmp_path, layout, monkeypatch):
    path, saved = first_epoch(tmp_path, Net(WIDTH), layout=layout)
    check = sparing.Fills.check
    damage = lambda: flip_bit_in(file_with(path, "weights"), saved["weights"]["layers.3.weight"])  # noqa: E731
    monkeypatch.setattr(sparing.Fills, "check", lambda fills: (check(fills), damage()))
    with pytest.raises(CheckpointError, match="partly overwritten") as raised:
        resume(path, Net(WIDTH, seed=1))
    assert not isinstance(raised.value, CorruptCheckpointError)


def test_a_checkpoint_that_last_passes_over_leaves_the_model_as_it_was(tmp_path, layout):
    trainer = trainer_with_plugin(tmp_path, layout=layout, enable_checkpointing=False)
    trainer.fit(Net())
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    trainer = trainer_with_plugin(tmp_path, every_epoch(tmp_path, save_last=True), record := Record())
    with pytest.warns(UserWarning, match="no last checkpoint"):
        trainer.fit(Net(seed=1), ckpt_path="last")
    assert_same(record.start["weights"], whole(Net(seed=1).state_dict()))


@pytest.mark.parametrize("way", ["test", "load_from_checkpoint"])
@pytest.mark.parametrize("layout", ["file", "shards", "Lightning's own"])
def test_an_evaluation_reads_no_optimizer_state(tmp_path, layout, way):
    path, saved = first_epoch(tmp_path, Net(WIDTH), layout=layout if layout == "shards" else "file")
    if layout == "Lightning's own":
        torch.save(torch.load(path), path)
    with counted_reads() as counts:
        module = lightning_ckpt.load_from_checkpoint(Net, path) if way != "test" else Net(WIDTH, seed=1)
        assert_same(evaluate(path, module) if way == "test" else whole(module.state_dict()), saved["weights"])
    checked_and_filled = {"read": 2, "allocated": 0}
    expected = checked_and_filled if way == "test" else {"read": 1, "allocated": 1}
    assert {name: round(count / WEIGHT_BYTES) for name, count in counts.items()} == expected


class LooksAtTheOptimizer(Net):
    def on_load_checkpoint(self, checkpoint):
        self.checkpoint = checkpoint


def test_a_hook_that_looks_at_it_gets_it_after_all(tmp_path, layout):
    path, _ = first_epoch(tmp_path, Net(), layout=layout)
    evaluate(path, module := LooksAtTheOptimizer())
    expected = lightning_ckpt.load(path)["optimizer_states"]
    assert_same(copy.copy(module.checkpoint["optimizer_states"]), expected)
    assert_same(copy.deepcopy(module.checkpoint["optimizer_states"]), expected)
    assert_same(module.checkpoint["optimizer_states"][-1], expected[-1])


def test_but_never_from_another_save(tmp_path, layout):
    path, _ = first_epoch(tmp_path, Net(), layout=layout)
    module = lightning_ckpt.load_from_checkpoint(LooksAtTheOptimizer, path)
    save({"optimizer_states": [{}]}, path, layout=layout)
    with pytest.raises(CheckpointError, match="was replaced"):
        module.checkpoint["optimizer_states"][0]


def evict(path):
    for file in filter(os.path.isfile, (path, *path.rglob("*"))):
        descriptor = os.open(file, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def test_a_cold_load_goes_past_the_page_cache_and_still_checks_every_block(tmp_path, layout, monkeypatch):
    state = {"state_dict": {"odd": torch.rand(12_345), "large": torch.rand(5_000_001)}}
    path, direct, read = save(state, tmp_path / "a.ckpt", layout=layout), [], page_cache.DirectReads.read

    def note(self, offset, into):
        direct.append(len(into) * (has_read := read(self, offset, into)))
        return has_read

    monkeypatch.setattr(page_cache.DirectReads, "read", note)
    evict(path)
    assert_same(lightning_ckpt.load(path), state)
    if not sum(direct):
        pytest.skip("this filesystem has no direct reads, or keeps every file in memory")
    flip_bit_in(file_with(path, "weights"), state["state_dict"]["large"][3_000_000:3_000_010])
    os.sync()
    for is_cold in (False, True):
        evict(path) if is_cold else direct.clear()
        with pytest.raises(CorruptCheckpointError, match="checksum mismatch in 'large'"):
            lightning_ckpt.load(path)
        assert bool(sum(direct)) == is_cold
