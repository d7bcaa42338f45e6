"""The matrix has all that Lightning and torch offer, and the manual shows the matrix."""

import importlib
import inspect
import pkgutil

import lightning as L
import torch
from torch.optim.lr_scheduler import LRScheduler

from tests.differential import table
from tests.differential.matrix import PROGRAMS
from tests.differential.programs.callbacks import EXCUSED


def public_subclasses(base, modules):
    classes = {kind for module in modules for _, kind in inspect.getmembers(module, inspect.isclass)}
    return {kind for kind in classes if issubclass(kind, base) and not kind.__name__.startswith("_")}


def test_each_of_lightnings_callbacks_is_used_or_excused():
    package = L.pytorch.callbacks
    names = [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    built_in = public_subclasses(L.Callback, map(importlib.import_module, names))
    callbacks = [build() for program in PROGRAMS for build in program.callbacks]
    # A callback counts only for its nearest built-in class, so that a subclass does not vouch for its base.
    used = {next(kind for kind in type(callback).__mro__ if kind in built_in) for callback in callbacks}
    assert built_in - used - EXCUSED.keys() == set()
    assert EXCUSED.keys() <= built_in


def test_each_of_torchs_optimizers_is_used():
    used = {getattr(program.optimizer, "func", None) for program in PROGRAMS}
    assert public_subclasses(torch.optim.Optimizer, [torch.optim]) - used == {torch.optim.Optimizer}


def test_each_of_torchs_schedulers_is_used():
    def new_optimizer():
        return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])

    used = {type(program.scheduler(new_optimizer())) for program in PROGRAMS if program.scheduler}
    assert public_subclasses(LRScheduler, [torch.optim.lr_scheduler]) - used == {LRScheduler}


def test_no_two_programs_share_a_name():
    assert len({program.name for program in PROGRAMS}) == len(PROGRAMS)


def test_the_manuals_tables_are_those_of_the_matrix():
    assert table.PAGE.read_text().endswith(table.tables()), "Run python -m tests.differential.table."
