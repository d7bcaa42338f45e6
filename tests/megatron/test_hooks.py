"""Every save sees fresh weights, and leaves the run as it found it."""

from contextlib import nullcontext

import lightning as L
import pytest
import torch

import lightning_ckpt
from examples.megatron_gpt import GPT
from tests.megatron.support import fit, fit_once, sync
from tests.support.compare import assert_same
from tests.support.pretend_gpu import PretendGpu, pretend_gpu, to_gpu
from tests.support.sampling import one_of

# isort: split
from megatron.core.distributed import param_and_grad_buffer


def assert_fresh(path, root):
    """The weights in `path` must be the rounded masters of the full checkpoint that the same step wrote."""
    masters = lightning_ckpt.load(root / "3.ckpt")["optimizer_states"][0]["sharded"]["fp32_param"]
    weights = lightning_ckpt.load(path)["state_dict"]
    assert_same({key: weights[key] for key in masters}, {key: master.bfloat16() for key, master in masters.items()})


class SavesAt(L.Callback):
    def __init__(self, hook, **options):
        self.hook, self.options = hook, options

    def save(self, hook, trainer):
        if hook == self.hook:
            trainer.save_checkpoint(f"{trainer.default_root_dir}/by-hand.ckpt", **self.options)

    def on_train_batch_start(self, trainer, *_):
        self.save("before the forward pass", trainer)

    def on_before_backward(self, trainer, *_):
        self.save("while gradients are being reduced", trainer)

    def on_after_backward(self, trainer, *_):
        self.save("between the gradients and the step", trainer)

    def on_train_batch_end(self, trainer, *_):
        self.save("after the step", trainer)


HOOKS = [
    "before the forward pass",
    "while gradients are being reduced",
    "between the gradients and the step",
    "after the step",
]


class GathersDuringTheStep(GPT):
    """Leaves gathers in flight when the step returns."""

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.chunks[0].start_param_sync()


class BorrowsTheGradientBuffer(GPT):
    """MXFP8's buffer reuse, staged as Megatron's trainer does it. MXFP8 needs a GPU, so bf16 weights stand in."""

    patches_its_process = True

    def transformer_options(self):
        return {**super().transformer_options(), "hidden_size": 64}  # 0.16 misplaces weights that need padding

    def ddp_options(self):
        return {**super().ddp_options(), "reuse_grad_buf_for_mxfp8_param_ag": True, "fp8_param_gather": True}

    def optimizer_options(self):
        return {**super().optimizer_options(), "reuse_grad_buf_for_mxfp8_param_ag": True}

    def configure_model(self):
        for name in ("is_mxfp8tensor", "_param_uses_quantized_storage"):
            setattr(param_and_grad_buffer, name, lambda parameter: True)
        super().configure_model()
        (buffer,) = self.chunks[0].buffers
        assert buffer.param_data.data_ptr() == buffer.grad_data.data_ptr()

    def zero_gradients(self):
        super().zero_gradients()
        self.optimizer.chained_optimizers[0]._copy_main_params_to_param_buffer()


WITHOUT_SAVES = {"plugin": False, "every": 0, "compare": False}


@pytest.mark.sampled(at_least=3)
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    "module",
    [
        *(pytest.param(module, marks=pytest.mark.sampled) for module in (GPT, GathersDuringTheStep)),
        BorrowsTheGradientBuffer,  # The borrowed buffer holds something else at each point, so none is left out.
    ],
)
def test_a_save_at_any_point_of_a_step_leaves_the_losses_as_they_were(tmp_path, module, hook):
    reference = fit_once(2, tmp_path, 4, module=module, **WITHOUT_SAVES)
    assert reference.losses[-1] < 0.95 * reference.losses[0]
    assert fit(2, tmp_path, 4, module=module, callbacks=[SavesAt(hook)], compare=False).losses == reference.losses
    assert_fresh(tmp_path / "3.ckpt", tmp_path)
    if hook != "after the step":  # the last such save came before step 4
        assert_fresh(tmp_path / "by-hand.ckpt", tmp_path)


class SavesFromAGpu(L.Callback):
    patches_its_process = True

    def on_train_start(self, trainer, module):
        self.gpu = PretendGpu()
        to_gpu(module.chunks[0].buffers[0].grad_data)

    def on_after_backward(self, trainer, module):
        with pretend_gpu(self.gpu):
            trainer.save_checkpoint(f"{trainer.default_root_dir}/by-hand.ckpt")
        assert (self.gpu.pageable_bytes, len(self.gpu.pins)) == (0, 1)

    def on_train_end(self, trainer, module):
        with pretend_gpu(self.gpu):
            trainer.strategy.checkpoint_io.teardown()
        assert not self.gpu.pinned


@pytest.mark.slow
def test_displaced_gradients_wait_in_pinned_memory_that_is_reused(tmp_path):
    options = {"module": BorrowsTheGradientBuffer, **WITHOUT_SAVES}
    saving = fit(2, tmp_path, 4, callbacks=[SavesFromAGpu()], **options | {"plugin": True})
    assert saving.losses == fit_once(2, tmp_path, 4, **options).losses


class SyncsAsMegatronDoes(L.Callback):
    def on_after_backward(self, trainer, module):
        sync(module)


def test_a_bare_sync_between_the_gradients_and_the_step_damages_training(tmp_path):
    reference = fit_once(2, tmp_path, 4, module=GPT, **WITHOUT_SAVES)
    assert fit(2, tmp_path, 4, callbacks=[SyncsAsMegatronDoes()], **WITHOUT_SAVES).losses != reference.losses


@pytest.mark.parametrize(
    ("ranks", "layout"),
    # With either parallelism, it takes four ranks to have data-parallel weights that can be stale.
    one_of((2, {}), (4, {"pipeline_parallel": 2, "virtual_chunks": 2}), (4, {"experts": 4, "expert_parallel": 2})),
    ids=str,
)
def test_a_weights_only_save_is_fresh_in_every_chunk(tmp_path, ranks, layout):
    fit(ranks, tmp_path, 3, callbacks=[SavesAt("after the step", weights_only=True)], **layout)
    assert "optimizer_states" not in lightning_ckpt.load(tmp_path / "by-hand.ckpt")
    assert_fresh(tmp_path / "by-hand.ckpt", tmp_path)


class KeepsItsChunksInAList(GPT):
    def configure_model(self):
        super().configure_model()
        chunks = list(self.chunks)
        del self.chunks
        self.chunks = chunks


def test_chunks_in_a_plain_list_are_found_under_the_same_names(tmp_path):
    saved = fit(2, tmp_path, 3, module=KeepsItsChunksInAList).end
    assert_fresh(tmp_path / "3.ckpt", tmp_path)
    assert_same(fit(2, tmp_path, 4, resume=tmp_path / "3.ckpt").start, saved)
    assert_same(fit(2, tmp_path, 4, resume=tmp_path / "3.ckpt", module=KeepsItsChunksInAList).start, saved)


def hook_state(module):
    chunk = module.chunks[0]
    return (
        [list(part._forward_pre_hooks.items()) for part in chunk.modules()],
        dict(chunk.remove_forward_pre_hook_handles),
        [group.param_gather_dispatched for group in chunk.bucket_groups],
    )


class ChecksTheHooks(L.Callback):
    def __init__(self, hooks_on, save_fails):
        self.hooks_on, self.save_fails = hooks_on, save_fails

    def on_save_checkpoint(self, trainer, module, checkpoint):
        assert not module.chunks[0].remove_forward_pre_hook_handles
        if self.save_fails:
            raise ZeroDivisionError

    def on_train_batch_end(self, trainer, module, *_):
        chunk = module.chunks[0]
        chunk.module.register_forward_pre_hook(lambda *_: None)  # must stay behind Megatron's
        if not self.hooks_on:
            chunk.disable_forward_pre_hook(param_sync=False)
        before, weights = hook_state(module), [parameter.clone() for parameter in module.parameters()]
        with pytest.raises(ZeroDivisionError) if self.save_fails else nullcontext():
            trainer.save_checkpoint(f"{trainer.default_root_dir}/by-hand.ckpt")
        assert hook_state(module) == before
        assert all(map(torch.equal, weights, module.parameters())) == (
            not self.hooks_on
        )  # no gather where they are off
        if not self.hooks_on:
            chunk.enable_forward_pre_hook()


@pytest.mark.parametrize(("hooks_on", "save_fails"), [(True, False), (True, True), (False, False)])
def test_exactly_what_was_there_is_put_back(tmp_path, hooks_on, save_fails):
    assert len(fit(2, tmp_path, 2, every=0, callbacks=[ChecksTheHooks(hooks_on, save_fails)]).losses) == 2


class CountsFp8PostProcessing(L.Callback):
    """FP8 weights need a GPU, so this only shows that a save runs what Megatron runs on them after a gather."""

    patches_its_process = True

    def on_train_batch_end(self, trainer, module, *_):
        processed = []
        for name in ("is_float8tensor", "_param_uses_quantized_storage"):
            setattr(param_and_grad_buffer, name, lambda parameter: True)
        param_and_grad_buffer.post_all_gather_processing = processed.extend
        trainer.save_checkpoint(f"{trainer.default_root_dir}/by-hand.ckpt")
        assert set(processed) == set(module.parameters())


def test_the_work_that_follows_an_fp8_gather_is_done(tmp_path):
    assert fit(2, tmp_path, 1, every=0, callbacks=[CountsFp8PostProcessing()]).losses
