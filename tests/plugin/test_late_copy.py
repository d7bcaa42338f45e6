"""Optimizer state is copied after a save has returned only where the program cannot notice, and cannot tear it."""

import collections
import ctypes
import pickle
import threading
import time
from contextlib import ExitStack
from functools import partial
from unittest import mock

import lightning as L
import numpy
import pytest
import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils._pytree import tree_map_only

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.engine.staging import LateCopy
from lightning_ckpt.plugin.binding import binding_of
from lightning_ckpt.state.late_copy import LateOptimizers
from tests.support.compare import assert_same
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer

MOMENT_BYTES = 256 * 256 * 4  # Only the two moments of one layer are large enough to be copied late.


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def zero_through_a_pointer(address):
    ctypes.memset(address, 0, 1024)


def zero_an_array(array):
    zero_through_a_pointer(array.ctypes.data)


def offload_and_bring_back(tensor):
    values = tensor.clone()
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(values.nbytes)
    tensor.copy_(values / 2)


def moment(optimizer):
    return local(optimizer.state[optimizer.param_groups[0]["params"][4]]["exp_avg"])


def fields(optimizer):
    return vars(optimizer)["state"][optimizer.param_groups[0]["params"][4]]


# Each changes a moment after the save, and has kept nothing from before it.
WAYS = {
    "the attribute": lambda optimizer: moment(optimizer).data.zero_(),
    "torch's tree_map": lambda optimizer: tree_map_only(
        torch.Tensor, lambda t: t.ndim and t.mul_(0.5), optimizer.state
    ),
    "Lightning's move": lambda optimizer: move_data_to_device(optimizer.state, "cpu"),
    "a pickle": pickle.dumps,
    "a pointer": lambda optimizer: zero_through_a_pointer(moment(optimizer).data_ptr()),
    "an array": lambda optimizer: moment(optimizer).numpy().fill(0),
    "a resize": lambda optimizer: offload_and_bring_back(moment(optimizer)),
    "around the attribute": lambda optimizer: fields(optimizer)["exp_avg"].zero_(),
}
# Each keeps something from before the save, and returns what changes a moment through that.
KEEPERS = {
    "the dict": lambda optimizer: partial(tree_map_only, torch.Tensor, offload_and_bring_back, optimizer.state),
    "a parameter's dict": lambda optimizer: partial(
        tree_map_only, torch.Tensor, offload_and_bring_back, fields(optimizer)
    ),
    "a tensor": lambda optimizer: partial(offload_and_bring_back, moment(optimizer)),
    "a view": lambda optimizer: moment(optimizer).data[1:].zero_,
    "a storage": lambda optimizer: partial(moment(optimizer).untyped_storage().fill_, 0),
    "a kept array": lambda optimizer: partial(moment(optimizer).numpy().fill, 0),
    "a capsule": lambda optimizer: partial(zero_an_array, numpy.from_dlpack(moment(optimizer))),
}
# How many moments stay late beside it. Memory with a second owner is left out, and any other way in ends the late copy.
LATE_MOMENTS = {**dict.fromkeys(KEEPERS, 1), "the dict": 0, "a parameter's dict": 0, "a tensor": 0}


class Meddles(L.Callback):
    """Changes Adam's state between the first save and the next step, and notes the bytes left to copy until then."""

    def __init__(self, way):
        self.way, self.change, self.done = way, lambda: None, threading.Event()

    def on_train_batch_end(self, trainer, *_):
        if self.way and trainer.global_step == 1:
            optimizer = trainer.optimizers[0]
            self.change = KEEPERS[self.way](optimizer) if self.way in KEEPERS else partial(WAYS[self.way], optimizer)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step:
            late = binding_of(trainer.strategy).late_optimizers
            self.left = sum(size for _, _, size in late.copy.moves) if late else 0
            assert type(vars(trainer.optimizers[0])["state"]) is collections.defaultdict
            self.change()
            self.done.set()


def fit_with_a_held_copy(root, strategy, layout, way, mode, is_protected=True):
    """The writer copies only once the program has meddled. Returns the bytes left to it, and the final state."""
    meddles, record, complete = Meddles(way), Record(), LateCopy.complete

    def held(self, report):
        assert mode == "sync" or meddles.done.wait(30)
        complete(self, report)

    callbacks = meddles, record, every_epoch(root / mode, every_n_train_steps=1, filename="{step}")
    plugins = [SafeCheckpointIO(layout=layout, mode=mode)]
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(LateCopy, "complete", held))
        if not is_protected:
            patches.enter_context(mock.patch.object(LateOptimizers, "protect"))
        make_trainer(root, *callbacks, epochs=1, strategy=make_strategy(strategy), plugins=plugins).fit(Net(width=256))
    assert "state" not in vars(torch.optim.Optimizer)
    return meddles.left, record.end


def moments(path):
    return lightning_ckpt.load(path)["optimizer_states"]


@pytest.mark.sampled("strategy", at_least=8)
@pytest.mark.filterwarnings("ignore:.*differs by rank")
@pytest.mark.parametrize(
    ("strategy", "ranks", "layout", "way"),
    [
        *(("auto", 1, "file", way) for way in (None, *WAYS, *KEEPERS)),
        ("ddp", 2, "shards", "the attribute"),
        *(("fsdp2", 2, "auto", way) for way in ("a resize", "a tensor", "a view")),
    ],
)
def test_neither_the_checkpoint_nor_the_run_depends_on_the_late_copy(tmp_path, strategy, ranks, layout, way):
    late, blocking = (
        reuse_ranks(ranks, fit_with_a_held_copy, tmp_path, strategy, layout, way, mode) for mode in ("thread", "sync")
    )
    assert sum(left for left, _ in late) == MOMENT_BYTES * LATE_MOMENTS.get(way, 2)
    assert_same([end for _, end in late], [end for _, end in blocking])
    assert_same(moments(tmp_path / "thread/1.ckpt"), moments(tmp_path / "sync/1.ckpt"))


def test_without_that_protection_it_would_tear(tmp_path):
    for mode in ("thread", "sync"):
        fit_with_a_held_copy(tmp_path, "auto", "file", "the attribute", mode, is_protected=False)
    with pytest.raises(AssertionError, match="exp_avg"):
        assert_same(moments(tmp_path / "thread/1.ckpt"), moments(tmp_path / "sync/1.ckpt"))


def test_the_writer_waits_for_a_copy_that_the_training_thread_has_taken_on():
    late, source, target, memmove = LateCopy({}), torch.ones(9), torch.zeros(9), ctypes.memmove
    late.moves.append((target.data_ptr(), source.data_ptr(), source.nbytes))
    with mock.patch("ctypes.memmove", lambda *arguments: time.sleep(0.3) or memmove(*arguments)):
        threading.Thread(target=late.fence).start()
        time.sleep(0.1)
        late.complete(report=lambda address: None)
        assert_same(target, source)


class OwnAdam(torch.optim.Adam):
    pass


@pytest.mark.parametrize(
    ("kind", "capturable", "make_state", "obstacle"),
    [
        (OwnAdam, False, torch.zeros, "raw pointers"),
        (torch.optim.Adam, True, torch.zeros, "CUDA graph"),
        (torch.optim.Adam, False, lambda size: torch.from_numpy(numpy.zeros(size)), "does not own"),
        (torch.optim.Adam, False, lambda size: torch.frombuffer(bytearray(size), dtype=torch.uint8), "does not own"),
        (torch.optim.Adam, False, lambda size: torch.zeros(size).share_memory_(), "does not own"),
    ],
)
def test_state_that_could_change_behind_torchs_back_is_copied_at_once(kind, capturable, make_state, obstacle):
    optimizer = kind([weight := torch.ones(1 << 16, requires_grad=True)], capturable=capturable)
    optimizer.state[weight]["exp_avg"] = make_state(1 << 16)
    late = LateOptimizers([optimizer])
    assert not late.copy.sizes
    assert obstacle in late.obstacle


class WithOwnAdam(Net):
    def configure_optimizers(self):
        return OwnAdam(self.parameters())


@pytest.mark.parametrize(("module", "count"), [(Net, 0), (WithOwnAdam, 1)])
def test_one_line_says_when_the_late_copy_is_off(tmp_path, caplog, module, count):
    make_trainer(tmp_path, every_epoch(tmp_path), epochs=3, plugins=[SafeCheckpointIO()]).fit(module(width=256))
    assert caplog.text.count("optimizer state is copied before a save returns") == count


def test_memory_that_cannot_be_shared_is_copied_before_the_save_returns(tmp_path):
    with mock.patch("torch._lazy_clone", side_effect=RuntimeError):
        left, _ = fit_with_a_held_copy(tmp_path, "auto", "file", "the attribute", "thread")
    fit_with_a_held_copy(tmp_path, "auto", "file", "the attribute", "sync")
    assert left == 0
    assert_same(moments(tmp_path / "thread/1.ckpt"), moments(tmp_path / "sync/1.ckpt"))


class WithZeRO(Net):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)


def fit_with_zero(root, layout):
    for directory, path in (("straight", None), ("resumed", root / "straight/0.ckpt")):
        plugins = [SafeCheckpointIO(layout=layout)]
        trainer = make_trainer(root, every_epoch(root / directory), strategy="ddp", plugins=plugins)
        trainer.fit(WithZeRO(width=256), ckpt_path=path)


def test_zero_saves_after_a_resume(tmp_path, layout):
    reuse_ranks(2, fit_with_zero, tmp_path, layout)
    straight, resumed = (lightning_ckpt.load(tmp_path / directory / "1.ckpt") for directory in ("straight", "resumed"))
    for key in ("state_dict", "optimizer_states"):
        assert_same(resumed[key], straight[key])
