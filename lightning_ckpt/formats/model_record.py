"""What a checkpoint keeps about a transformers or peft model, so that an export needs none of the model's code.

docs/format.md lists the fields. Large fields are packed into text, which pickles several times as fast as bytes do.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

from lightning_ckpt.formats.checksum import crc32

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TIES = "ties"  # The weights that transformers ties again, each with the weight that it is tied to.
# Packed recipes that convert between the weights in memory and the weights in `save_pretrained`'s files.
TO_DISK, FROM_DISK = "to_disk", "from_disk"
TOKENIZER = "tokenizer"  # The packed files of a tokenizer or a processor, by their names.
# A fingerprint of each part of the tokenizer's files that was left out, and that the base model must supply.
TOKENIZER_IN_BASE = "tokenizer_in_base"
ADAPTERS = "adapters"  # How peft's layers are merged.
ADAPTER_FILES = "adapter_files"  # What `PeftModel.save_pretrained` would write.
# Says why the model cannot be exported. It is a key of the record, of `ADAPTERS` or of `ADAPTER_FILES`.
REFUSAL = "refusal"

FAST_TOKENIZER = "tokenizer.json"
_VOCABULARY = "model"  # That file keeps the vocabulary and the merges under this key.
_SMALL_FILE = 32 << 10
_MAX_UNPACKED = 1 << 30


def pack(content: bytes) -> str:
    """Returns the bytes compressed, as ASCII text."""
    return base64.b64encode(zlib.compress(content)).decode()


def unpack(text: str) -> bytes:
    """Undoes `pack`. It raises a ValueError for text that is malformed, or absurdly large once it is unpacked."""
    decompressor = zlib.decompressobj()
    try:
        content = decompressor.decompress(base64.b64decode(text), _MAX_UNPACKED)
    except zlib.error as error:
        raise ValueError(error) from error
    if not decompressor.eof:
        raise ValueError("a packed field is cut short or too large")
    return content


def pack_json(value: object) -> str:
    """Packs a value as JSON."""
    return pack(json.dumps(value, separators=(",", ":")).encode())


def unpack_json(text: str) -> Any:
    """Undoes `pack_json`."""
    return json.loads(unpack(text))


def without_vocabulary(files: Mapping[str, bytes]) -> tuple[dict[str, bytes], dict[str, int]]:
    """Strips the large parts from a tokenizer's files.

    It returns what is left of the files, and a fingerprint of each stripped part by its file's name. The vocabulary is
    left out because it comes with the pretrained model, and is often larger than an adapter. Added tokens are not part
    of the vocabulary, and are kept.
    """
    kept, left_out = {}, {}
    for name, content in files.items():
        if len(content) <= _SMALL_FILE:
            kept[name] = content
            continue
        left_out[name] = vocabulary_fingerprint(name, content)
        if name == FAST_TOKENIZER:
            fields = json.loads(content)
            settings = {key: value for key, value in fields[_VOCABULARY].items() if key not in ("vocab", "merges")}
            kept[name] = json.dumps(fields | {_VOCABULARY: settings}).encode()
    return kept, left_out


def with_vocabulary(name: str, kept: bytes | None, from_base: bytes) -> bytes:
    """Undoes `without_vocabulary` for one file, given the base model's file of that name."""
    if kept is None:
        return from_base
    fields = json.loads(kept)
    fields[_VOCABULARY] |= _vocabulary_in(from_base)
    return json.dumps(fields, ensure_ascii=False).encode()


def vocabulary_fingerprint(name: str, content: bytes) -> int:
    """Returns a checksum of what `without_vocabulary` leaves out of a file. JSON formatting does not affect it."""
    if name != FAST_TOKENIZER:
        return crc32(content)
    return crc32(json.dumps(_vocabulary_in(content), sort_keys=True).encode())


def _vocabulary_in(content: bytes) -> dict[str, Any]:
    model = json.loads(content)[_VOCABULARY]
    vocabulary = {key: model[key] for key in ("vocab", "merges") if key in model}
    if "merges" in vocabulary:  # Older releases of tokenizers wrote each pair as one string.
        vocabulary["merges"] = [pair.split(" ") if isinstance(pair, str) else pair for pair in vocabulary["merges"]]
    return vocabulary
