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
# Matches the names of a tokenizer's or a processor's files. A pretrained directory has other files too, which describe
# the pretrained weights or their training, and must not be exported.
_TOKENIZER_FILE = re.compile(r"token|vocab|merges|chat_template|processor|normalizer|tekken|\.(model|spm)$")


def config_files(contents: Contents, record: Mapping[str, Any]) -> Files:
    """Returns the model's config files, from its record or, for a Hugging Face directory, from the directory."""
    names = (fields.CONFIG, fields.GENERATION_CONFIG)
    in_directory = {name: content for name, content in _files_in_directory(contents).items() if name in names}
    return in_directory | {name: record[name].encode() for name in names if name in record}


def tokenizer_files(contents: Contents, record: Mapping[str, Any], base: Contents | None) -> tuple[Files, list[str]]:
    """Returns the files of the module's tokenizer, or else of the base's tokenizer, and notes for the user."""
    files = _stored_tokenizer(contents, record)
    base_files = {} if base is None else _tokenizer_of(base)
    if fields.TOKENIZER not in record and not files:
        files = {name: content for name, content in base_files.items() if _TOKENIZER_FILE.search(name)}
        return files, ["The module held no tokenizer, so the export has the base's tokenizer."] if files else []
    # To stay small, a checkpoint that leaves out frozen weights also leaves out a vocabulary that the base has.
    for name, fingerprint in record.get(fields.TOKENIZER_IN_BASE, {}).items():
        refuse_outside(contents.path, "The list of its tokenizer's files", name)
        if _fingerprint_of(name, base_files) != fingerprint:
            remedy = "Give --base a directory that has it, or save the tokenizer beside the export."
            return {}, [f"Left out the tokenizer, since its {name} needs the base's vocabulary. {remedy}"]
        files[name] = fields.with_vocabulary(name, files.get(name), base_files[name])
    return files, []


def _fingerprint_of(name: str, files: Files) -> int | None:
    with suppress(LookupError, ValueError, TypeError):
        return fields.vocabulary_fingerprint(name, files[name])
    return None


def _tokenizer_of(base: Contents) -> Files:
    return _stored_tokenizer(base, next(iter(base.get(CONFIGS, {}).values()), {}))


def _stored_tokenizer(contents: Contents, record: Mapping[str, Any]) -> Files:
    """Returns the tokenizer's files that a checkpoint holds, in its record or as files in its directory."""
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
    """Returns the small files beside the weights of a Hugging Face directory. Any other layout has none."""
    names = names_in(contents.path) if contents.layout == "huggingface" else []
    # An index is skipped because it names the old weight files. An adapter's config is skipped because it would make
    # transformers look for the adapter's weights.
    wanted = [
        name for name in names if name.endswith(_SUFFIXES) and not name.endswith((".index.json", "adapter_config.json"))
    ]
    return {name: (contents.path / name).read_bytes() for name in wanted if (contents.path / name).is_file()}
