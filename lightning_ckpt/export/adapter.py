"""Exports a peft model's adapter as the directory that `PeftModel.from_pretrained` opens."""

from functools import partial

from lightning_ckpt.adapters.peft import ADAPTER_PREFIX
from lightning_ckpt.engine.contents import Contents
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.export import companions, lora
from lightning_ckpt.export.base import LeftOutWeights
from lightning_ckpt.export.output import Output, top_names, write_files
from lightning_ckpt.export.weights import cast, check_safetensors_has, choose_model, reading_record, write_safetensors
from lightning_ckpt.formats import model_record as fields
from lightning_ckpt.formats.keys import WEIGHTS_PREFIX, plain_name
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.storage import StoragePath

_WEIGHTS, _CONFIG = "adapter_model.safetensors", "adapter_config.json"


def prepare(
    contents: Contents,
    left_out: LeftOutWeights,
    key: str | None = None,
    strip_prefix: str | None = None,
    dtype: str | None = None,
) -> Output:
    """Prepares the active adapter, its config, and any other weight that the run has changed.

    The arguments mean the same as for `hf.prepare`.
    """
    left_out.put_back()
    weights, record = choose_model(contents, key, strip_prefix)
    with reading_record(contents):
        recorded = record.get(fields.ADAPTER_FILES)
        if recorded is None:
            raise CheckpointError(
                f"{contents.path} records no peft adapter. If the model has one, save it again with the plugin. "
                "Otherwise use --to hf."
            )
        if fields.REFUSAL in recorded:
            raise CheckpointError(
                f"{contents.path} cannot be exported as an adapter: {recorded[fields.REFUSAL]}. Load it into the "
                "model, and call save_pretrained."
            )
        base_prefix = recorded["base"]
        prefix = weights.prefix.removesuffix(base_prefix)  # This is the prefix of the PeftModel around the base.
        named = {
            plain_name(item.key).removeprefix(prefix): item
            for item in contents.items().values()
            if plain_name(item.key).startswith(prefix)
        }
        in_file = fields.unpack_json(recorded["names"])
        # If the checkpoint leaves out frozen weights, every weight that it does hold has changed, whether or not it has
        # gradients. That rule is not used once an adapter has been merged into the base, because loading the export
        # would then apply the adapter a second time.
        changed = (
            {name for name in named if (prefix + name).removeprefix(WEIGHTS_PREFIX) not in left_out.names}
            if left_out.names and not recorded.get("merged")
            else {*recorded["trained"], *recorded.get("resized", ())}
        )
        layers = lora.described_layers(record[fields.ADAPTERS])
        not_in_file = (changed - set(in_file.values())) & named.keys()
        in_base = sorted(name for name in not_in_file if name.startswith(base_prefix))
        others = [name for name in in_base if lora.is_used_from_base(name.removeprefix(base_prefix), layers)]
        in_file |= {(base_prefix or ADAPTER_PREFIX) + name.removeprefix(base_prefix): name for name in others}
        stored = {name: named[source].tensor for name, source in in_file.items()}
        tokenizer, notes = companions.tokenizer_files(contents, record, left_out.base)
        files = tokenizer | {_CONFIG: recorded["config"].encode()}
    left_out.find(stored.values())
    tensors = {name: cast(name, tensor, dtype) for name, tensor in stored.items()}
    check_safetensors_has(tensors)
    if others:
        notes.append(f"Added {len(others)} weights of the base that the run has changed, such as {others[0]!r}.")
    if outside := [key for key in weights.others if not key.startswith(prefix)]:
        notes.append(f"Left out {len(outside)} tensors outside the model, such as {outside[0]!r}.")
    return Output(write=partial(_write, tensors, files), files=(_WEIGHTS, *top_names(files)), notes=notes)


def _write(tensors: dict[str, StoredTensor], files: dict[str, bytes], out: StoragePath) -> None:
    write_safetensors(out / _WEIGHTS, tensors)
    write_files(out, files)
