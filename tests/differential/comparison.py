"""Says how two runs differ. Each function returns a list of sentences, which is empty if they do not."""

from collections.abc import Mapping

from tests.differential import outputs
from tests.differential.contents import comparable_contents
from tests.differential.differences import differences


def differences_from_stock(program, plugin, stock):
    """Compares an uninterrupted run that had the plugin with one that had not."""
    found = []
    for rank, (actual, expected) in enumerate(zip(plugin.ranks, stock.ranks, strict=True)):
        found += differences(actual.events, expected.events, f"rank {rank}'s events")
        found += _final_differences(program, actual.final_state, expected.final_state, rank)
    found += _differences_in_files(program, plugin.directory, stock.directory)
    rows, stock_rows = outputs.logged_rows(plugin.directory), outputs.logged_rows(stock.directory)
    if _steps_run_forwards(stock_rows) and not _steps_run_forwards(rows):
        found.append(f"the logged steps run backwards: {[row['step'] for row in rows]}")
    rows = outputs.without_metrics(rows, outputs.OUR_METRICS)
    return found + differences(_masked(program, rows), _masked(program, stock_rows), "logged rows")


def differences_from_uninterrupted(program, resumed, uninterrupted, checkpoint):
    """Compares a resumed run with what the uninterrupted one did after it had saved this checkpoint."""
    found = []
    for rank, (actual, expected) in enumerate(zip(resumed.ranks, uninterrupted.ranks, strict=True)):
        found += differences(actual.events, expected.events[actual.events_before_resume :], f"rank {rank}'s events")
        # DDP replaces the other ranks' buffers by rank 0's. Where they are used before that, the logged rows show it.
        ignored = {"buffers": None} if rank > 0 and str(program.strategy).startswith("ddp") else {}
        found += _final_differences(program, actual.final_state | ignored, expected.final_state | ignored, rank)
    names = [dict.fromkeys(outputs.checkpoint_names(run.directory)) for run in (resumed, uninterrupted)]
    found += differences(*names, "the set of checkpoints")
    # A measurement starts afresh in a new process, so it may be logged in other rows.
    rows, all_rows = (
        outputs.without_metrics(outputs.logged_rows(run.directory), (outputs.OUR_METRICS, *program.measurements))
        for run in (resumed, uninterrupted)
    )
    # Rows at the checkpoint's own step may have come before the save or after it. All later ones are due.
    saved_step = checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"]
    count = max(len(rows), sum(int(row["step"]) > saved_step for row in all_rows))
    return found + differences(rows, all_rows[max(0, len(all_rows) - count) :], "logged rows")


def _final_differences(program, actual, expected, rank):
    return differences(_masked(program, actual), _masked(program, expected), f"rank {rank}'s final state")


def _differences_in_files(program, directory, stock_directory):
    names, stock_names = (dict.fromkeys(outputs.file_names(each)) for each in (directory, stock_directory))
    found = differences(names, stock_names, "files")
    for name in sorted(names.keys() & stock_names.keys() - {outputs.METRICS_FILE}):
        contents = comparable_contents(program, directory / name, stock_directory / name)
        found += differences(*(_masked(program, each) for each in contents), f"files[{name!r}]")
    return found


def _masked(program, value):
    """Returns nested state in which the program's measurements keep their names but lose their values."""
    if isinstance(value, Mapping):
        return {
            key: "measured" if str(key).startswith(program.measurements) else _masked(program, item)
            for key, item in value.items()
        }
    return [_masked(program, item) for item in value] if isinstance(value, list) else value


def _steps_run_forwards(rows):
    steps = [int(row["step"]) for row in rows]
    return steps == sorted(steps)
