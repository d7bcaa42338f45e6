"""NeMo's own Llama recipe, made tiny and run on CPU ranks. No function of NeMo's or Megatron's is replaced."""

import contextlib
import os
import sys
import threading

import torch

from examples import megatron_on_cpu
from examples.megatron_on_cpu import for_megatron


def wants_a_number():
    return sys._getframe(3).f_code.co_name == "_fix_tensors_device"


megatron_on_cpu.install()
for_megatron(torch.cuda, "current_device", lambda _: 0 if wants_a_number() else torch.device("cpu"))
for_megatron(torch.cuda, "Stream", lambda *_: None)
for_megatron(torch.cuda, "stream", lambda *_: contextlib.nullcontext())
for_megatron(torch.cuda, "is_initialized", lambda _: True)
for_megatron(torch.cuda, "set_rng_state", lambda *_, **__: None)
for_megatron(torch.nn.Module, "cuda", lambda _, module, *__: module)
for_megatron(torch.Tensor, "to", lambda to, own, *args, **kw: own if args[:1] == ("cuda",) else to(own, *args, **kw))
for_megatron(torch, "tensor", lambda real, *args, pin_memory=False, **kw: megatron_on_cpu.on_cpu(real, *args, **kw))

import fiddle
import lightning as L
import nemo_run as run
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer

import lightning_ckpt

llm.peft.utils.HAVE_TE = False  # it believes that it has Transformer Engine


def weights_of(trainer):
    """The embedding, which the first rank has whole unless it is tensor-parallel."""
    return next(trainer.lightning_module.parameters()).detach().clone()


class Watch(L.Callback, nl.io.IOMixin):
    """What each rank saw. It is a class attribute, since NeMo copies its callbacks."""

    seen = None

    def setup(self, trainer, module, stage):
        model_parallel_cuda_manual_seed(1)  # which NeMo does only where there is a GPU

    def on_train_start(self, trainer, module):
        Watch.seen = {"first step": trainer.global_step, "losses": [], "path": trainer.ckpt_path}
        Watch.seen["weights"] = weights_of(trainer)

    def on_train_end(self, trainer, module):
        Watch.seen["final weights"] = weights_of(trainer)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        Watch.seen["losses"].append(float(trainer.callback_metrics["reduced_train_loss"]))


class MaskedData(llm.MockDataModule):
    """NeMo's own forgets its place, and the attention mask that layers need without Transformer Engine."""

    def state_dict(self):
        return {"step": self.trainer.global_step}

    def load_state_dict(self, state):
        self.data_sampler.init_consumed_samples = self.data_sampler.prev_consumed_samples = 4 * state["step"]
        self.data_sampler.init_global_step = state["step"]

    def setup(self, stage=""):
        super().setup(stage)
        for data in (self._train_ds, self._validation_ds):
            data.create_attention_mask, data.attention_mask = True, torch.ones(1, 16, 16, dtype=torch.bool).triu(1)


def tiny_recipe(root, steps=6, asynchronous=True, save_last=True, **parallelism):
    recipe = llm.llama32_1b.pretrain_recipe(dir=str(root), name="run", num_gpus_per_node=int(os.environ["WORLD_SIZE"]))
    recipe.model = run.Config(
        llm.GPTModel,
        config=run.Config(
            llm.GPTConfig,
            num_layers=4,
            hidden_size=32,
            ffn_hidden_size=64,
            num_attention_heads=4,
            seq_length=16,
            vocab_size=64,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            use_cpu_initialization=True,
            gradient_accumulation_fusion=False,
            masked_softmax_fusion=False,
            cross_entropy_loss_fusion=False,
            share_embeddings_and_output_weights=False,
        ),
    )
    recipe.data = run.Config(MaskedData, 16, run.Config(NullTokenizer, vocab_size=63), micro_batch_size=1)
    data, trainer, strategy, saver = recipe.data, recipe.trainer, recipe.trainer.strategy, recipe.log.ckpt
    data.global_batch_size, data.num_train_samples, data.num_workers, data.pin_memory = 4, 1000, 0, False
    trainer.accelerator, trainer.max_steps, trainer.val_check_interval, trainer.limit_val_batches = "cpu", steps, 2, 1
    trainer.num_sanity_val_steps, trainer.enable_progress_bar, trainer.callbacks = 0, False, [run.Config(Watch)]
    strategy.ckpt_async_save, strategy.pipeline_dtype = asynchronous, torch.bfloat16
    strategy.ckpt_parallel_load = False  # NeMo's own exchange of shards needs CUDA
    for name, size in parallelism.items():
        setattr(strategy, f"{name}_model_parallel_size", size)
    recipe.optim.config.lr, recipe.optim.lr_scheduler.warmup_steps = 0.01, 20
    saver.train_time_interval, saver.save_top_k, saver.save_last, saver.save_optim_on_train_end = (
        None,
        1,
        save_last,
        True,
    )
    saver.monitor, saver.mode, saver.filename = "step", "max", "{step}"
    recipe.log.tensorboard, recipe.log.use_datetime_version = None, False
    return recipe


def train(root, steps=6, change=None, plugin=True, options=None, seed=0, **settings):
    L.seed_everything(seed, verbose=False)
    recipe = tiny_recipe(root, steps, **settings)
    if change is not None:
        change(recipe)
    if plugin:
        lightning_ckpt.nemo.add_to_recipe(recipe, **options or {})
    fiddle.build(recipe)()
    for thread in threading.enumerate():  # NeMo deletes in threads of its own
        if "_remove_checkpoint" in thread.name:
            thread.join()
    return Watch.seen


train.makes_its_own_group = True  # or NeMo would not set up Megatron's
