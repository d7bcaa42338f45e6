"""Recognizes files and directories of formats that we cannot read, so that errors do not call them damaged."""

import re
from collections.abc import Sequence

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import StoragePath
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID

HEAD_SIZE = 512  # How many of a file's first bytes tell its kind.

_CONVERT = "Convert it to safetensors or to a torch.save file first."
_UNPACK = "Unpack it, and name the checkpoint inside."
# Each row has a pattern for the file's first bytes, a description of the file, and the remedy.
_FILES = [
    (rb"version https://git-lfs", "a Git LFS pointer, and not the file itself", "Run `git lfs pull`."),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "If it is a download, fetch the file itself and not its page."),
    (rb"GGUF", "a GGUF file", _CONVERT),
    (rb"\x89HDF\r\n", "an HDF5 file, such as Keras writes", _CONVERT),
    (rb"\x93NUMPY", "a NumPy array", _CONVERT),
    (rb"\x80[\x02-\x05]", "a pickle that torch.save did not write", "Open it with pickle.load, if you trust it."),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]", "a compressed file", _UNPACK),
    (rb"(?s).{257}ustar", "a tar archive, such as a .nemo file", _UNPACK),
]
_SUFFIXES = {".onnx": "an ONNX model", ".msgpack": "a Flax checkpoint", ".pb": "a TensorFlow model"}
_TEXT_SUFFIXES = (".json", ".yaml", ".yml", ".txt", ".md", ".csv", ".py", ".log")
# Each row has a pattern for a file name that marks the directory, a description of the directory, and the remedy.
_DIRECTORIES = [
    (r"zero_to_fp32\.py|.*_model_states\.pt", "a checkpoint of DeepSpeed's", "Convert it with its zero_to_fp32.py."),
    (r"mp_rank_\d+(_\d+)*", "a checkpoint in Megatron's legacy format", "Save it again as torch_dist."),
    (r"_CHECKPOINT_METADATA|flax_model\.msgpack", "a checkpoint of JAX's", _CONVERT),
    (r"saved_model\.pb|tf_model\.h5", "a TensorFlow model", _CONVERT),
    (r"config\.json", "a model's directory without its weights", "Download its .safetensors files too."),
]


def refuse_known_file(path: StoragePath, head: bytes) -> None:
    """Raises if a file that is not a `torch.save` archive is of another known kind. `head` is its first bytes."""
    for start, kind, remedy in _FILES:
        if re.match(start, head):
            raise _refusal(path, kind, remedy)
    for suffix, kind in _SUFFIXES.items():
        if path.name.endswith(suffix):
            raise _refusal(path, kind, _CONVERT)
    if path.name.endswith(_TEXT_SUFFIXES):
        raise _refusal(path, "a text file", "If it belongs to a checkpoint, name that checkpoint's directory.")


def refuse_other_zip(label: str, names: Sequence[str]) -> None:
    """Raises if a zip archive with these entries shows no trace of `torch.save`."""
    if names and not any(re.search(r"/(data/|data\.pkl$|version$|byteorder$)", name) for name in names):
        is_numpy = all(name.endswith(".npy") for name in names)
        raise (
            _refusal(label, "a NumPy .npz archive", _CONVERT) if is_numpy else _refusal(label, "a zip archive", _UNPACK)
        )


def refuse_other_directory(path: StoragePath, names: Sequence[str]) -> None:
    """Raises if a directory with these entries has files, but no trace of a save of ours."""
    if checkpoints := sorted(name for name in names if name.endswith(".ckpt")):
        raise CheckpointError(f"{path} is a directory of checkpoints. Name one, such as {path / checkpoints[-1]}.")
    visible = sorted(name for name in names if not name.startswith(".") and name != "lost+found")
    # NeMo keeps `weights` and `context` in one directory, and may have written only the second.
    if not visible or any(name in (MANIFEST, "weights", "context") or SAVE_ID.fullmatch(name) for name in visible):
        return
    for marker, kind, remedy in _DIRECTORIES:
        if any(re.fullmatch(marker, name) for name in (*visible, *_names_one_level_down(path, visible))):
            raise _refusal(path, kind, remedy)
    raise CheckpointError(f"{path} is no checkpoint: it holds {visible[:4]}. Name a checkpoint's file or directory.")


def _names_one_level_down(path: StoragePath, names: Sequence[str]) -> list[str]:
    """Returns the names in Lightning's `checkpoint` subdirectory, where its DeepSpeed strategy puts the files."""
    inner = path / "checkpoint"
    return [entry.name for entry in inner.iterdir()] if "checkpoint" in names and inner.is_dir() else []


def _refusal(path: object, kind: str, remedy: str) -> CheckpointError:
    return CheckpointError(f"{path} is {kind}, which lightning_ckpt does not read. {remedy}")
