"""The object that Bridge's loop calls to save and to load."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_ckpt.bridge import library, loop_state, recipe, refusals, reports
from lightning_ckpt.bridge.checkpointer import BridgeCheckpointer
from lightning_ckpt.bridge.run_directory import RUN_CONFIG, TRAIN_STATE, RunDirectory, has_our_commit, is_ours
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import locate

_log = logging.getLogger("lightning_ckpt")


class CheckpointManager:
    """Implements Bridge's protocol of this name. All ranks make it and call it together, in the training thread.

    Bridge makes it once the process group exists, and before it looks for a checkpoint to resume from.

    Attributes:
        checkpointing_context: Bridge reads here where the state of its data loader lies.
    """

    def __init__(self, checkpoint_config: Any) -> None:
        library.check_names()
        refusals.check_checkpoint_config(checkpoint_config)
        self._config = checkpoint_config
        options = recipe.options_in(checkpoint_config.custom_manager_class)
        options["layout"] = "shards"
        self._checkpointer = BridgeCheckpointer(**options)
        self._default_manager = library.bridge("training.checkpointing").DefaultCheckpointManager(checkpoint_config)
        self.checkpointing_context: dict[str, Any] = self._default_manager.checkpointing_context
        self._blocks = options.get("mode") == "sync"
        self._has_started = False
        self._before_first_step: list[Callable[[], object]] = []
        self._report_save: Callable[[], None] | None = None  # It is set while a save is in flight.
        self._checkpointer.on_rank_zero("the run's directory", self._catch_up)

    def save(self, ctx: Any, callback_manager: Any) -> None:
        """Takes a snapshot, and returns while it is written. The trackers and the deletions follow its commit."""
        fault_tolerance = library.bridge("training.fault_tolerance")
        fault_tolerance.on_checkpointing_start(ctx.state)
        refusals.check_model(library.core("utils").unwrap_model(ctx.model))
        if not self._has_started:  # A finished run that is launched again saves without taking a step.
            self._start(ctx.state)
        self._finish_save()
        if (directory := _mounted(self._config.save)) is None:
            raise CheckpointError(f"checkpoint.save={self._config.save!r} names no directory to save into.")
        run, step = RunDirectory(directory), ctx.state.train_state.step
        checkpoint, keep = run.checkpoint_at(step), self._config.most_recent_k
        outdated: list[int] = []

        def prepare() -> None:
            run.prepare(step, partial(_write_companions, ctx.state))
            outdated.extend(run.outdated_steps(step, keep) if keep is not None and keep >= 0 else ())

        self._checkpointer.on_rank_zero(checkpoint, prepare)
        self._checkpointer.on_all_ranks(checkpoint, partial(_save_data_loader, ctx, run))
        outcomes: list[bool] = []
        self._checkpointer.save(checkpoint, loop_state.state_to_save(ctx)).on_done(outcomes.append)
        has_ended = bool(outcomes)  # `on_done` calls at once only if the save has blocked.
        self._report_save = partial(reports.report_save, ctx, callback_manager, checkpoint, step)

        def follow() -> None:
            self._checkpointer.after_save(f"Tracking {checkpoint}", partial(run.publish, step), checkpoint)
            for old_step in outdated:
                self._checkpointer.remove_iteration(run.checkpoint_at(old_step))
                self._checkpointer.remove_iteration(_data_loader_states(run).checkpoint_at(old_step))

        if has_ended:  # The tracking and the deletions then happen at once, and the other ranks must hear of a failure.
            self._checkpointer.on_rank_zero(checkpoint, follow)
            self._finish_save()
        elif dist.get_rank() == 0:
            follow()
        fault_tolerance.on_checkpointing_end(global_state=ctx.state, is_async_finalization=False)

    def load(self, ctx: Any) -> tuple[int, int]:
        """Loads the checkpoint that Bridge would choose, and returns the step and the floating-point operations so far.

        One that we have not written goes to Bridge's own manager.
        """
        refusals.check_recipe(ctx.state.cfg)
        self._finish_save()
        found = self._checkpointer.on_rank_zero("the checkpoint to load", self._find_checkpoint)
        if found is None:
            loaded: tuple[int, int] = self._default_manager.load(ctx)
            return loaded
        self._config.finetune |= found["is_pretrained"]
        saved, train_state = loop_state.Summary(**found["summary"]), ctx.state.train_state
        checkpoint, state = Path(saved.path), loop_state.state_to_load(ctx, saved)
        self._load(checkpoint, state)
        self._settle_optimizer(checkpoint, ctx, was_loaded=loop_state.OPTIMIZER in state)
        self._settle_random_state(checkpoint, state.get(loop_state.RANDOM_STATE))
        library.core("num_microbatches_calculator").update_num_microbatches(train_state.consumed_train_samples)
        data_loader_states = _data_loader_states(RunDirectory(checkpoint.parent))
        self.checkpointing_context["dataloader_state_dir"] = str(data_loader_states.path)
        reports.report_load(ctx.state, checkpoint)
        return train_state.step, train_state.floating_point_operations_so_far

    def finalize_async_saves(self, state: Any, blocking: bool = False, terminate: bool = False) -> None:
        """Reports a save that has ended, or raises its failure, on all ranks at the same step.

        Bridge calls it before every step, and with both flags when the run ends.
        """
        if not (blocking or self._has_started):
            self._start(state)
        if blocking or (self._report_save is not None and self._checkpointer.is_idle_everywhere()):
            self._finish_save()
        if terminate:
            self._checkpointer.close()
        self._default_manager.finalize_async_saves(state, blocking, terminate)  # `async_save` may have made workers.

    def _start(self, state: Any) -> None:
        """Runs before the first step or save. A run that loads nothing first shows us its whole recipe here."""
        self._has_started = True
        refusals.check_recipe(state.cfg)
        if directory := _mounted(self._config.save):
            self._checkpointer.try_directory(directory)
        # Fault tolerance would otherwise take the length of a snapshot for that of a save, and time a later wait out.
        state.fault_tolerance_state.is_async_chkpt_enabled |= not self._blocks
        while self._before_first_step:
            self._before_first_step.pop(0)()

    def _finish_save(self) -> None:
        report, self._report_save = self._report_save, None
        if report is not None:
            # Only rank 0 would hear by itself of a tracker or a deletion that has failed.
            self._checkpointer.on_all_ranks(self._config.save, self._checkpointer.wait)
            report()

    def _load(self, checkpoint: Path, state: dict[str, Any]) -> None:
        """Loads into the state. It keeps the random streams as they are, although the optimizer's entry has some."""
        strictness, streams = self._config.dist_ckpt_strictness, loop_state.random_state()
        try:
            self._checkpointer.load(checkpoint, state, strict=strictness != "ignore_all")
        except CheckpointError as error:
            error.add_note(
                "In Megatron-Bridge, checkpoint.ckpt_step picks another checkpoint. Missing and extra weights are "
                f"skipped only if checkpoint.dist_ckpt_strictness is 'ignore_all', and it is {strictness!r}."
            )
            raise
        loop_state.set_random_state(streams)

    def _settle_optimizer(self, checkpoint: Path, ctx: Any, *, was_loaded: bool) -> None:
        """Makes sure that the first step starts from the right master weights."""

        def load_again() -> None:
            self._load(checkpoint, {loop_state.MODEL: ctx.model, loop_state.OPTIMIZER: ctx.optimizer})
            ctx.opt_param_scheduler.step(increment=0)  # The recipe may override the saved learning rate.

        if was_loaded and ctx.state.cfg.optimizer.optimizer_cpu_offload:
            # Bridge's next act is to overwrite this optimizer's master weights with the rounded weights of the model.
            self._before_first_step.append(load_again)
        elif not was_loaded and ctx.optimizer is not None:
            ctx.optimizer.reload_model_params()  # Its master weights are still the random ones.

    def _settle_random_state(self, checkpoint: Path, loaded: dict[str, Any] | None) -> None:
        if loaded is not None:
            loop_state.set_random_state(loaded)
            # Bridge makes its data iterators after the load, and each draws a seed that the saved run had drawn before.
            self._before_first_step.append(partial(loop_state.set_random_state, loaded))
        elif self._config.load_rng and not self._config.finetune:
            reports.say(f"{checkpoint} has no random states for this parallel layout, so they start anew.")

    def _catch_up(self) -> None:
        """Runs on rank 0. It makes sure that Bridge, which is about to look for a tracker, will see what there is."""
        if save := _mounted(self._config.save):
            RunDirectory(save).catch_up()
        for setting in ("load", "pretrained_checkpoint"):
            if (path := _mounted(getattr(self._config, setting))) is None:
                continue
            (run := RunDirectory(path.parent if has_our_commit(path) else path)).catch_up()
            if _bridge_finds_checkpoint(str(path)):
                continue
            if is_ours(path):
                raise CheckpointError(
                    f"checkpoint.{setting} names {path}, which has no {RUN_CONFIG}, so Bridge would ignore it and "
                    "start from scratch. Name a checkpoint that Bridge's loop has saved, with all of its files."
                )
            if steps := [step for step in run.steps() if is_ours(run.checkpoint_at(step))]:
                _log.warning(
                    "lightning_ckpt: %s has checkpoints but no tracker, so Bridge ignores them. To load one, set "
                    "checkpoint.%s to %s.",
                    path,
                    setting,
                    run.checkpoint_at(steps[-1]),
                )

    def _find_checkpoint(self) -> dict[str, Any] | None:
        """Runs on rank 0, and chooses as Bridge does. It returns None unless the choice is a checkpoint of ours."""
        config = self._config
        is_pretrained = config.pretrained_checkpoint is not None and not _bridge_finds_checkpoint(config.load)
        if (path := _mounted(config.pretrained_checkpoint if is_pretrained else config.load)) is None:
            return None
        if not has_our_commit(path):
            run = RunDirectory(path)
            if (step := run.tracked_step() if config.ckpt_step is None else config.ckpt_step) is None:
                return None
            path = run.checkpoint_at(step)
        if not is_ours(path):
            return None
        return {"is_pretrained": is_pretrained, "summary": asdict(loop_state.Summary.of(path))}


def _mounted(path: str | None) -> Path | None:
    """Returns the absolute path, unless the setting is empty or a URL."""
    return place if path and isinstance(place := locate(path), Path) else None


def _bridge_finds_checkpoint(path: str | None) -> bool:
    utilities = library.bridge("training.utils.checkpoint_utils")
    return bool(utilities.checkpoint_exists(path) or utilities.is_hf_checkpoint_dir(path))


def _write_companions(state: Any, directory: Path) -> None:
    """Writes the files that Bridge's own tools look for beside the weights. Only rank 0 calls it."""
    config = state.cfg
    torch.save(state.train_state.state_dict(), directory / TRAIN_STATE)
    config.to_yaml(str(directory / RUN_CONFIG))
    if config.checkpoint.save_tokenizer_assets:
        tokenizer = getattr(config.dataset, "tokenizer", None)
        library.bridge("training.checkpointing").save_tokenizer_assets(tokenizer, config.tokenizer, str(directory))


def _data_loader_states(run: RunDirectory) -> RunDirectory:
    return RunDirectory(run.path / library.bridge("training.checkpointing").DATALOADER_STATE_SUBDIR)


def _save_data_loader(ctx: Any, run: RunDirectory) -> None:
    """Has Bridge save the position of a loader that keeps one, as Energon's does. Bridge also restores it."""
    directory = getattr(ctx.state.cfg.dataset, "dataloader_save", None)
    if directory is None and hasattr(getattr(ctx.train_data_iterator, "iterable", None), "save_state"):
        directory = str(_data_loader_states(run).path)
    library.bridge("training.checkpointing").maybe_save_dataloader_state(
        library.core("utils").unwrap_model(ctx.model),
        ctx.train_data_iterator,
        ctx.state.train_state.step,
        directory,
        pg_collection=ctx.pg_collection,
    )
