"""Resumes a run from each of its checkpoints, and judges the results against what the program has on record."""

import re

from tests.differential.comparison import differences_from_uninterrupted
from tests.differential.program import Exact, FailsAsStock, Warns
from tests.differential.running import run

_WARNING_OF_INEXACTNESS = re.compile(r"lightning_ckpt.*\bnot (be )?exact")


def resume(program, root, interrupted, name, *, with_plugin):
    """Runs the program again from one checkpoint, beside those others that had been saved by then."""
    moment = _moment_of(interrupted.checkpoints[name], interrupted)
    earlier = {
        each: interrupted.directory / each
        for each, checkpoint in interrupted.checkpoints.items()
        if _moment_of(checkpoint, interrupted) <= moment
    }
    return run(program, root, with_plugin=with_plugin, ckpt_path=name, files=earlier)


def _moment_of(checkpoint, saving_run):
    """Returns how many events came before a save."""
    if "events_before_save" in checkpoint:
        return checkpoint["events_before_save"]
    # A save of only the weights asks no callback. Those of the matrix come at the end of an epoch.
    events = [(event["kind"], event["epoch"]) for event in saving_run.ranks[0].events]
    return events.index(("end of epoch", checkpoint["epoch"])) + 1


def faults_of_resumes(program, root, uninterrupted, stock, place, *, with_plugin=True):
    """Resumes each checkpoint of one place, "mid_epoch" or "epoch_end". Returns a sentence for each fault."""
    expected, faults, is_confirmed = getattr(program, place), [], False
    names = [name for name in uninterrupted.checkpoints if name.startswith(place)]
    assert names, f"{program.name} has saved nothing in {place}"
    for name in names:
        try:
            resumed = resume(program, root, uninterrupted, name, with_plugin=with_plugin)
        except Exception as error:
            if not (isinstance(expected, FailsAsStock) and expected.phrase in str(error)):
                faults.append(f"{name} raises {type(error).__name__}: {error}")
            elif not _stock_raises(expected.phrase, program, root, stock, name):
                faults.append(f"{name} raises where stock Lightning does not: {error}")
            is_confirmed = True
            continue
        warned = [text for rank in resumed.ranks for text in rank.warnings if _WARNING_OF_INEXACTNESS.search(text)]
        if not warned:
            checkpoint = uninterrupted.checkpoints[name]
            if found := differences_from_uninterrupted(program, resumed, uninterrupted, checkpoint):
                faults.append(f"{name} is inexact and silent: {'; '.join(found[:3])}")
        elif isinstance(expected, Warns) and any(expected.phrase in text for text in warned):
            is_confirmed = True
        else:
            faults.append(f"{name} gives a warning that is not on record: {warned[0]}")
    if not (is_confirmed or faults or isinstance(expected, Exact)):
        faults.append(f"every {place} resume is exact now, but the record says: {expected}")
    return faults


def _stock_raises(phrase, program, root, stock, name):
    try:
        resume(program, root, stock, name, with_plugin=False)
    except Exception as error:
        return phrase in str(error)
    return False
