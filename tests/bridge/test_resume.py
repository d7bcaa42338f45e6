"""A run that has stopped goes on as if it had not, and Bridge's settings for a load mean what they always did."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

import lightning_ckpt
from tests.bridge.on_cpu import pretend_to_offload
from tests.bridge.support import (
    NO_DROPOUT,
    NOT_DISTRIBUTED,
    Watch,
    assert_goes_on,
    iterations,
    our_recipe,
    tracked,
    train,
    train_and_fail,
)
from tests.support.compare import assert_same
from tests.support.files import damage, names

# isort: split
from megatron.bridge.training.checkpointing import CheckpointSaveContext, create_checkpoint_manager
from megatron.bridge.training.config import DatasetProvider
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.mixed_precision import MixedPrecisionConfig
from megatron.bridge.training.model_load_save import load_model_config
from megatron.bridge.training.state import GlobalState
from megatron.core.rerun_state_machine import get_rerun_state_machine

STOP = {"train.exit_interval": 3}
TENSOR = {"model.tensor_model_parallel_size": 2}
PIPELINE = {"model.pipeline_model_parallel_size": 2, "model.pipeline_dtype": torch.bfloat16}
EMBEDDING = "embedding.word_embeddings.weight"


def test_a_resume_is_exact(reference, first_half, stopped):
    for before, whole in zip(first_half[1], reference, strict=True):
        assert_same(before.steps, {step: whole.steps[step] for step in (1, 2, 3)})
    assert_goes_on(train(our_recipe(stopped)), reference, step=3)
    assert (iterations(stopped), tracked(stopped)) == ([3, 6], 6)


def test_the_directory_has_what_bridges_tools_and_ours_look_for(first_half):
    root, _ = first_half
    assert names(root) == ["iter_0000003", "latest_checkpointed_iteration.txt", "latest_train_state.pt"]
    checkpoint = root / "iter_0000003"
    assert load_model_config(str(checkpoint))[0].hidden_size == 32
    assert torch.load(checkpoint / "train_state.pt")["consumed_train_samples"] == 12
    assert [(each.path, each.step) for each in lightning_ckpt.list_checkpoints(root)] == [(str(checkpoint), 3)]
    lightning_ckpt.verify(checkpoint)


SET_UPS = {
    "tensor parallel": TENSOR,
    "pipeline parallel, with tied embeddings": {**PIPELINE, "model.share_embeddings_and_output_weights": True},
    "fp16, without the distributed optimizer": {
        "mixed_precision": MixedPrecisionConfig(
            fp16=True, params_dtype=torch.float16, initial_loss_scale=4, loss_scale_window=2
        ),
        **NOT_DISTRIBUTED,
    },
    "virtual pipeline": {**PIPELINE, "model.num_layers": 4, "model.virtual_pipeline_model_parallel_size": 2},
    "experts": {
        "model.num_moe_experts": 4,
        "model.expert_model_parallel_size": 2,
        "model.moe_token_dispatcher_type": "allgather",
        "model.add_bias_linear": False,
    },
    "seeds by rank, and the rerun state machine": {
        "rng.data_parallel_random_init": True,
        "rerun_state_machine.rerun_mode": "validate_results",
    },
}


@pytest.mark.parametrize("settings", SET_UPS.values(), ids=SET_UPS)
def test_a_resume_is_exact_in_other_set_ups(tmp_path, settings):
    whole = train(our_recipe(tmp_path, settings))
    assert_goes_on(train(our_recipe(tmp_path, {**settings, "checkpoint.ckpt_step": 3})), whole, step=3)


class Offloads(Watch):
    @contextmanager
    def around_the_run(self):
        pretend_to_offload()
        yield


OFFLOADED = {
    "optimizer.use_precision_aware_optimizer": True,
    "optimizer.optimizer_cpu_offload": True,
    "optimizer.optimizer_offload_fraction": 1.0,
    "optimizer.overlap_cpu_optimizer_d2h_h2d": False,
    "optimizer.pin_cpu_grads": False,
    "optimizer.store_param_remainders": False,
}


def test_a_resume_is_exact_although_bridge_overwrites_the_offloaded_masters(tmp_path):
    whole = train(our_recipe(tmp_path, OFFLOADED), Offloads())
    assert_goes_on(train(our_recipe(tmp_path, {**OFFLOADED, "checkpoint.ckpt_step": 3}), Offloads()), whole, step=3)


def test_launching_a_finished_run_again_leaves_its_last_checkpoint_as_it_was(tmp_path):
    # Bridge takes no step then, but saves again, because the last step is no multiple of the interval.
    settings = {**OFFLOADED, "checkpoint.save_interval": 4}
    train(our_recipe(tmp_path, settings), Offloads())
    before = lightning_ckpt.load(tmp_path / "iter_0000006")
    assert train(our_recipe(tmp_path, settings), Offloads())[0].saves == [6]
    after = lightning_ckpt.load(tmp_path / "iter_0000006")
    for key in ("model", "optimizer", "random_state"):
        assert_same(after[key], before[key])


class SavesAtOnce(Watch):
    """Saves what has been loaded, before any step can change it."""

    def on_train_start(self, context):
        super().on_train_start(context)
        state, manager = context.state, create_checkpoint_manager(context.state.cfg.checkpoint)
        operations = state.train_state.floating_point_operations_so_far
        manager.save(
            CheckpointSaveContext(state, context.model, context.optimizer, context.scheduler, operations), None
        )
        manager.finalize_async_saves(state, blocking=True, terminate=True)


def test_a_resume_on_other_tensor_and_pipeline_sizes(tmp_path):
    plain = {**NO_DROPOUT, "model.make_vocab_size_divisible_by": 1}
    whole = train(our_recipe(source := tmp_path / "data", plain))
    weights = lightning_ckpt.load(source / "iter_0000003")["model"]
    for name, layout, ranks in (("tensor", TENSOR, 2), ("both", TENSOR | PIPELINE, 4), ("pipeline", PIPELINE, 2)):
        settings = {**plain, **layout, "checkpoint.load": str(source / "iter_0000003")}
        seen = train(our_recipe(source := tmp_path / name, settings), SavesAtOnce(), ranks=ranks)
        rows = [rank.at_start["weights"][EMBEDDING] for rank in seen if EMBEDDING in rank.at_start["weights"]]
        assert_same(torch.cat(rows), weights[EMBEDDING])
        for step in (4, 5, 6):  # Another layout sums in another order.
            assert seen[-1].steps[step]["loss"] == pytest.approx(whole[0].steps[step]["loss"], rel=2e-3)

    # The state has now been through all three, and has lost no bit.
    for back, never_left in zip(train(our_recipe(source, {**plain, "checkpoint.ckpt_step": 3})), whole, strict=True):
        for step in (4, 5, 6):
            for part in ("loss", "optimizer"):
                assert_same(back.steps[step][part], never_left.steps[step][part])


def assert_has_the_weights(seen, checkpoint):
    """Also after a step, which would bring back random weights if those were still the optimizer's masters."""
    saved = lightning_ckpt.load(checkpoint)["model"][EMBEDDING]
    assert_same(seen.at_start["weights"][EMBEDDING], saved)
    masters = [master for _, master, _ in seen.steps[min(seen.steps)]["optimizer"]]
    assert masters
    loaded = torch.cat([weight.flatten() for weight in seen.at_start["weights"].values()]).float()
    assert all(torch.isin(master, loaded).all() for master in masters)


class FailsOnOurWarnings(Watch):
    @contextmanager
    def around_the_run(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "lightning_ckpt")
            yield


def test_a_pretrained_checkpoint_gives_only_its_weights_and_only_to_a_new_run(first_half, tmp_path):
    # The first step of the warm-up has a learning rate of zero, and so leaves the masters as they were loaded.
    settings = {"checkpoint.pretrained_checkpoint": str(first_half[0])}
    seen = train(our_recipe(tmp_path, settings), FailsOnOurWarnings())
    assert seen[0].at_start["step"] == 0
    assert_has_the_weights(seen[0], first_half[0] / "iter_0000003")
    assert_goes_on(
        train(our_recipe(tmp_path, {**settings, "checkpoint.load": str(tmp_path / "iter_0000003")})), seen, step=3
    )


def test_a_checkpoint_without_the_optimizer(reference, tmp_path):
    train(our_recipe(tmp_path, {**STOP, "checkpoint.save_optim": False}))
    assert "optimizer" not in lightning_ckpt.load(tmp_path / "iter_0000003")
    assert all("checkpoint.load_optim=False" in error for error in train_and_fail(our_recipe(tmp_path)))
    seen = train(our_recipe(tmp_path, {"checkpoint.load_optim": False}))
    assert_has_the_weights(seen[0], tmp_path / "iter_0000003")
    for part in ("loss", "counters", "draws"):
        assert seen[0].steps[4][part] == reference[0].steps[4][part]


def test_load_rng_off_leaves_every_stream_as_it_was_seeded(reference, stopped):
    seen = train(our_recipe(stopped, {"checkpoint.load_rng": False}))[0]
    assert seen.steps[4]["draws"] == reference[0].steps[1]["draws"]
    assert seen.steps[4]["loss"] != reference[0].steps[4]["loss"]


def test_damage_is_an_error_on_all_ranks(stopped):
    damage(stopped / "iter_0000003")
    assert all("damaged" in error for error in train_and_fail(our_recipe(stopped)))


def test_weights_that_the_model_lacks_are_skipped_only_on_request(first_half, tmp_path):
    settings = {"checkpoint.pretrained_checkpoint": str(first_half[0]), "model.add_bias_linear": False}
    errors = train_and_fail(our_recipe(tmp_path, settings))
    assert all("bias" in error and "checkpoint.dist_ckpt_strictness" in error for error in errors)
    seen = train(our_recipe(tmp_path, {**settings, "checkpoint.dist_ckpt_strictness": "ignore_all"}))
    assert_has_the_weights(seen[0], first_half[0] / "iter_0000003")


def step_that_rank_one_suspects(state: GlobalState, data_iterator, model):
    output, loss_function = forward_step(state, data_iterator, model)
    is_suspect = dist.get_rank() == 1 and state.train_state.step == 2 and model.training
    get_rerun_state_machine().validate_result(output.detach().sum(), lambda _: is_suspect, "a suspect result")
    return output, loss_function


def test_a_suspect_step_is_run_again_after_the_restart(tmp_path):
    recipe = our_recipe(tmp_path, {**NO_DROPOUT, "rerun_state_machine.rerun_mode": "validate_results"})
    assert [rank.exit_code for rank in train(recipe, step=step_that_rank_one_suspects)] == [16, 16]
    assert tracked(tmp_path) == 2
    # Rank 1 knows its failed call, finds itself on the same device again, and asks for another restart at once.
    again = train(recipe, step=step_that_rank_one_suspects)
    assert [(rank.at_start["step"], rank.exit_code, rank.saves) for rank in again] == [(2, 16, [])] * 2


class Stream:
    """A loader that only its own `save_state` can resume, as Energon's is."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position += 1
        seed = 1000 * dist.get_rank() + self.position
        tokens = torch.randint(64, (1, 17), generator=torch.Generator().manual_seed(seed))
        batch = {"tokens": tokens[:, :-1], "labels": tokens[:, 1:], "loss_mask": torch.ones(1, 16)}
        return batch | {"position_ids": torch.arange(16)[None], "attention_mask": torch.ones(1, 1, 16, 16).triu(1) > 0}

    def save_state(self):
        return {"position": self.position}

    def restore_state(self, state):
        self.position = state["position"]


@dataclass(kw_only=True)
class Streams(DatasetProvider):
    seq_length: int = 16
    skip_getting_attention_mask_from_dataset: bool = False

    def build_datasets(self, context):
        return Stream(), None, None


def test_a_loader_that_keeps_its_own_position_gets_it_back(tmp_path):
    settings = {"dataset": Streams(dataloader_type="external"), "validation.eval_iters": 0}
    settings |= {"checkpoint.save_interval": 2, "checkpoint.most_recent_k": 2}
    whole = train(our_recipe(tmp_path, settings))
    assert iterations(tmp_path) == iterations(tmp_path / "energon") == [4, 6]
    assert_goes_on(train(our_recipe(tmp_path, {**settings, "checkpoint.ckpt_step": 4})), whole, step=4)
