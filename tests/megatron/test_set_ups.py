"""The reports' own set-ups resume exactly, with dropout, and move to other layouts."""

from importlib.metadata import version
from importlib.util import find_spec

import lightning as L
import pytest
import torch

import lightning_ckpt
from tests.megatron import set_ups
from tests.megatron.support import failures, fit
from tests.support.compare import assert_same
from tests.support.transformer_engine import needs_transformer_engine

EXPERTS = {"experts": 4, "expert_parallel": 2}
needs_einops = pytest.mark.skipif(find_spec("einops") is None, reason="Megatron needs einops for this")
has_grouped_mlp = pytest.mark.skipif(
    not version("megatron-core").startswith("0.16."), reason="later releases group experts only in Transformer Engine"
)


def saved_state(path):
    """The weights and the optimizer's tensors, but not the random streams, which belong to one layout."""
    checkpoint = lightning_ckpt.load(path)
    (optimizer,) = checkpoint["optimizer_states"]
    return dict(checkpoint["state_dict"]), optimizer["sharded"], optimizer["step"]


class SavesOnArrival(L.Callback):
    def on_train_start(self, trainer, module):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/arrived.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "ranks", "layout", "other_ranks", "other_layout"),
    [
        (set_ups.ContextParallel, 2, {"context_parallel": 2}, 2, {}),
        (set_ups.ContextParallel, 4, {"context_parallel": 2, **EXPERTS}, 2, {"experts": 4}),
        (set_ups.SharedExpert, 2, EXPERTS, 1, {"experts": 4}),
        pytest.param(set_ups.GroupedExperts, 2, EXPERTS, 4, EXPERTS, marks=has_grouped_mlp),
        (set_ups.GatedDeltaNet, 2, {}, 2, {"pipeline_parallel": 2}),
        pytest.param(set_ups.TwoOptimizerInstances, 4, {}, 2, {}, marks=needs_einops),
        pytest.param(set_ups.FusedAdam, 2, {}, 1, {}, marks=needs_transformer_engine),
        pytest.param(set_ups.WithRemainders, 2, {}, 1, {}, marks=needs_transformer_engine),
        pytest.param(set_ups.WithBfloat16Moments, 2, {}, 1, {}, marks=needs_transformer_engine),
    ],
)
def test_it_resumes_exactly_and_arrives_whole_on_another_layout(
    tmp_path, module, ranks, layout, other_ranks, other_layout
):
    options = {"module": module, "compare": False}
    reference = fit(ranks, tmp_path, 6, plugin=False, every=0, **options, **layout).losses
    assert reference[-1] < 0.9 * reference[0]
    assert fit(ranks, tmp_path, 6, **options, **layout).losses == reference
    assert fit(ranks, tmp_path / "resumed", 6, resume=tmp_path / "3.ckpt", **options, **layout).losses == reference[3:]
    assert_same(saved_state(tmp_path / "resumed/6.ckpt"), saved_state(tmp_path / "6.ckpt"))

    options |= {"resume": tmp_path / "3.ckpt", "callbacks": [SavesOnArrival()], "every": 0}
    fit(other_ranks, tmp_path, 4, **options, **other_layout)
    assert_same(saved_state(tmp_path / "arrived.ckpt"), saved_state(tmp_path / "3.ckpt"))


@pytest.mark.slow
@needs_transformer_engine
def test_remainders_are_stored_as_they_are_and_never_taken_for_masters(tmp_path):
    fit(2, tmp_path, 3, module=set_ups.WithRemainders, compare=False)
    _, fields, _ = saved_state(tmp_path / "3.ckpt")
    assert {remainders.dtype for remainders in fields["fp32_param"].values()} == {torch.int16}
    for error in failures(2, tmp_path, 4, module=set_ups.FusedAdam, resume=tmp_path / "3.ckpt", compare=False):
        assert "Use the store_param_remainders of the run that saved" in str(error)
