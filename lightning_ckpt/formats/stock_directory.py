"""The directories that Lightning's ModelParallelStrategy writes by itself. Lightning loads them; we check them."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

from torch.distributed.checkpoint import FileSystemReader

from lightning_ckpt.errors import damaged
from lightning_ckpt.formats.checksum import BlockReader
from lightning_ckpt.formats.manifest import MANIFEST
from lightning_ckpt.formats.zip_reader import CheckedZip
from lightning_ckpt.storage.local import Reader

_REST, _METADATA = "meta.pt", ".metadata"


def is_stock_directory(path: Path) -> bool:
    return (path / _REST).is_file() and not (path / MANIFEST).exists()


def is_stock_file(name: str) -> bool:
    return name in (_REST, _METADATA) or name.endswith(".distcp")


def verify_stock_directory(path: Path, rank: int, ranks: int) -> None:
    """Check this rank's share of the files. Each value in them is a torch.save archive with its own CRC-32s.

    This unpickles `.metadata`, as the load that follows does, and is therefore no part of `verify`.
    """
    try:
        metadata = FileSystemReader(path).read_metadata()
    except Exception as error:
        raise damaged(path, f"{_METADATA} cannot be read ({error})") from error
    files: dict[str, list[tuple[str, int, int | None]]] = defaultdict(list, {_REST: [("the loop state", 0, None)]})
    for index, place in metadata.storage_data.items():
        files[place.relative_path].append((repr(index.fqn), place.offset, place.length))
    with closing(BlockReader()) as blocks:
        for name in sorted(files)[rank::ranks]:
            if not (path / name).is_file():
                raise damaged(path, f"the file is missing that holds {files[name][0][0]} ({name})")
            with closing(Reader(path / name)) as file:
                for what, offset, size in files[name]:
                    if offset + (size or 0) > file.size:
                        raise damaged(path, f"the file is cut short in {what} ({name})")
                    CheckedZip(f"{what} in {path / name}", file, blocks, offset, size).verify()
