"""manifest.json: the one file whose arrival commits a shard directory."""

import json
import operator
from dataclasses import asdict, dataclass
from typing import Any

from lightning_ckpt.errors import CorruptCheckpointError, damaged
from lightning_ckpt.formats import FORMAT_VERSION, newer_version, parsing
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.storage import StoragePath
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID

FORMAT_NAME = "lightning_ckpt"

Files = dict[str, dict[str, int]]  # the "size" and "crc32" of the index and of the skeleton


@dataclass(frozen=True)
class Manifest:
    save_id: str
    step: int | None
    world_size: int
    files: Files
    rank_files: bool = False

    def encode(self) -> bytes:
        fields = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **asdict(self)}
        return json.dumps({**fields, "crc32": _checksum(fields)}, indent=1).encode()


def is_our_manifest(checkpoint: StoragePath) -> bool:
    manifest = checkpoint / MANIFEST
    return manifest.is_file() and f'"format": "{FORMAT_NAME}"'.encode() in manifest.read_bytes()


def read_manifest(checkpoint: StoragePath) -> Manifest:
    try:
        with parsing(damaged(checkpoint, f"{MANIFEST} cannot be parsed")):
            return _decode(checkpoint, json.loads((checkpoint / MANIFEST).read_bytes()))
    except FileNotFoundError:
        raise CorruptCheckpointError(
            f"{checkpoint} has no {MANIFEST}: its save or its copy never finished, or it is not a checkpoint."
        ) from None


def _decode(checkpoint: StoragePath, fields: dict[str, Any]) -> Manifest:
    intact = fields.pop("crc32", None) == _checksum(fields)
    version = fields["version"]
    newer = version > FORMAT_VERSION
    if not intact:
        claim = f", which claims format version {version}, newer than this lightning_ckpt reads" if newer else ""
        raise damaged(checkpoint, f"checksum mismatch in {MANIFEST}{claim}")
    if newer:
        raise newer_version(checkpoint, version)
    if not SAVE_ID.fullmatch(fields["save_id"]) or any("/" in name for name in fields["files"]):
        raise damaged(checkpoint, f"{MANIFEST} points outside its directory")
    return Manifest(
        fields["save_id"],
        fields["step"],
        operator.index(fields["world_size"]),
        dict(fields["files"]),
        bool(fields.get("rank_files")),
    )


def _checksum(fields: dict[str, Any]) -> int:
    return crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
