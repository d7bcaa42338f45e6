"""A later save's cost does not grow with the ranks, nor need it look at every tensor anew."""

from unittest import mock

import pytest
import torch

import lightning_ckpt
from benchmarks import simulation
from benchmarks.traffic import later_save
from lightning_ckpt.formats.skeleton import StatePickler
from tests.support.compare import assert_same
from tests.support.engine import new_engine, save
from tests.support.ranks import run_ranks


def test_every_rank_sends_the_same_few_messages_and_no_pickle_at_any_size(tmp_path):
    two, eight = (run_ranks(size, later_save, "ours", tmp_path)[0] for size in (2, 8))
    assert two[0] == eight[0]
    assert all(own["bytes"] == two[1]["bytes"] and own["messages"] <= two[1]["messages"] for own in eight[1:])
    assert not any(own["pickles"] for own in eight)


@pytest.mark.slow
def test_dcp_sends_more_with_every_rank(tmp_path):
    two, four = (run_ranks(size, later_save, "DCP, plans cached", tmp_path)[0][0] for size in (2, 4))
    assert four["bytes"] > 1.5 * two["bytes"]


@pytest.mark.slow
def test_in_a_simulation_the_writes_are_even_and_rank_zeros_messages_constant(tmp_path):
    counts = []
    for size, layers in ((8, 2), (64, 16)):  # with fewer layers, the embeddings would outweigh a share
        _, index, loads = simulation.our_plan([simulation.held_by(rank, size, layers=layers) for rank in range(size)])
        assert max(loads) < 1.2 * sum(loads) / size
        counts.append(simulation.later_save(size, index, tmp_path)[1])
    assert counts[0] == counts[1]


def change(state, name):
    weights = state["state_dict"]
    match name:
        case "values":
            weights["a"].add_(1)
        case "scores":
            state["callbacks"] = {"best": {"b.ckpt": torch.tensor(2.0), "c.ckpt": torch.tensor(3.0)}}
        case "shape" | "stride" | "dtype" | "conjugate":
            ways = {
                "shape": lambda t: t.view(2, 8),
                "stride": torch.t,
                "dtype": lambda t: t.view(torch.float64),
                "conjugate": torch.conj,
            }
            weights["a"] = ways[name](weights["a"])
        case "key":
            weights["c"] = weights.pop("b")
        case "tie":
            weights["b"] = weights["a"].detach()
        case "hidden":
            state["hidden"] = {torch.arange(9.0)}


@pytest.mark.parametrize("name", ["values", "scores", "shape", "stride", "dtype", "conjugate", "key", "tie", "hidden"])
def test_the_last_plan_is_used_again_only_while_it_is_right(tmp_path, layout, name):
    weights = {key: torch.rand(4, 4, dtype=torch.complex64) for key in "ab"}
    state, engine = (
        {"step": 1, "state_dict": weights, "callbacks": {"best": torch.tensor(1.0)}},
        new_engine(layout=layout),
    )
    save(engine, state, tmp_path / "a.ckpt")
    change(state, name)
    with mock.patch.object(StatePickler, "head", autospec=True, side_effect=StatePickler.head) as head:
        save(engine, state, tmp_path / "a.ckpt")
    assert head.called == (name not in ("values", "scores"))
    loaded = lightning_ckpt.load(tmp_path / "a.ckpt")
    assert list(loaded) == list(state)
    assert_same(*([own | {"hidden": list(own.get("hidden", ()))}] for own in (loaded, state)))
