"""Weights, masters and moments come back exactly, on the same parallel layout and on any other."""

import pytest
import torch

import lightning_ckpt
from examples.megatron_gpt import GPT, VOCABULARY
from tests.megatron.support import fit, fit_once
from tests.support.compare import assert_same
from tests.support.files import stored_tensors
from tests.support.sampling import one_of

DP1, DP2, DP4 = (1, {}), (2, {}), (4, {})
TP2, TP2_DP2 = (2, {"tensor_parallel": 2}), (4, {"tensor_parallel": 2})
PP2, PP2_DP2 = (2, {"pipeline_parallel": 2}), (4, {"pipeline_parallel": 2})
VIRTUAL = (4, {"pipeline_parallel": 2, "virtual_chunks": 2})
SMALL_BUCKETS = (2, {"bucket_size": 1234})
EP1, EP2, EP4 = ((ranks, {"experts": 4, "expert_parallel": size}) for ranks, size in ((2, 1), (4, 2), (4, 4)))


def tied(layout):
    return layout[0], {**layout[1], "tied": True}


def describe(value):
    return f"{value[0]} ranks {value[1]}" if isinstance(value, tuple) else getattr(value, "__name__", None)


class NoOverlap(GPT):
    def ddp_options(self):
        return {"use_distributed_optimizer": True, "overlap_param_gather": False}


class NotDistributed(GPT):
    def ddp_options(self):
        return {"use_distributed_optimizer": False, "overlap_param_gather": False}


class Float32(GPT):
    def precision_options(self):
        return {"params_dtype": torch.float32}


class Float32NotDistributed(Float32, NotDistributed):
    pass


def assert_exact_resume(root, ranks, **options):
    reference = fit(ranks, root, 5, plugin=False, every=0, **options)
    saving = fit(ranks, root, 5, **options)
    resumed = fit(ranks, root / "resumed", 5, resume=root / "3.ckpt", **options)
    assert saving.losses == reference.losses
    assert resumed.losses == reference.losses[3:]
    assert_same(resumed.end, reference.end)
    return reference


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("ranks", "layout"), [DP2, *one_of(DP1, tied(TP2_DP2), tied(PP2_DP2), tied(VIRTUAL), EP2)], ids=str
)
def test_a_resume_on_the_same_layout_is_exact(tmp_path, ranks, layout):
    reference = assert_exact_resume(tmp_path, ranks, **layout)
    assert {key.partition(":")[0] for key in reference.end} == {"weight", "param", "exp_avg", "exp_avg_sq"}


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("module", [NoOverlap, NotDistributed, Float32, Float32NotDistributed], ids=describe)
def test_megatrons_other_optimizers_resume_exactly(tmp_path, module):
    assert_exact_resume(tmp_path, 2, module=module)


def without_padding(state):
    return {key: t[:VOCABULARY] if "word_emb" in key or "output_layer" in key else t for key, t in state.items()}


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("source", "targets"),
    [
        (DP2, [DP1, DP4, SMALL_BUCKETS, TP2, PP2]),
        (EP1, [EP2]),
        *one_of(
            (TP2_DP2, [DP2, PP2]),
            (PP2_DP2, [DP1, VIRTUAL]),
            (tied(DP2), [tied(TP2_DP2), tied(PP2_DP2)]),
            (tied(VIRTUAL), [tied(DP2)]),
            (EP2, [EP1, EP4]),
        ),
    ],
    ids=describe,
)
def test_every_weight_master_and_moment_is_equal_on_another_layout(tmp_path, source, targets):
    saved = fit_once(source[0], tmp_path, 3, **source[1]).end
    for ranks, layout in targets:
        resumed = fit(ranks, tmp_path, 4, resume=tmp_path / "3.ckpt", **layout)
        assert_same(without_padding(resumed.start), without_padding(saved), str(layout))
        assert resumed.first_steps == {3}


def test_state_moves_between_the_distributed_optimizer_and_the_plain_one(tmp_path):
    saved = fit_once(2, tmp_path, 3).end
    assert_same(fit(2, tmp_path, 6, resume=tmp_path / "3.ckpt", module=NotDistributed).start, saved)


def test_one_process_reads_global_tensors_of_which_each_byte_is_stored_once(tmp_path):
    saved = fit(4, tmp_path, 3, pipeline_parallel=2, tied=True).end
    checkpoint = lightning_ckpt.load(tmp_path / "3.ckpt", weights_only=True)
    fields = {"weight": checkpoint["state_dict"], **checkpoint["optimizer_states"][0]["sharded"]}
    fields["param"] = fields.pop("fp32_param")
    found = {
        f"{field}:{key.removeprefix('chunks.')}": tensor
        for field, tensors in fields.items()
        for key, tensor in tensors.items()
        if "_extra_state" not in key
    }
    assert_same({key: tensor.float() for key, tensor in found.items()}, saved)
    files = stored_tensors(tmp_path / "3.ckpt").values()
    on_disk = sum(tensor.nbytes for tensors in files for name, tensor in tensors.items() if "chunks." in name)
    assert on_disk == sum(tensor.nbytes for tensor in found.values())
    assert b"megatron" not in next((tmp_path / "3.ckpt").glob("*/skeleton.pt")).read_bytes()
