"""A later save reuses the description of the shards, and writes just what one that describes them anew does."""

import copy
import gc
import weakref
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch

import lightning_ckpt
from examples.megatron_gpt import GPT
from lightning_ckpt.adapters.megatron import shard_cache
from lightning_ckpt.adapters.megatron.model import Model
from lightning_ckpt.engine.plan import PlanCache
from lightning_ckpt.engine.planner import Planner
from lightning_ckpt.plugin.binding import binding_of
from tests.megatron.support import fit
from tests.megatron.test_state import Transposed
from tests.support.compare import assert_same


class Scaled(torch.nn.Module):
    """Its `_extra_state` is a tensor of bytes, as that of Transformer Engine's layers is."""

    def __init__(self):
        super().__init__()
        self.scale = 1
        self.register_buffer("bias", torch.zeros(5))

    def get_extra_state(self):
        return torch.full((3,), self.scale, dtype=torch.uint8)


class WithExtras(GPT):
    def configure_model(self):
        super().configure_model()
        self.head = torch.nn.BatchNorm1d(3).requires_grad_(False)

    def build_chunk(self, config, stage):
        chunk = super().build_chunk(config, stage)
        chunk.scaled = Scaled()
        return chunk

    @property
    def gpt(self):
        return self.chunks[0].module

    @property
    def adam(self):
        return self.optimizer.chained_optimizers[0].optimizer

    def moments(self):
        return self.adam.state.values()


def nothing(module):
    module.gpt.scaled.bias += 1
    module.head.running_mean += 1


def moments_move(module):
    for state in module.moments():
        state["exp_avg"], state["exp_avg_sq"].data = state["exp_avg"] + 1e-6, state["exp_avg_sq"] * 2


def moments_move_on_one_rank_into_a_larger_buffer(module):
    for state in module.moments() if module.global_rank else ():
        state["exp_avg"] = torch.cat([torch.ones(7), state["exp_avg"]])[7:]


def moments_are_loaded_in_another_order(module):
    saved = copy.deepcopy(module.adam.state_dict())
    saved["state"] = {at: dict(reversed(fields.items())) for at, fields in reversed(saved["state"].items())}
    module.adam.load_state_dict(saved)


def a_field_appears(module):
    for state in module.moments():
        state["slow_average"] = state["exp_avg"] / 2


def a_buffer_grows(module):
    module.gpt.scaled.bias = torch.arange(9.0)


def a_buffer_changes_its_dtype(module):
    module.gpt.scaled.bias.data = module.gpt.scaled.bias.int()


def extra_state_changes(module):
    module.gpt.scaled.scale += 1


def a_buffer_is_named_like_extra_state(module):
    module.gpt.scaled.register_buffer("router_extra_state", torch.zeros(3))


def that_buffer_changes(module):
    module.gpt.scaled.router_extra_state += 1


def a_layer_is_added(module):
    del module.gpt.scaled.router_extra_state
    module.gpt.value_head = torch.nn.Linear(3, 1)


def a_module_is_renamed(module):
    module.gpt._modules["renamed"] = module.gpt._modules.pop("scaled")


def layers_swap_their_numbers(module):
    first, second, *_ = module.gpt.decoder.layers
    first.layer_number, second.layer_number = second.layer_number, first.layer_number


def the_config_changes(module):
    module.gpt.config.hetereogenous_dist_checkpoint = True


def a_hook_computes_a_value(module):
    def add_the_step(_module, state, prefix, _metadata):
        state[f"{prefix}step"] = torch.tensor([module.global_step])

    module.gpt.renamed.register_state_dict_post_hook(add_the_step)


CHANGES = [
    nothing,
    moments_move,
    moments_move_on_one_rank_into_a_larger_buffer,
    moments_are_loaded_in_another_order,
    a_field_appears,
    a_buffer_grows,
    a_buffer_changes_its_dtype,
    extra_state_changes,
    a_buffer_is_named_like_extra_state,
    that_buffer_changes,
    a_layer_is_added,
    a_module_is_renamed,
    layers_swap_their_numbers,
    the_config_changes,
    a_hook_computes_a_value,
]


def save_and_count(trainer, name):
    """Returns how often the save has described a model, and how often it has laid out its files."""
    with ExitStack() as patches:
        spies = [
            patches.enter_context(mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method)))
            for owner, method in ((Model, "sharded_state_dict"), (Planner, "plan_shards"))
        ]
        trainer.save_checkpoint(Path(trainer.default_root_dir) / f"{name}.ckpt")
    return [spy.call_count for spy in spies]


def save_afresh(trainer, name):
    engine = binding_of(trainer.strategy).engine
    with mock.patch.object(shard_cache, "_caches", {}), mock.patch.object(engine, "_shared_cache", PlanCache()):
        assert save_and_count(trainer, name) == [2, 1]


class SavesAroundChanges(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 1:
            save_and_count(trainer, "first")

    def on_train_end(self, trainer, module):
        for change in CHANGES:
            change(module)
            counts = save_and_count(trainer, change.__name__)
            assert counts == [0, 0] or change not in (nothing, moments_move)
            save_afresh(trainer, f"{change.__name__}-afresh")
        assert save_and_count(trainer, "last") == [2, 0]  # The hook is still there.


def assert_saved_alike(root, name):
    cached, afresh = (lightning_ckpt.load(root / f"{stem}.ckpt") for stem in (name, f"{name}-afresh"))
    for key in ("state_dict", "optimizer_states"):
        assert_same(cached[key], afresh[key], f"{name}: {key}")


def test_whatever_changes_between_two_saves_is_saved(tmp_path):
    fit(2, tmp_path, 2, module=WithExtras, callbacks=[SavesAroundChanges()], every=0, compare=False)
    for change in CHANGES:
        assert_saved_alike(tmp_path, change.__name__)


class WithExpertBias(GPT):
    def transformer_options(self):
        routing = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
        return {**super().transformer_options(), "num_layers": 1, **routing}


class CastsBeforeEachSave(L.Callback):
    def on_train_end(self, trainer, module):
        bias = module.chunks[0].module.decoder.layers[0].mlp.router.expert_bias
        for name in ("first", "second"):
            bias.data = bias.bfloat16()  # The router's state dict casts it back.
            save_and_count(trainer, name)
        save_afresh(trainer, "second-afresh")


def test_so_is_a_tensor_that_describing_changes(tmp_path):
    fit(2, tmp_path, 1, module=WithExpertBias, experts=2, callbacks=[CastsBeforeEachSave()], every=0, compare=False)
    assert_saved_alike(tmp_path, "second")


class SavesEveryStep(L.Callback):
    def __init__(self, later_descriptions):
        self.later_descriptions = later_descriptions

    def on_train_batch_end(self, trainer, *_):
        descriptions, _ = save_and_count(trainer, trainer.global_step)
        assert trainer.global_step == 1 or descriptions == self.later_descriptions
        save_afresh(trainer, f"{trainer.global_step}-afresh")


class LooksForItsWeights(GPT):
    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        return {**state, "norm": next(value for key, value in state.items() if "output_layer" in key).norm()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "descriptions"),
    [
        ({"tensor_parallel": 2, "tied": True}, 0),
        ({"experts": 4, "expert_parallel": 2}, 0),
        ({"module": LooksForItsWeights}, 0),
        ({"module": Transposed}, 2),
    ],
    ids=str,
)
def test_later_saves_have_later_values(tmp_path, options, descriptions):
    fit(2, tmp_path, 3, callbacks=[SavesEveryStep(descriptions)], every=0, compare=False, **options)
    assert_saved_alike(tmp_path, "3")


class Offloads(L.Callback):
    def on_train_end(self, trainer, module):
        for name in ("first", "second"):
            save_and_count(trainer, name)
        gc.collect()  # The spies have seen the tensors.
        tensors = [module.gpt.scaled.bias, *(state["exp_avg"] for state in module.moments())]
        memory = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        for tensor in tensors:
            tensor.data = tensor.clone()
        assert [reference() for reference in memory] == [None] * len(tensors)


def test_memory_that_the_program_gives_up_is_not_kept(tmp_path):
    assert fit(1, tmp_path, 1, module=WithExtras, callbacks=[Offloads()], every=0, compare=False).losses


class HearsWhy(L.Callback):
    def setup(self, trainer, module, stage):
        self.heard = []
        binding_of(trainer.strategy).say_once = lambda _topic, message, *_: self.heard.append(message)

    def on_train_start(self, trainer, module):
        assert sum("since ColumnParallelLinear.sharded_state_dict may change them" in line for line in self.heard) == 1


@pytest.mark.slow
def test_a_line_names_the_code_that_prevents_it(tmp_path):
    assert fit(1, tmp_path, 1, module=Transposed, callbacks=[HearsWhy()], every=0, compare=False).losses
