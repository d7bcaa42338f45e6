"""All programs, under the headings of the manual's tables."""

from tests.differential import combinations
from tests.differential.programs import callbacks, loaders, loops, metrics, optimizers, schedulers, strategies

_SINGLE_FEATURES = {
    "The training loop": loops.LOOPS,
    "Precision": loops.PRECISIONS,
    "Callbacks": callbacks.PROGRAMS,
    "Optimizers": optimizers.OPTIMIZERS,
    "Parameter groups and manual optimization": optimizers.ARRANGEMENTS,
    "Learning rate schedulers": schedulers.PROGRAMS,
    "Metrics": metrics.PROGRAMS,
    "Loaders and samplers": loaders.PROGRAMS,
    "Strategies and layouts": strategies.PROGRAMS,
}

GROUPS = _SINGLE_FEATURES | {"Combinations": [combinations.draw(_SINGLE_FEATURES, seed) for seed in range(24)]}
PROGRAMS = [program for group in GROUPS.values() for program in group]
