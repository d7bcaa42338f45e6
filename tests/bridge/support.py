"""A tiny GPT with dropout, trained by Megatron-Bridge's own `pretrain` on CPU ranks."""

import functools
import os
import random
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy
import torch

import lightning_ckpt
import tests.bridge.on_cpu  # noqa: F401  # It must come before Bridge.
from tests.support.compare import assert_same
from tests.support.ranks import outcomes, run_ranks

# isort: split
from megatron.bridge.models.gpt_provider import local_layer_spec
from megatron.bridge.recipes.gpt import vanilla_gpt_pretrain_config
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.rerun_state_machine import get_rerun_state_machine

STEPS = 6
# These make a model run without CUDA's kernels.
WITHOUT_KERNELS = {
    "model.transformer_layer_spec": local_layer_spec,
    "model.transformer_impl": "local",
    "model.use_cpu_initialization": True,
    "model.gradient_accumulation_fusion": False,
    "model.masked_softmax_fusion": False,
    "model.cross_entropy_loss_fusion": False,
    "model.persist_layer_norm": False,
    "model.apply_rope_fusion": False,
}
TINY = {
    **WITHOUT_KERNELS,
    "model.num_layers": 2,
    "model.hidden_size": 32,
    "model.ffn_hidden_size": 64,
    "model.num_attention_heads": 4,
    "model.seq_length": 16,
    "model.share_embeddings_and_output_weights": False,
    "train.train_iters": STEPS,
    "train.global_batch_size": 4,
    "train.micro_batch_size": 1,
    "validation.eval_interval": 3,
    "validation.eval_iters": 1,
    "optimizer.lr": 0.01,
    "optimizer.use_distributed_optimizer": True,
    "ddp.use_distributed_optimizer": True,
    "ddp.overlap_grad_reduce": True,
    "ddp.overlap_param_gather": True,
    "scheduler.lr_warmup_iters": 2,
    "dataset.seq_length": 16,
    "dataset.split": "8,1,1",
    "dataset.skip_getting_attention_mask_from_dataset": False,
    "dataset.num_workers": 0,
    "dataset.pin_memory": False,
    "dataset.persistent_workers": False,
    "logger.tensorboard_dir": None,
    "tokenizer.vocab_size": 64,
    "checkpoint.save_interval": 3,
    "dist.distributed_backend": "gloo",
}
NOT_DISTRIBUTED = {
    "optimizer.use_distributed_optimizer": False,
    "ddp.use_distributed_optimizer": False,
    "ddp.overlap_param_gather": False,
}
NO_DROPOUT = {"model.hidden_dropout": 0.0, "model.attention_dropout": 0.0}


def apply(recipe, settings):
    for path, value in settings.items():
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, recipe)
        assert hasattr(owner, name), f"Bridge has no setting {path}"
        setattr(owner, name, value)
    return recipe


def tiny_recipe(root, settings=()):
    """Bridge's own GPT recipe, made small, which saves into `root` and resumes from there."""
    directory = root and str(root)
    places = {"checkpoint.save": directory, "checkpoint.load": directory}
    return apply(vanilla_gpt_pretrain_config(), {**TINY, **places, **dict(settings)})


def our_recipe(root, settings=(), **options):
    return lightning_ckpt.nemo.add_to_recipe(tiny_recipe(root, settings), **options)


@dataclass
class Seen:
    """What one rank has seen of a run. `steps` has all that a resume must reproduce, by the number of the step."""

    steps: dict = field(default_factory=dict)
    at_start: dict = field(default_factory=dict)
    saves: list = field(default_factory=list)
    exit_code: object = None

    def since(self, step):
        return {number: values for number, values in self.steps.items() if number > step}


class Watch(Callback):
    """Subclasses add what a test does to the run."""

    def __init__(self):
        self.seen = Seen()

    def around_the_run(self):
        return nullcontext()

    def on_train_start(self, context):
        self.seen.at_start = {"step": context.state.train_state.step, "weights": weights_of(context.model)}

    def on_train_step_end(self, context):
        progress = context.state.train_state
        self.seen.steps[progress.step + 1] = {
            "loss": float(context.loss_dict["lm loss"]) if context.loss_dict else None,
            "optimizer": optimizer_state(context.optimizer),
            "counters": {name: value for name, value in vars(progress).items() if not name.startswith("do_")},
            "microbatches": get_num_microbatches(),
            "reruns": get_rerun_state_machine().current_iteration,
            "draws": (random.random(), numpy.random.random()),
        }

    def on_checkpoint_save(self, context):
        self.seen.saves.append(context.state.train_state.step)


def weights_of(chunks):
    named = (item for chunk in chunks for item in chunk.named_parameters())
    return {name.replace("module.", ""): weight.detach().clone() for name, weight in named}


def optimizer_state(optimizer):
    """The master weights, the moments and the learning rate, read without any code of ours."""
    inner = [link.optimizer for link in optimizer.chained_optimizers]
    return [
        (group["lr"], master.detach().clone(), {name: value.clone() for name, value in each.state[master].items()})
        for each in inner
        for group in each.param_groups
        for master in group["params"]
    ]


def one_rank(recipe, watch=None, step=forward_step):
    """The recipe has been edited in the test's process, and has come here as a pickle."""
    watch = watch or Watch()
    with watch.around_the_run():
        try:
            pretrain(recipe, step, callbacks=[watch])
        except SystemExit as error:  # That is how `exit_interval` ends a run.
            watch.seen.exit_code = error.code
    return watch.seen


one_rank.makes_its_own_group = True


def train(recipe, watch=None, *, ranks=2, **options):
    """What each rank has seen."""
    return run_ranks(ranks, one_rank, recipe, watch, **options)


def train_and_fail(recipe, watch=None, *, ranks=2):
    """What has gone wrong on each rank."""
    results = outcomes(ranks, one_rank, recipe, watch, patience=30)
    assert not any(has_returned for has_returned, _ in results)
    return [error for _, error in results]


def tracked(root):
    """The step that both of Bridge's trackers name."""
    step = int((root / "latest_checkpointed_iteration.txt").read_text())
    assert torch.load(root / "latest_train_state.pt")["step"] == step
    return step


def iterations(root):
    return sorted(int(name.removeprefix("iter_")) for name in os.listdir(root) if name.startswith("iter_"))


def assert_goes_on(resumed, reference, *, step):
    """Each rank has started at this step, and has then seen the bits that it sees in the reference run."""
    for ours, theirs in zip(resumed, reference, strict=True):
        assert ours.at_start["step"] == step
        assert ours.steps
        assert_same(ours.steps, theirs.since(step))
