"""`make test` runs a seeded sample of each sweep, and `make test-slow` runs each in full.

The seed is 0, unless SAMPLE_SEED in the environment gives another. A sweep is written in one of two ways:

- As the parameters of a test. Mark the test `@pytest.mark.sampled`. The sample then holds every value of every
  parameter at least once, but not every combination. `sampled("a", "b")` promises that only for the parameters that it
  names, and `sampled(at_least=3)` only a number of cases. The cases outside the sample get the mark `slow`. Where some
  cases must always run, leave the test unmarked and list the others inside `*one_of(...)`.
- As a loop inside a test. Take the `sweep` fixture, and loop over `sweep(values, count)`. The test then runs twice:
  over a sample of `count` values, and, with the mark `slow`, over all of them.
"""

import os
import random
from collections import defaultdict

import pytest

SEED = os.environ.get("SAMPLE_SEED", "0")


def _generator_for(test):
    """Each test has its own, so that a new test changes no other's sample."""
    return random.Random(f"{SEED} {test}")


def some_of(values, count, test):
    """So many of the values, in their order."""
    values = list(values)
    chosen = _generator_for(test).sample(range(len(values)), min(count, len(values)))
    return [values[index] for index in sorted(chosen)]


def all_of(values, count):
    return list(values)


def one_of(*cases):
    """Cases for `parametrize`, of which the sample holds one. A tuple gives the values of several parameters."""
    mark = pytest.mark.sampled(at_least=1)
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=mark) for case in cases]


def mark_cases_outside_the_sample_as_slow(items):
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            sweeps[item.nodeid.partition("[")[0]].append(item)
    for name, cases in sweeps.items():
        mark = cases[0].get_closest_marker("sampled")
        _generator_for(name).shuffle(cases)
        for case in _left_out(cases, *mark.args, **mark.kwargs):
            case.add_marker(pytest.mark.slow)


def _left_out(cases, *parameters, at_least=0):
    """Takes the case with the most values that are still missing, again and again, and returns the other cases."""
    if not parameters and not at_least:
        parameters = cases[0].callspec.params

    def values_of(case):
        return {(parameter, repr(case.callspec.params[parameter])) for parameter in parameters}

    others, missing = list(cases), set().union(*map(values_of, cases))
    while others and (missing or len(cases) - len(others) < at_least):
        taken = max(others, key=lambda case: len(values_of(case) & missing))
        others.remove(taken)
        missing -= values_of(taken)
    return others
