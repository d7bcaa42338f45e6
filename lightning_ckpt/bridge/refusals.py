"""The settings of a recipe that our manager does not serve. Everything here is rank-local."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import Url, locate


@dataclass(frozen=True)
class _Unserved:
    """One setting, and the values of it that are refused.

    Attributes:
        setting: Its dotted path in the recipe. A recipe that has no such setting passes.
        reason: A clause that says what would go wrong.
    """

    setting: str
    reason: str
    is_refused: Callable[[Any], object] = bool


_ONE_KIND = "it makes only persistent checkpoints, so lower checkpoint.save_interval and set checkpoint.most_recent_k"
_NO_FSDP = "it saves Megatron's DistributedDataParallel, and neither of its FSDP wrappers"
_NO_MODELOPT = "it does not save ModelOpt's state"
_INTERLEAVED = "the weights would be saved interleaved, and so load wrongly into any other model"
_LAYER_WISE = "it does not save the layer-wise optimizer, nor SOAP's matrices"
_UNSERVED = (
    _Unserved("checkpoint.save", "it needs a mounted filesystem", lambda path: path and isinstance(locate(path), Url)),
    _Unserved("checkpoint.ckpt_format", "it takes the place of 'torch_dist' only", lambda name: name != "torch_dist"),
    _Unserved("checkpoint.non_persistent_ckpt_type", _ONE_KIND),
    _Unserved("checkpoint.non_persistent_save_interval", _ONE_KIND),
    _Unserved("checkpoint.also_save_hf_checkpoint", "it writes no second copy, so export a checkpoint afterwards"),
    _Unserved("checkpoint.load_main_params_from_ckpt", "it loads master weights only with the whole optimizer"),
    _Unserved("peft", "it cannot save the adapters without their base model"),
    _Unserved("dist.use_megatron_fsdp", _NO_FSDP),
    _Unserved("dist.use_torch_fsdp2", _NO_FSDP),
    _Unserved("ddp.use_megatron_fsdp", _NO_FSDP),
    _Unserved("dist.use_decentralized_pg", "it finds the parallel layout in Megatron's global process groups"),
    _Unserved("model.megatron_mimo_parallelism_config", "it serves one parallel layout for the whole model"),
    _Unserved("model.restore_modelopt_state", _NO_MODELOPT),
    _Unserved("model.teacher", _NO_MODELOPT),
    _Unserved("model.moe_mlp_glu_interleave_size", _INTERLEAVED),
    _Unserved("model.moe_shared_expert_glu_interleave_size", _INTERLEAVED),
    _Unserved("optimizer.use_layer_wise_distributed_optimizer", _LAYER_WISE),
    _Unserved("optimizer.optimizer", _LAYER_WISE, lambda name: "dist" in name or "soap" in name),
    _Unserved("inprocess_restart.enabled", "a save in flight would outlive the restart"),
)


def check_recipe(recipe: Any) -> None:
    """Raises a `CheckpointError` that names each setting of a `ConfigContainer` that is not served."""
    _refuse(list(_problems(recipe, "")))


def check_checkpoint_config(config: Any) -> None:
    """Does the same for the recipe's `checkpoint` alone, which is all that a manager gets when it is made."""
    _refuse(list(_problems(config, "checkpoint.")))


def check_model(chunks: Sequence[Any]) -> None:
    """Raises if ModelOpt has converted the unwrapped model, which a program can do without any setting."""
    if any(hasattr(chunk, "_modelopt_state") for chunk in chunks):
        _refuse([f"a model that ModelOpt has converted: {_NO_MODELOPT}"])


def _problems(config: Any, prefix: str) -> Iterator[str]:
    for unserved in _UNSERVED:
        if unserved.setting.startswith(prefix):
            value = config
            for name in unserved.setting.removeprefix(prefix).split("."):
                value = getattr(value, name, None)
            if value is not None and unserved.is_refused(value):
                shown = f"={value!r}" if isinstance(value, str | int) else ""
                yield f"{unserved.setting}{shown}: {unserved.reason}"


def _refuse(problems: list[str]) -> None:
    if problems:
        listed = "".join(f"\n- {problem}." for problem in problems)
        raise CheckpointError(
            f"lightning_ckpt cannot serve this Megatron-Bridge recipe. Change the following, or leave out "
            f"add_to_recipe.{listed}"
        )
