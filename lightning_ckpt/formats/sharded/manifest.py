"""Encodes and decodes manifest.json, the one file whose arrival commits a shard directory."""

import json
import operator
from dataclasses import asdict, dataclass
from typing import Any

from lightning_ckpt.errors import CorruptCheckpointError, damaged
from lightning_ckpt.formats import FORMAT_VERSION, newer_version, parsing
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.storage import StoragePath, manifest_of
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID

FORMAT_NAME = "lightning_ckpt"

Files = dict[str, dict[str, int]]  # Maps a file's name to its "size" and its "crc32".


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json. The names and the order of these fields are part of the format.

    Attributes:
        save_id: The name of the subdirectory that holds the data.
        step: The state's `global_step`, if it has one.
        world_size: How many ranks saved.
        files: The size and the checksum of the index and of the skeleton.
        rank_files: Whether each rank has written a file with its record for an exact resume.
        overlays: Whether each rank except rank 0 has written an overlay, with the tensors in which it differs from rank
            0.
    """

    save_id: str
    step: int | None
    world_size: int
    files: Files
    rank_files: bool = False
    overlays: bool = False

    def encode(self) -> bytes:
        """Returns the bytes of manifest.json, which also holds the format's name and version, and its own checksum."""
        fields = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **asdict(self)}
        return json.dumps({**fields, "crc32": _checksum(fields)}, indent=1).encode()


def is_our_manifest(checkpoint: StoragePath) -> bool:
    """Returns whether a directory has a manifest.json that this package wrote, and not another program.

    It does not parse the file, so that a damaged checkpoint is still recognized, and can be overwritten.
    """
    manifest = checkpoint / MANIFEST
    return manifest.is_file() and f'"format": "{FORMAT_NAME}"'.encode() in manifest.read_bytes()


def read_manifest(checkpoint: StoragePath, folder: StoragePath | None = None) -> Manifest:
    """Reads and checks the manifest of a shard directory. If `checkpoint` is a link, `folder` is where it leads.

    Raises:
        CorruptCheckpointError: The manifest is missing or damaged.
        CheckpointError: The checkpoint has a newer format version than this package reads.
    """
    try:
        with parsing(damaged(checkpoint, f"{MANIFEST} cannot be parsed")):
            return _decode(checkpoint, json.loads(manifest_of(folder or checkpoint).read_bytes()))
    except FileNotFoundError:
        raise CorruptCheckpointError(
            f"{checkpoint} has no {MANIFEST}: its save or its copy never finished, or it is not a checkpoint."
        ) from None


def _decode(checkpoint: StoragePath, fields: dict[str, Any]) -> Manifest:
    stored_checksum = fields.pop("crc32", None)
    is_intact = stored_checksum == _checksum(fields)
    version = fields["version"]
    is_newer = version > FORMAT_VERSION
    if not is_intact:  # This comes first, since the damage may be in the version itself.
        claim = f", which claims format version {version}, newer than this lightning_ckpt reads" if is_newer else ""
        raise damaged(checkpoint, f"checksum mismatch in {MANIFEST}{claim}")
    if is_newer:
        raise newer_version(checkpoint, version)
    if not SAVE_ID.fullmatch(fields["save_id"]) or any("/" in name for name in fields["files"]):
        raise damaged(checkpoint, f"{MANIFEST} points outside its directory")
    return Manifest(
        save_id=fields["save_id"],
        step=fields["step"],
        world_size=operator.index(fields["world_size"]),  # It raises for anything but an integer.
        files=dict(fields["files"]),
        rank_files=bool(fields.get("rank_files")),
        overlays=bool(fields.get("overlays")),
    )


def _checksum(fields: dict[str, Any]) -> int:
    """Returns a checksum that depends neither on the order of the fields nor on how the file is indented."""
    return crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
