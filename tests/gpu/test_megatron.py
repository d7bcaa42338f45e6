"""Megatron, with whichever optimizer it picks here. Only the ranks import it, since its CPU shim patches torch."""

from importlib import import_module

import pytest

import lightning_ckpt
from tests.gpu.device import needs
from tests.gpu.programs import Peaks
from tests.support.compare import assert_same

pytestmark = needs("megatron")
PLAIN = "examples.megatron_gpt:GPT"


def named(name):
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def fit(device, root, module, steps=6, **options):
    from tests.megatron.support import _fit_and_clean_up

    options |= {"module": named(module), "compare": False, "on_device": device.trainer_options}
    return _fit_and_clean_up(root, steps, **options).losses


def assert_exact_resume(on_ranks, root, ranks, module, **layout):
    stock = on_ranks(ranks, fit, root, module, plugin=False, every=0, **layout)[-1]
    assert stock[-1] < stock[0]
    assert on_ranks(ranks, fit, root, module, **layout)[-1] == stock
    assert on_ranks(ranks, fit, root / "resumed", module, resume=root / "3.ckpt", **layout)[-1] == stock[3:]
    straight, resumed = (lightning_ckpt.load(root / name) for name in ("6.ckpt", "resumed/6.ckpt"))
    masters = straight["optimizer_states"][0]["sharded"]["fp32_param"]
    assert_same({key: straight["state_dict"][key] for key in masters}, {k: v.bfloat16() for k, v in masters.items()})
    assert_same(resumed["optimizer_states"][0]["sharded"], straight["optimizer_states"][0]["sharded"])


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, {}), (2, {}), (2, {"tensor_parallel": 2}), (2, {"pipeline_parallel": 2})], ids=str
)
def test_it_saves_fresh_weights_and_resumes_exactly(tmp_path, on_ranks, ranks, layout):
    assert_exact_resume(on_ranks, tmp_path, ranks, PLAIN, **layout)


def test_so_it_does_while_its_parameters_are_offloaded(tmp_path, on_ranks):
    assert_exact_resume(on_ranks, tmp_path, 2, "tests.megatron.test_freed_buffers:AsVerlDoes")


def measure_peaks(device, root):
    def peaks(**options):
        meter = Peaks(device, root / "a.ckpt")
        kind = "tests.megatron.test_freed_buffers:Larger" if device.is_gpu else PLAIN
        return fit(device, root, kind, steps=4, every=0, callbacks=[meter], **options)[-1], meter.bytes

    return peaks(), peaks(resume=root / "a.ckpt")


def test_a_save_takes_no_device_memory_and_a_resume_no_more_than_training(tmp_path, on_ranks):
    (((loss, saving), (resumed_loss, resumed)),) = on_ranks(1, measure_peaks, tmp_path)
    assert resumed_loss == loss
    assert saving["save"] <= 1 << 20
    assert resumed["start"] <= saving["training"] + (1 << 20)


def validate_after_a_fit(device, root):
    from tests.megatron import test_unusual_programs as programs

    programs.validate_after_a_fit(root, programs.MovesOffItsBuffers, **device.trainer_options)


def test_validation_after_a_fit_runs_the_weights_of_an_earlier_checkpoint(tmp_path, on_ranks):
    on_ranks(2, validate_after_a_fit, tmp_path)


def save_between_the_gradients_and_the_step(device, root):
    from tests.megatron.test_hooks import SavesAt

    kind, saving = "tests.megatron.test_hooks:BorrowsTheGradientBuffer", SavesAt("between the gradients and the step")
    return fit(device, root, kind, plugin=False, every=0), fit(device, root, kind, callbacks=[saving])


def test_gradients_that_a_save_displaces_come_back(tmp_path, on_ranks):
    """It is the last test of this file, since it patches Megatron in the ranks."""
    for stock, saving in on_ranks(2, save_between_the_gradients_and_the_step, tmp_path):
        assert saving == stock
