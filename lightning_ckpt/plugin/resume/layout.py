"""Tells whether a resume is on the ranks that saved, and if not, which of their random state the new ones may use."""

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

_MOMENTS = ("iter", "first")


def layout_of(trainer: Any) -> str:
    """Returns the sizes of the job's kinds of parallelism, as text."""
    return f"{topology_of(trainer.strategy).shape}{rng.parallel_layout()}"


def peers_of(trainer: Any) -> str:
    """Returns a hash of the ranks with which this one shares its weights.

    The sizes do not show that for a mesh of the user's own, or for another order of Megatron's ranks.
    """
    meshes = {value.device_mesh for value in trainer.lightning_module.parameters() if isinstance(value, DTensor)}
    described = sorted({repr((mesh.mesh_dim_names, mesh.mesh.tolist())) for mesh in meshes})
    return random_state.digest([described, rng.tensor_parallel_peers()])


def keep_what_ranks_share(record: dict[str, Any], loaders: Sequence[LoaderTracker], channel: Channel) -> None:
    """Drops from a record of another layout whatever differs between the saved ranks, or between the present ones.

    Otherwise ranks that must shuffle alike could inherit different orders, and ranks that must not could inherit one.
    What they all share is kept, so that the epoch goes on in its order. All ranks call this together.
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
    shared = channel.agree("resume", lambda: digests, _names_with_one_value)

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


def _names_with_one_value(by_rank: list[dict[str, str]]) -> list[str]:
    return [name for name, value in by_rank[0].items() if all(values.get(name) == value for values in by_rank)]
