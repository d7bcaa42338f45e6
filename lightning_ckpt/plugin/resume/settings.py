"""Tracks the settings that a run makes on its modules and its data, and that no `state_dict` holds.

The settings are: which parameters are frozen, which modules are in training mode, the states of the modules'
generators, and whatever the *epoch hooks*, `on_train_epoch_start` and `on_train_epoch_end`, have set. Those hooks
cannot be run again on a resume, since they may also have effects that the checkpoint already holds. Everything here is
rank-local and runs in the training thread.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import BaseFinetuning
from torchmetrics import Metric

from lightning_ckpt.plugin.resume import attributes, callbacks, hooks
from lightning_ckpt.plugin.resume.attributes import Objects
from lightning_ckpt.plugin.resume.change_log import ChangeLog
from lightning_ckpt.plugin.resume.contents import ContentLog
from lightning_ckpt.plugin.resume.report import Report, listed

_Flags = dict[str, bool]


class Settings:
    """Tracks one fit's settings. It records only changes, so a resumed run may start with different settings.

    Args:
        data_parts: Returns the present training loaders and their parts, by their paths.
    """

    def __init__(self, trainer: Any, data_parts: Callable[[], Objects]) -> None:
        self._trainer, self._data_parts = trainer, data_parts
        self._first_trainable: _Flags = {}
        self._first_modes: _Flags = {}
        self._log, self._contents = ChangeLog(), ContentLog()
        # The attributes to which the epoch hooks have assigned an object, each with whether they did so in every epoch.
        self._assigned: dict[str, bool] = {}
        self._has_seen_an_epoch = self._has_begun = False
        # Searching all modules is slow, so only an epoch's first save does it.
        self._known_generator_owners: Objects | None = None

    def on_train_start(self) -> None:
        """Records the modules' `requires_grad` and `training` flags, before any training hook has run."""
        self._first_trainable, self._first_modes = self._trainable(), self._modes()

    def before_epoch_hooks(self) -> None:
        """Starts watching for changes, before the user's `on_train_epoch_end` or `on_train_epoch_start` runs."""
        self._begin()
        self._log.note_changes()
        self._contents.note_changes()
        objects = self._objects()
        self._log.watch(objects)
        self._contents.watch(objects)

    def _begin(self) -> None:
        """Notes the values that this process has once every `on_train_start` has run."""
        if not self._has_begun:
            self._has_begun = True
            self._log.begin(self._model_objects())
            self._contents.begin(self._objects())

    def after_epoch_start(self) -> None:
        """Stops watching. The user is responsible for saving state that changes from batch to batch."""
        assigned = self._log.note_changes()
        self._log.watch({})
        self._contents.note_changes()
        self._contents.watch({})
        self._assigned = {
            path: path in assigned and self._assigned.get(path, not self._has_seen_an_epoch)
            for path in sorted({*assigned, *self._assigned})
        }
        self._has_seen_an_epoch, self._known_generator_owners = True, None

    def stop_watching(self) -> None:
        """Drops all references to the watched objects."""
        self._log, self._contents, self._known_generator_owners = ChangeLog(), ContentLog(), None

    def capture(self) -> dict[str, Any]:
        """Returns the settings for a record."""
        objects = {} if self._log.is_empty and self._contents.is_empty and not self._assigned else self._objects()
        if self._known_generator_owners is None:
            self._known_generator_owners = attributes.with_generators(self._generator_owners())
        return {
            "trainable": _changed(self._first_trainable, self._trainable()),
            "modes": _changed(self._first_modes, self._modes()),
            "scalars": self._log.changes(objects),
            "contents": self._contents.changes(objects),
            "objects": {
                path: (attributes.fingerprint_at(objects, path), in_every_epoch)
                for path, in_every_epoch in self._assigned.items()
            },
            "callbacks": hooks.epoch_starters(self._trainer),
            "generators": attributes.generator_states(self._known_generator_owners),
        }

    def restore(self, saved: dict[str, Any], report: Report, *, is_mid_epoch: bool) -> None:
        """Applies what `capture` returned, except the generators, and reports what it cannot apply."""
        self._begin()
        gone = sorted({*saved.get("callbacks", ())} - {*hooks.epoch_starters(self._trainer)})
        if not gone or callbacks.of_class(self._trainer, BaseFinetuning):
            self._restore_flags(saved)
        # We cannot tell which hook made which setting, and the user may have removed the callback in order to be rid of
        # its settings. So none are restored.
        if gone:
            if any(saved.get(kind) for kind in ("trainable", "modes", "scalars", "contents", "objects")):
                report.add(
                    f"{listed(gone)} is no longer a callback, so what hooks between epochs had set is not set again"
                )
            return
        objects = self._objects()
        # A number may record that an object has been set up. If an object is lost, the numbers keep their first values,
        # so that the user's hook may set the object up again.
        may_assign = not self._lost_objects(saved, objects, is_mid_epoch)
        scalars = {
            path: (first, last, is_safe and may_assign) for path, (first, last, is_safe) in saved["scalars"].items()
        }
        missed = self._log.restore(objects, scalars) + self._lost_objects(saved, objects, is_mid_epoch)
        missed += self._contents.restore(objects, saved.get("contents", {}))
        self._assigned = {path: in_every_epoch for path, (_, in_every_epoch) in saved["objects"].items()}
        self._has_seen_an_epoch = True
        if missed:
            report.add(f"the checkpoint lacks what hooks between epochs had set: {listed(missed)}")

    def _restore_flags(self, saved: dict[str, Any]) -> None:
        module = self._trainer.lightning_module
        for name, parameter in module.named_parameters():
            if name in saved["trainable"]:
                parameter.requires_grad_(saved["trainable"][name])
        for name, submodule in module.named_modules():
            if name in saved["modes"]:
                submodule.training = saved["modes"][name]

    @staticmethod
    def _lost_objects(saved: dict[str, Any], objects: Objects, is_mid_epoch: bool) -> list[str]:
        """Returns the attributes whose object an epoch hook had assigned, and is not about to assign again."""
        return [
            path
            for path, (fingerprint, in_every_epoch) in saved["objects"].items()
            if (is_mid_epoch or not in_every_epoch) and attributes.fingerprint_at(objects, path) != fingerprint
        ]

    def restore_generators(self, saved: dict[str, Any], report: Report, *, skip: list[object]) -> None:
        """Restores the generators of the modules, the data module and the callbacks, except those in `skip`."""
        if missed := attributes.set_generator_states(self._generator_owners(), saved["generators"], skip=skip):
            report.add(f"these random generators are gone or of another kind: {listed(missed)}")

    def _trainable(self) -> _Flags:
        module = self._trainer.lightning_module
        # `toggle_optimizer` freezes parameters for a moment, and keeps their real flags there.
        untoggled = module._param_requires_grad_state
        return {name: untoggled.get(value, value.requires_grad) for name, value in module.named_parameters()}

    def _modes(self) -> _Flags:
        if self._trainer.validating:  # Lightning will put these back when the validation ends.
            return dict(self._trainer.fit_loop.epoch_loop.val_loop._module_mode.mode)
        return {name: module.training for name, module in self._trainer.lightning_module.named_modules()}

    def _model_objects(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules(prefix="module")
        objects = {path: module for path, module in modules if not isinstance(module, Metric)}
        return objects if self._trainer.datamodule is None else {**objects, "datamodule": self._trainer.datamodule}

    def _objects(self) -> Objects:
        return {**self._model_objects(), **self._data_parts()}

    def _generator_owners(self) -> Objects:
        owners = self._model_objects()
        for callback in self._trainer.callbacks:
            name = type(callback).__name__
            while name in owners:  # There may be several of one class.
                name += "'"
            owners[name] = callback
        return owners


def _changed(first: _Flags, present: _Flags) -> _Flags:
    return {name: flag for name, flag in present.items() if first.get(name, flag) != flag}
