"""The `CheckpointReader` for a safetensors file, and for a Hugging Face directory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from typing_extensions import override

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, damaged
from lightning_ckpt.formats import inert
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.foreign import ForeignReader
from lightning_ckpt.formats.huggingface.directory import weight_files
from lightning_ckpt.formats.huggingface.safetensors_file import open_safetensors
from lightning_ckpt.formats.reader import KnownFunctions
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.reader import TorchZipReader
from lightning_ckpt.formats.unreadable import HEAD_SIZE, refuse_known_file
from lightning_ckpt.shard import Shard, StoredTensor, TensorInfo
from lightning_ckpt.storage import StoragePath, open_file


class WeightsReader(ForeignReader):
    """Reads a format that holds only weights. The state is a flat dict, as from `safetensors.torch.load_file`."""

    has_checksums = False

    def __init__(self, path: StoragePath, layout: str, stored: Mapping[str, StoredTensor]) -> None:
        infos = [TensorInfo(name, (name,), tensor.dtype, tensor.shape) for name, tensor in stored.items()]
        super().__init__(path, infos, stored)
        self.layout = layout

    @override
    def start_checking(self, key: str, shards: Sequence[Shard]) -> None:
        """Does nothing, since there is no checksum."""

    @override
    def skeleton(
        self, tensors: Mapping[str, Any], *, map_location: Any, weights_only: bool | None, memory_map: bool
    ) -> Any:
        return {name: tensors[name] for name in self.infos}

    @override
    def inert_skeleton(self, known: KnownFunctions) -> Any:
        return dict(self._stored)

    @override
    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Does nothing. Opening has checked that every file exists, and has the size that its header implies."""


@contextmanager
def open_weights_file(path: StoragePath, blocks: BlockReader) -> Iterator[WeightsReader]:
    """Opens one safetensors file."""
    with open_safetensors(path, blocks) as stored:
        yield WeightsReader(path, "safetensors", stored)


@contextmanager
def open_weights_directory(path: StoragePath, names: Sequence[str], blocks: BlockReader) -> Iterator[WeightsReader]:
    """Opens all files of the model in a directory that has these entries."""
    files, stored = weight_files(path, names), {}
    with ExitStack() as stack:
        for file in files.names:
            for name, tensor in stack.enter_context(_open_part(path / file, blocks)).items():
                if files.file_of.get(name, file) != file:
                    continue
                if name in stored:
                    raise CheckpointError(
                        f"Several files in {path} hold {name!r}, so they are probably shards of it. Consolidate them "
                        "with the library that wrote them."
                    )
                stored[name] = tensor
        for name in files.file_of.keys() - stored.keys():
            raise damaged(path, f"{files.file_of[name]} lacks {name!r}, which the index puts there")
        yield WeightsReader(path, "huggingface", stored)


@contextmanager
def _open_part(path: StoragePath, blocks: BlockReader) -> Iterator[dict[str, StoredTensor]]:
    with ExitStack() as stack:
        try:
            if path.name.endswith(".bin"):
                tensors = _tensors_of_archive(path, blocks, stack)
            else:
                tensors = stack.enter_context(open_safetensors(path, blocks))
        except CorruptCheckpointError:
            with closing(open_file(path)) as file:
                refuse_known_file(path, file.read(0, HEAD_SIZE))
            raise
        yield tensors


def _tensors_of_archive(path: StoragePath, blocks: BlockReader, stack: ExitStack) -> dict[str, StoredTensor]:
    """Opens a `pytorch_model*.bin`, the `torch.save` file in which older models are published."""
    file = stack.enter_context(closing(open_file(path)))
    stack.callback(blocks.close)  # Its threads must end before the file closes.
    state = inert.as_dict(TorchZipReader(path, CheckedZip(str(path), file, blocks)).inert_skeleton({}))
    if not (isinstance(state, dict) and all(isinstance(tensor, StoredTensor) for tensor in state.values())):
        raise CheckpointError(f"{path} holds more than plain weights. Name that file, and not its directory.")
    return {str(name): replace(tensor, stride=None) for name, tensor in state.items()}
