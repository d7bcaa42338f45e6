"""The engine's front door: requests and handles."""

import dataclasses
import gc
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lightning_ckpt
from lightning_ckpt import CheckpointError
from lightning_ckpt.engine import planner
from lightning_ckpt.engine.requests import LoadRequest, Read, SaveRequest
from lightning_ckpt.shard import StoredTensor
from tests.engine.test_ranks import spread
from tests.support.compare import assert_same
from tests.support.engine import buffer_of, load, new_engine, save
from tests.support.faults import held_writer, on_new_file
from tests.support.files import names, run_python
from tests.support.ranks import run_ranks


def test_neither_the_engine_nor_its_tests_import_lightning():
    modules = [f"tests.engine.{file.stem}" for file in Path(__file__).parent.glob("test_*.py")]
    modules += ["lightning_ckpt.state.dtensor", "lightning_ckpt.state.fsdp1", "lightning_ckpt.state.megatron_loading"]
    imported = run_python("-c", f"import sys, {', '.join(modules)}; print(*sys.modules)").stdout.split()
    assert "lightning_ckpt.engine.engine" in imported
    assert not {"lightning", "pytorch_lightning", "lightning_fabric"} & set(imported)


def test_requests_are_frozen(tmp_path):
    for request in (SaveRequest(state={}, path=tmp_path), LoadRequest(path=tmp_path)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            request.path = tmp_path / "elsewhere"


def test_a_handle_reports_its_save_once_it_is_durable(tmp_path, layout):
    engine, heard = new_engine(layout=layout), []
    with held_writer() as release:
        handle = save(engine, {"weight": torch.ones(1000)}, tmp_path / "a.ckpt", background=True)
        handle.on_done(lambda succeeded: heard.append((succeeded, names(tmp_path))))
        assert (heard, engine.unreported_save, engine.will_exist(handle.path)) == ([], handle, True)
        assert (handle.stall_seconds > 0, handle.write_seconds) == (True, 0)
        release.set()
        handle.wait()
    handle.on_done(heard.append)
    assert heard == [(True, ["a.ckpt"]), True]
    assert (handle.path, handle.write_seconds > 0, engine.unreported_save) == (tmp_path / "a.ckpt", True, None)
    assert 4000 <= handle.size < 5000


def test_a_failed_handle_never_waits_as_if_it_had_succeeded(tmp_path):
    def fail():
        raise OSError("the disk is gone")

    engine, heard = new_engine(), []
    with on_new_file(fail):
        handle = save(engine, {"weight": torch.ones(1)}, tmp_path / "a.ckpt", background=True)
        handle.on_done(heard.append)
        with pytest.raises(CheckpointError, match="the disk is gone"):
            engine.wait()
    with pytest.raises(CheckpointError, match=r"a\.ckpt has failed"):
        handle.wait()
    assert heard == [False]


@pytest.mark.parametrize("background", [False, True])
def test_save_also_writes_the_same_snapshot_with_another_text(tmp_path, layout, background):
    engine, state = new_engine(layout=layout), {"weight": torch.zeros(9), "notes": {"last": "old", "other": "old"}}
    first = save(engine, state, tmp_path / "a.ckpt", background=background, varying_text=("notes", "last"))
    state["weight"] += 1
    first.save_also(tmp_path / "b.ckpt", "new").wait()
    assert state["notes"] == {"last": "old", "other": "old"}
    for name, text in (("a.ckpt", "old"), ("b.ckpt", "new")):
        assert_same(load(engine, tmp_path / name), {"weight": torch.zeros(9), "notes": {"last": text, "other": "old"}})
    assert not save(engine, state, tmp_path / "c.ckpt").can_save_also
    with pytest.raises(CheckpointError, match="no longer at hand"):  # The buffer now holds another snapshot.
        first.save_also(tmp_path / "d.ckpt", "new")


def test_a_handle_keeps_neither_the_state_nor_a_buffer_that_was_given_back(tmp_path, layout):
    engine, state = new_engine(layout=layout), {"weight": torch.ones(9), "text": ""}
    weight = weakref.ref(state["weight"])
    gc.disable()  # The late copy counts references, so none may be left to the collector.
    try:
        with held_writer():
            handle = save(engine, state, tmp_path / "a.ckpt", background=True, varying_text=("text",))
            del state
            assert weight() is None
        buffer = weakref.ref(buffer_of(engine))
        engine.close()
        assert (buffer(), handle.can_save_also) == (None, False)
    finally:
        gc.enable()


def test_a_listener_may_save_while_the_next_save_waits_for_the_buffer(tmp_path):
    engine = new_engine()

    def save_number(number):
        return save(engine, {"weight": torch.full((1 << 20,), number)}, tmp_path / f"{number}.ckpt", background=True)

    save_number(0).on_done(lambda succeeded: save_number(1))
    save_number(2).wait()
    for number in range(3):
        assert_same(load(engine, tmp_path / f"{number}.ckpt"), {"weight": torch.full((1 << 20,), number)})


def test_a_target_says_which_tensors_are_read_whole_lazily_or_not_at_all(tmp_path):
    engine, state = new_engine(layout="shards"), {how.name: torch.rand(3) for how in Read}
    loaded = load(engine, save(engine, state, tmp_path / "a.ckpt").path, target=lambda info: Read[info.key])
    assert isinstance(loaded["LAZY"], StoredTensor)
    assert_same([loaded["WHOLE"], loaded["LAZY"].whole()], [state["WHOLE"], state["LAZY"]])
    assert (loaded["SKIP"].is_meta, loaded["SKIP"].shape) == (True, (3,))
    loaded["LAZY"].source.close()


def save_together_and_alone(root):
    engine, plans, assign = new_engine(layout="shards"), [], planner.assign_together
    planner.assign_together = lambda channel, *rest, **options: (
        plans.append(channel.size) or assign(channel, *rest, **options)
    )
    for step in range(3):
        save(engine, {"weight": spread(torch.arange(4.0) + step)}, root / "all.ckpt", background=True)
        if dist.get_rank() == 0:
            save(engine, {"side": torch.ones(2)}, root / "side.ckpt")
    engine.wait()
    return plans.count(2)


def test_a_save_by_one_rank_leaves_the_plan_of_all_alone(tmp_path):
    assert run_ranks(2, save_together_and_alone, tmp_path) == [1, 1]
    assert_same(lightning_ckpt.load(tmp_path / "all.ckpt"), {"weight": torch.arange(4.0) + 2})
    assert_same(lightning_ckpt.load(tmp_path / "side.ckpt"), {"side": torch.ones(2)})
