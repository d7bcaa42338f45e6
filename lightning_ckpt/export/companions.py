"""Collects the files that go beside a model's weights: its configs, and its tokenizer or processor."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning_ckpt.engine.contents import Contents
from lightning_ckpt.formats import model_record as fields
from lightning_ckpt.formats.huggingface.directory import refuse_outside
from lightning_ckpt.formats.keys import CONFIGS
from lightning_ckpt.storage import names_in

Files = dict[str, bytes]

_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm")
# A pretrained directory may have other files too, which describe its own weights or their training.
_OF_A_TOKENIZER = re.compile(r"token|vocab|merges|chat_template|processor|normalizer|tekken|\.(model|spm)$")


def config_files(contents: Contents, record: Mapping[str, Any]) -> Files:
    """Returns the config files of the model that has this record. A Hugging Face directory has them itself."""
    names = (fields.CONFIG, fields.GENERATION_CONFIG)
    in_directory = {name: content for name, content in _files_in_directory(contents).items() if name in names}
    return in_directory | {name: record[name].encode() for name in names if name in record}


def tokenizer_files(contents: Contents, record: Mapping[str, Any], base: Contents | None) -> tuple[Files, list[str]]:
    """Returns the files of the tokenizer that the module held, or else of the base's, and notes for the user."""
    files = _own_tokenizer(contents, record)
    of_base = {} if base is None else _tokenizer_of(base)
    if fields.TOKENIZER not in record and not files:
        files = {name: content for name, content in of_base.items() if _OF_A_TOKENIZER.search(name)}
        return files, ["The module held no tokenizer, so the base's comes along."] * bool(files)
    for name, fingerprint in record.get(fields.TOKENIZER_IN_BASE, {}).items():
        refuse_outside(contents.path, "The list of its tokenizer's files", name)
        if _fingerprint_of(name, of_base) != fingerprint:
            remedy = "Give --base a directory that has it, or save the tokenizer beside the export."
            return {}, [f"Left out the tokenizer, since the vocabulary of its {name} is the base's. {remedy}"]
        files[name] = fields.with_vocabulary(name, files.get(name), of_base[name])
    return files, []


def _fingerprint_of(name: str, files: Files) -> int | None:
    with suppress(LookupError, ValueError, TypeError):
        return fields.vocabulary_fingerprint(name, files[name])
    return None


def _tokenizer_of(base: Contents) -> Files:
    return _own_tokenizer(base, next(iter(base.get(CONFIGS, {}).values()), {}))


def _own_tokenizer(contents: Contents, record: Mapping[str, Any]) -> Files:
    files = {
        name: content
        for name, content in _files_in_directory(contents).items()
        if name not in (fields.CONFIG, fields.GENERATION_CONFIG)
    }
    for name, packed in record.get(fields.TOKENIZER, {}).items():
        refuse_outside(contents.path, "The list of its tokenizer's files", name)
        files[name] = fields.unpack(packed)
    return files


def _files_in_directory(contents: Contents) -> Files:
    names = names_in(contents.path) if contents.layout == "huggingface" else []
    # An index names the old files of weights, and an adapter's config would make transformers look for its weights.
    wanted = [
        name for name in names if name.endswith(_SUFFIXES) and not name.endswith((".index.json", "adapter_config.json"))
    ]
    return {name: (contents.path / name).read_bytes() for name in wanted if (contents.path / name).is_file()}
