"""Draws programs that combine one part from each of several groups.

The draw does not follow SAMPLE_SEED, because the manual lists its results.
"""

import random
from dataclasses import fields, replace

from tests.differential.program import Program

_PLAIN = Program("plain")
_PARTS = 5


def draw(groups, seed):
    """Returns a program made of parts from the groups. Its resumes are expected to warn only where a part's do."""
    combination, names = _PLAIN, []
    for heading in _shuffled(groups, seed):
        candidates = [part for part in groups[heading] if part.combines and _fits(part, combination)]
        if candidates and len(names) < _PARTS:
            part = _shuffled(candidates, seed)[0]
            combination = _merged(combination, part)
            names.append(part.name)
    return replace(combination, name=f"Combination {seed}: {' + '.join(names)}")


def _shuffled(values, seed):
    """Each value draws its place by its name, so a new program changes only the combinations that it joins."""
    return sorted(values, key=lambda value: random.Random(f"{seed} {value}").random())


def _departures(program):
    """Returns the fields in which a program is not the plain one."""
    values = {field.name: getattr(program, field.name) for field in fields(Program) if field.name != "name"}
    return {name: value for name, value in values.items() if value != getattr(_PLAIN, name)}


def _fits(part, combination):
    """Says whether the part departs from the plain program, and overrides no choice that has been made."""
    taken = _departures(combination)
    for name, value in _departures(part).items():
        if name not in taken or isinstance(value, tuple):
            continue
        if not isinstance(value, dict) or value.keys() & taken[name].keys():
            return False
    return bool(_departures(part))


def _merged(combination, part):
    changes = _departures(part)
    for name, value in changes.items():
        if isinstance(value, tuple):
            changes[name] = getattr(combination, name) + value
        elif isinstance(value, dict):
            changes[name] = getattr(combination, name) | value
    return replace(combination, **changes)
