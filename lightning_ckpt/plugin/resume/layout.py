"""Describes the parallel layout of a run, and adapts a record to a resume on a different layout.

It runs in the training thread, and is rank-local except `keep_what_ranks_share`.
"""

from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import DTensor

from lightning_ckpt.adapters.megatron import rng
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.plugin.backends import topology_of
from lightning_ckpt.plugin.resume import attributes, random_state
from lightning_ckpt.plugin.resume.loaders.indexed import SamplerTracker
from lightning_ckpt.plugin.resume.loaders.parts import seeds_in
from lightning_ckpt.plugin.resume.loaders.tracker import LoaderTracker

# The keys under which a `SamplerTracker`'s position holds random states.
_MOMENTS = ("iter", "first")


def layout_of(trainer: Any) -> str:
    """Returns the sizes of the job's kinds of parallelism, as text."""
    return topology_of(trainer.strategy).parallel_layout


def peers_of(trainer: Any) -> str:
    """Returns a hash of the ranks with which this one shares its weights.

    The parallel sizes alone do not identify those ranks if the user builds a custom mesh, or changes the order of
    Megatron's ranks.
    """
    meshes = {value.device_mesh for value in trainer.lightning_module.parameters() if isinstance(value, DTensor)}
    described = sorted({repr((mesh.mesh_dim_names, mesh.mesh.tolist())) for mesh in meshes})
    return random_state.digest([described, rng.tensor_parallel_peers()])


def keep_what_ranks_share(record: dict[str, Any], loaders: Sequence[LoaderTracker], channel: Channel) -> None:
    """Removes from a record every random state, seed and setting that is not the same on all ranks.

    This is for a resume on a different layout. A value is removed if it differs between the saved ranks or between the
    present ones. Otherwise ranks that must shuffle alike could inherit different orders, and ranks that must shuffle
    differently could inherit the same order. Values that all ranks share are kept, so that the epoch continues in its
    saved order. All ranks call this together.
    """
    pairs = zip(loaders, record["positions"], strict=True)
    passes = [position for loader, position in pairs if isinstance(loader, SamplerTracker) and position]
    snapshots = [position[moment] for position in passes for moment in _MOMENTS if moment in position]
    present_streams = random_state.capture()
    candidates: dict[str, object] = {
        name: [state, [streams.get(name) for streams, _ in snapshots]] for name, state in present_streams.items()
    }
    candidates["generators"] = [
        [attributes.generator_states(loader.parts.objects()) for loader in loaders],
        [states for _, states in snapshots],
        [position.get("generators") for position in passes],
        record["generators"],
    ]
    first_numbers = [description["parts"]["first_numbers"] for description in record.get("loaders", [])]
    candidates["seeds"] = [
        [seeds_in(loader.parts.numbers()) for loader in loaders],
        [seeds_in(numbers) for numbers in first_numbers],
    ]
    changes = {kind: record.get("settings", {}).get(kind, {}) for kind in ("scalars", "contents")}
    candidates |= {f"{kind} {path}": change for kind in changes for path, change in changes[kind].items()}
    digests = {name: random_state.digest(value) for name, value in candidates.items()}
    shared = channel.agree("resume", lambda: digests, _names_equal_on_all_ranks)

    for position in passes:
        for moment in filter(position.__contains__, _MOMENTS):
            streams, states = position[moment]
            kept = {name: state for name, state in streams.items() if name in shared}
            position[moment] = (kept, states if "generators" in shared else [])
        if "generators" not in shared:
            position.pop("generators", None)
    if "generators" not in shared:
        record["generators"] = []
    if "seeds" not in shared:
        for numbers in first_numbers:
            for path in seeds_in(numbers):
                del numbers[path]
    for kind, of_kind in changes.items():
        for path in [path for path in of_kind if f"{kind} {path}" not in shared]:
            del of_kind[path]


def _names_equal_on_all_ranks(by_rank: list[dict[str, str]]) -> list[str]:
    return [name for name, value in by_rank[0].items() if all(values.get(name) == value for values in by_rank)]
