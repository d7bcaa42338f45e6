"""Ranks whose plain tensors differ each get their own back, and hear by name of what another layout cannot place."""

import collections
import json
import warnings
from contextlib import contextmanager
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError, SafeCheckpointIO
from lightning_ckpt.commands.main import main
from lightning_ckpt.engine.rank_local import comparison
from tests.support.compare import assert_same
from tests.support.files import data_directory, flip_bit_in, names, stored_tensors
from tests.support.ranks import reuse_ranks
from tests.support.training import FSDPOnCPU, Net, every_epoch, make_trainer, world_size


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(4, 4)


class Program(L.LightningModule):
    """Takes two steps an epoch. `seed` changes every initial value, so that a resume can owe nothing to those."""

    def __init__(self, seed=0):
        super().__init__()
        self.seed = seed
        self.layers = nn.ModuleDict(self.build())

    def build(self):
        return {"body": linear(self.seed)}

    def configure_model(self):
        if self.device_mesh is not None and "body" in self.layers:
            fully_shard(self.layers["body"], mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        for layer in self.layers.values():
            batch = layer(batch).tanh()
        return batch.square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([value for value in self.parameters() if value.requires_grad], 0.1, foreach=False)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    def train_dataloader(self):
        rows = torch.randn(8 * world_size(), 4, generator=torch.Generator().manual_seed(0))
        return DataLoader(rows, 4, sampler=DistributedSampler(rows, world_size(), rank(), shuffle=False))

    test_dataloader = train_dataloader


class Experts(Program):
    """Each rank trains an expert of its own, under the same name."""

    _ddp_params_and_buffers_to_ignore = ("layers.expert.weight", "layers.expert.bias")

    def build(self):
        return {"body": linear(self.seed), "expert": linear(self.seed + 1 + rank())}


class ShardedExperts(Experts):
    """Each column of the mesh has an expert, which is sharded over that column alone."""

    def build(self):
        return {"body": linear(self.seed), "expert": linear(self.seed + 1 + rank() % 2)}

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.layers["expert"], mesh=self.device_mesh["data_parallel"])


class Stages(Program):
    """Each column of the mesh holds one stage, under keys of its own. With one column, a rank holds both."""

    sharded = ()

    def build(self):
        return {}

    def configure_model(self):
        columns = 1 if self.device_mesh is None else self.device_mesh["tensor_parallel"].size()
        for stage in range(rank() % columns, 2, columns):
            self.layers[f"stage{stage}"] = layer = linear(self.seed + stage)
            if stage in self.sharded and self.device_mesh is not None:
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class ShardedStages(Stages):
    sharded = (0, 1)


class FirstStageSharded(Stages):
    sharded = (0,)


class LastStageSharded(Stages):
    sharded = (1,)


class Normalizes(Program):
    """Its running statistics differ, unless DDP broadcasts them."""

    def build(self):
        return {"body": linear(self.seed), "norm": nn.BatchNorm1d(4)}


class DriftsLater(Program):
    """A frozen weight is equal at the first save, and then changes by rank. DDP overwrites it when it is set up."""

    def build(self):
        return {"body": linear(self.seed), "frozen": linear(self.seed + 1).requires_grad_(False)}

    def on_train_epoch_start(self):
        self.layers["frozen"].weight.data[2, 1] += rank() * self.current_epoch


class NeverAverages(Program):
    """DDP wraps it, but its gradients are not averaged, as in local SGD."""

    def on_train_start(self):
        self.trainer.strategy.model.register_comm_hook(None, keep_own_gradients)


class Manual(Program):
    """Under manual optimization DDP never broadcasts its buffer, which the loss depends on."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.automatic_optimization = False
        self.register_buffer("center", torch.zeros(4))

    def training_step(self, batch):
        self.center.lerp_(batch.mean(0), 0.5)
        self.manual_backward(super().training_step(batch - self.center))
        self.optimizers().step()
        self.optimizers().zero_grad()


class IdleExpert(Experts):
    """Rank 1's expert has no optimizer state until after the checkpoint."""

    def on_before_optimizer_step(self, optimizer):
        if rank() and self.current_epoch < 2:
            self.layers["expert"].zero_grad()


class UnevenExperts(Program):
    """Rank 1 has an expert and rank 0 has none, so their optimizers number the shared parameters differently."""

    _ddp_params_and_buffers_to_ignore = Experts._ddp_params_and_buffers_to_ignore

    def build(self):
        return {**({"expert": linear(self.seed + 1)} if rank() else {}), "body": linear(self.seed)}


class StagesWithOtherOptimizers(Stages):
    """Stage 0 has two optimizers. Stage 1 has one, which keeps no tensor."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.trainer.optimizers[-1].step()
        (self.optimizers() if rank() else self.optimizers()[0]).step()
        self.zero_grad()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1) if rank() else [torch.optim.Adam([p]) for p in self.parameters()]


class RenamedStages(Stages):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"new.{key}": value for key, value in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key.removeprefix("new."): value for key, value in checkpoint["state_dict"].items()}


class RenamedDrift(DriftsLater):
    on_save_checkpoint, on_load_checkpoint = RenamedStages.on_save_checkpoint, RenamedStages.on_load_checkpoint


class CopiedOnRankZero(Experts):
    def on_save_checkpoint(self, checkpoint):
        if self.trainer.is_global_zero:
            checkpoint["state_dict"] = {key: value.clone() for key, value in checkpoint["state_dict"].items()}


class DiffersInTheMiddle(Program):
    """One value in the middle of a large trained weight differs."""

    def build(self):
        torch.manual_seed(self.seed)
        return {"wide": nn.Linear(4, 2048), "narrow": nn.Linear(2048, 4)}

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.layers["wide"], mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return 0 * super().training_step(batch)

    def on_train_epoch_start(self):
        if self.current_epoch == 1 and rank() == world_size() - 1:
            local_view(self.layers["wide"].weight).data[700] += 1


def local_view(value):
    return value.to_local() if isinstance(value, DTensor) else value


def keep_own_gradients(state, bucket):
    (future := torch.futures.Future()).set_result(bucket.buffer())
    return future


class Remembers(L.Callback):
    """Keeps its rank's batches under keys of its own, and inside another object too."""

    def __init__(self):
        self.state = {"by_id": {}, "recent": collections.deque(maxlen=2)}

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.state["by_id"][f"{rank()}/{trainer.global_step}"] = batch[0].clone()
        self.state["recent"].append(batch[1].clone())

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class RemembersOnRankZero(Remembers):
    """Rank 1's dict is still empty at the checkpoint."""

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if not rank():
            self.state["by_id"][trainer.global_step] = batch[0].clone()


def local(value):
    return local_view(value).detach().clone()


def own_state(trainer):
    module, states = trainer.lightning_module, [optimizer.state for optimizer in trainer.optimizers]
    result = {name: local(value) for name, value in (*module.named_parameters(), *module.named_buffers())}
    for name, parameter in module.named_parameters():
        for state in states:
            result |= {f"{name}/{field}": local(value) for field, value in state.get(parameter, {}).items()}
    for callback in trainer.callbacks:
        if isinstance(callback, Remembers):
            result |= {"by_id": dict(callback.state["by_id"]), "recent": list(callback.state["recent"])}
    return result


def strategy_named(name):
    columns = 2 if "columns" in name else 1
    if "mesh" in name:
        rows = world_size() // columns
        return ModelParallelStrategy(rows, columns, save_distributed_checkpoint="gathered" not in name)
    if name.startswith("fsdp1"):
        return FSDPOnCPU(state_dict_type=name.split()[1], auto_wrap_policy={nn.Linear})
    return DDPStrategy(broadcast_buffers="unsynced" not in name) if name.startswith("ddp") else name


@contextmanager
def our_warnings():
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(warning.message) for warning in caught if "differs by rank" in str(warning.message)]


def fit(root, program, strategy, *, layout="auto", resume=None, callback=None, plugin=True, epochs=3, io=None):
    """Returns this rank's own state at the end, and our warnings."""
    callbacks = [every_epoch(root / "resumed" if resume else root), *([callback()] if callback else [])]
    end = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda trainer, _: ends.append(own_state(trainer)))
    options = {"strategy": strategy_named(strategy), "plugins": [(io or SafeCheckpointIO)(layout=layout)] * plugin}
    trainer, ends = make_trainer(root, *callbacks, end, epochs=epochs, **options), []
    with our_warnings() as said:
        trainer.fit(program(seed=7 if resume else 0), ckpt_path=resume, weights_only=False)
    return ends[0], said


def fit_and_resume(root, program, strategy, **options):
    straight, _ = fit(root, program, strategy, **options)
    resumed, said = fit(root, program, strategy, resume=root / "1.ckpt", **options)
    return straight, resumed, said


def assert_each_rank_resumes(root, ranks, *arguments, **options):
    results = reuse_ranks(ranks, fit_and_resume, root, *arguments, **options)
    for straight, resumed, said in results:
        assert_same(resumed, straight)
        assert not said
    with pytest.raises(AssertionError):  # The ranks' states do differ.
        assert_same([straight for straight, _, _ in results], [results[0][0]] * ranks)


CASES = [
    (Experts, "mesh", "auto", None),
    (Experts, "mesh gathered", "auto", None),
    (Experts, "ddp", "file", None),
    (Experts, "ddp", "shards", None),
    (ShardedExperts, "mesh columns", "auto", None),
    (ShardedExperts, "mesh columns gathered", "auto", None),
    (Stages, "mesh columns", "file", None),
    (Stages, "mesh columns", "shards", None),
    (ShardedStages, "mesh columns", "auto", None),
    (ShardedStages, "mesh columns gathered", "auto", None),
    (FirstStageSharded, "mesh columns", "auto", None),
    (LastStageSharded, "mesh columns", "auto", None),
    (Normalizes, "mesh", "auto", None),
    (Normalizes, "ddp unsynced", "file", None),
    (Normalizes, "fsdp1 sharded", "auto", None),
    (Normalizes, "fsdp1 full", "auto", None),
    (DriftsLater, "ddp", "file", None),
    (DriftsLater, "ddp", "shards", None),
    (NeverAverages, "ddp", "shards", None),
    (Manual, "ddp", "file", None),
    (IdleExpert, "ddp", "shards", None),
    (UnevenExperts, "ddp", "file", None),
    (StagesWithOtherOptimizers, "mesh columns", "auto", None),
    (RenamedStages, "mesh columns", "auto", None),
    (RenamedDrift, "ddp", "file", None),
    (CopiedOnRankZero, "ddp", "shards", None),
    (DiffersInTheMiddle, "ddp", "shards", None),
    (DiffersInTheMiddle, "mesh columns", "auto", None),
    (Program, "ddp", "file", RemembersOnRankZero),
    (Program, "ddp", "file", Remembers),
    (Program, "mesh", "auto", Remembers),
]


@pytest.mark.sampled(at_least=7)
@pytest.mark.parametrize(("program", "strategy", "layout", "callback"), CASES)
def test_each_rank_gets_its_own_state_back(tmp_path, program, strategy, layout, callback):
    assert_each_rank_resumes(tmp_path, 2, program, strategy, layout=layout, callback=callback)
    lightning_ckpt.verify(tmp_path / "1.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("program", [ShardedExperts, ShardedStages, Stages, DiffersInTheMiddle])
@pytest.mark.parametrize("strategy", ["mesh columns", "mesh columns gathered"])
def test_so_does_each_of_four_ranks(tmp_path, program, strategy):
    assert_each_rank_resumes(tmp_path, 4, program, strategy)


@pytest.mark.parametrize(("program", "strategy"), [(Experts, "mesh"), (Experts, "ddp")])
def test_stock_lightning_gives_a_rank_anothers_expert(tmp_path, program, strategy):
    with pytest.raises(AssertionError, match="differs"):
        assert_each_rank_resumes(tmp_path, 2, program, strategy, plugin=False)


class CallsSuper(SafeCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        super().save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, *args, **kwargs):
        return super().load_checkpoint(*args, **kwargs)


@pytest.mark.parametrize("strategy", ["ddp", "mesh"])
def test_an_override_of_the_io_keeps_each_ranks_state_too(tmp_path, strategy):
    assert_each_rank_resumes(tmp_path, 2, Experts, strategy, io=CallsSuper)


def weights_in_a_test_run(root, path):
    module = DriftsLater(seed=7)
    make_trainer(root, strategy="ddp", plugins=[SafeCheckpointIO()]).test(module, ckpt_path=path, verbose=False)
    return local(module.layers["frozen"].weight)


def test_a_test_run_has_each_ranks_own_weights_too(tmp_path):
    ends = reuse_ranks(2, fit, tmp_path, DriftsLater, "ddp")
    loaded = reuse_ranks(2, weights_in_a_test_run, tmp_path, tmp_path / "2.ckpt")
    assert_same(loaded, [end["layers.frozen.weight"] for end, _ in ends])


def test_a_small_state_stays_one_file_that_stock_lightning_opens(tmp_path):
    (first, _), _ = reuse_ranks(2, fit, tmp_path, Experts, "ddp")
    assert (tmp_path / "2.ckpt").is_file()
    assert_same(
        Experts.load_from_checkpoint(tmp_path / "2.ckpt").layers["expert"].bias.data, first["layers.expert.bias"]
    )
    reuse_ranks(2, fit, tmp_path, Experts, "ddp", resume=tmp_path / "1.ckpt", plugin=False)


def fit_with_a_low_limit(root, layout):
    with mock.patch.object(comparison, "_LARGE", 100):
        return fit_and_resume(root, Experts, "ddp", layout=layout)


@pytest.mark.parametrize(("layout", "is_directory"), [("auto", True), ("file", False)])
def test_a_state_that_is_too_large_to_gather_becomes_shards_unless_a_file_is_demanded(tmp_path, layout, is_directory):
    for straight, resumed, _ in reuse_ranks(2, fit_with_a_low_limit, tmp_path, layout):
        assert_same(resumed, straight)
    assert (tmp_path / "0.ckpt").is_dir() == is_directory


class HookOnRankZero(DriftsLater):
    """Its ranks stay equal. Only rank 0 edits the checkpoint, which is all that stock Lightning needs."""

    def on_train_epoch_start(self):
        pass

    def on_save_checkpoint(self, checkpoint):
        if self.trainer.is_global_zero:
            weights = checkpoint["state_dict"]
            weights["layers.body.weight"] = weights["layers.body.weight"].half()
            weights["added"] = torch.ones(3)
            del weights["layers.frozen.weight"], weights["layers.body.bias"], checkpoint["optimizer_states"]


def fit_and_save_afterwards(root, program, layout):
    callback = ModelCheckpoint(root, monitor="score" if program is Net else None, filename="during")
    trainer = make_trainer(root, callback, strategy="ddp", plugins=[SafeCheckpointIO(layout=layout)])
    trainer.fit(program())
    trainer.save_checkpoint(root / "after.ckpt")


@pytest.mark.parametrize("program", [Net, HookOnRankZero])
def test_what_ddp_keeps_equal_is_written_once(tmp_path, layout, program):
    reuse_ranks(2, fit_and_save_afterwards, tmp_path, program, layout)
    for path in (tmp_path / "during.ckpt", tmp_path / "after.ckpt"):
        if layout == "file":
            assert "lightning_ckpt_overlays" not in torch.load(path)
        else:
            stored = [name for file in stored_tensors(path).values() for name in file]
            assert len(stored) == len(set(stored))
            assert not [name for name in names(data_directory(path)) if name.startswith("overlay")]


class ReducesOnRankZero(Program):
    """It handles the ranks by itself, and leaves a partial sum on rank 1."""

    def on_save_checkpoint(self, checkpoint):
        checkpoint["total"] = torch.tensor([1.0 + rank()])
        dist.reduce(checkpoint["total"], dst=0)
        checkpoint["total"] += 100 * rank()

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["total"].item() == 3


def test_what_a_hook_has_reduced_on_rank_zero_goes_to_all_ranks(tmp_path):
    assert_each_rank_resumes(tmp_path, 2, ReducesOnRankZero, "ddp", callback=Remembers)


class DropsACallbackOnRankZero(Program):
    def on_save_checkpoint(self, checkpoint):
        if self.trainer.is_global_zero:
            del checkpoint["callbacks"]["Remembers"]


def test_what_a_hook_has_dropped_on_rank_zero_is_not_kept_by_the_others(tmp_path):
    reuse_ranks(2, fit, tmp_path, DropsACallbackOnRankZero, "ddp", callback=Remembers, epochs=1)
    assert "lightning_ckpt_overlays" not in torch.load(tmp_path / "0.ckpt")


def expert_after_an_edit(root, path):
    module = Experts(seed=7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(root, strategy="ddp", plugins=[SafeCheckpointIO()]).test(module, ckpt_path=path, verbose=False)
    return local(module.layers["expert"].bias), any("has been edited" in str(found.message) for found in caught)


@pytest.mark.parametrize("key", ["layers.body.bias", "layers.expert.bias"])
def test_an_edit_of_rank_zeros_tensor_in_a_file_holds_for_all_ranks(tmp_path, key):
    _, (second, _) = reuse_ranks(2, fit, tmp_path, Experts, "ddp", epochs=1)
    checkpoint = torch.load(tmp_path / "0.ckpt")
    checkpoint["state_dict"][key].zero_()
    torch.save(checkpoint, tmp_path / "edited.ckpt")
    _, result = reuse_ranks(2, expert_after_an_edit, tmp_path, tmp_path / "edited.ckpt")
    assert_same(result, (torch.zeros(4), True) if "expert" in key else (second["layers.expert.bias"], False))


class FasterLastStage(Stages):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1 + rank())


def test_joined_stages_say_that_their_optimizers_had_other_settings(tmp_path):
    reuse_ranks(2, fit, tmp_path, FasterLastStage, "mesh columns", epochs=1)
    (_, said), _ = reuse_ranks(2, fit, tmp_path, FasterLastStage, "mesh", resume=tmp_path / "0.ckpt")
    assert "'optimizer_states.0.param_groups'" in said[0]


def test_an_overlay_holds_only_the_tensors_that_differ(tmp_path):
    reuse_ranks(2, fit, tmp_path, Experts, "ddp", layout="shards", epochs=1)
    overlay = torch.load(data_directory(tmp_path / "0.ckpt") / "overlay-00001.pt")
    kept = [name for name, value in overlay["state_dict"].items() if isinstance(value, torch.Tensor)]
    assert kept == ["layers.expert.weight", "layers.expert.bias"]


@pytest.mark.parametrize(("strategy", "ranks", "other"), [("ddp", 1, "auto"), ("mesh", 2, "mesh columns")])
def test_another_layout_is_told_by_name_what_cannot_be_placed(tmp_path, strategy, ranks, other):
    reuse_ranks(2, fit, tmp_path, Experts, strategy, epochs=1)
    (_, said), *_ = reuse_ranks(ranks, fit, tmp_path, Experts, other, resume=tmp_path / "0.ckpt")
    (message,) = said
    assert all(words in message for words in ("'layers.expert.weight'", "exp_avg", "load it on 2 ranks"))
    assert "body" not in message
    with pytest.warns(UserWarning, match=r"differs by rank: 'layers.expert.weight', 'layers.expert.bias'\. "):
        lightning_ckpt.load(tmp_path / "0.ckpt")


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("strategy", ["mesh columns", "mesh columns gathered"])
@pytest.mark.parametrize("program", [Stages, ShardedStages])
def test_stages_are_joined_on_another_layout(tmp_path, program, strategy):
    first, second = (end for end, _ in reuse_ranks(2, fit, tmp_path, program, strategy, epochs=1))
    both = first | second
    with our_warnings() as said:
        weights = lightning_ckpt.load(tmp_path / "0.ckpt")["state_dict"]
    assert_same(dict(weights), {name: value for name, value in both.items() if "/" not in name})
    assert not said
    assert reuse_ranks(2, state_at_the_start, tmp_path, Stages, "mesh", both) == [[], []]


def state_at_the_start(root, program, strategy, expected):
    def check(trainer, _):
        assert_same(own_state(trainer), expected)
        checked.append(True)

    checked, options = [], {"strategy": strategy_named(strategy), "plugins": [SafeCheckpointIO()]}
    callback = L.pytorch.callbacks.LambdaCallback(on_train_start=check)
    with our_warnings() as said:
        trainer = make_trainer(root, callback, enable_checkpointing=False, **options)
        trainer.fit(program(seed=7), ckpt_path=root / "0.ckpt")
    assert checked
    return said


def resume_own_stage(root, ends):
    return state_at_the_start(root, Stages, "mesh columns", ends[rank() % 2])


@pytest.mark.slow
def test_each_stage_takes_its_own_from_the_joined_ones(tmp_path):
    ends = [end for end, _ in reuse_ranks(2, fit, tmp_path, Stages, "mesh columns", epochs=1)]
    assert reuse_ranks(4, resume_own_stage, tmp_path, ends) == [[]] * 4


def resume_fails(root):
    with pytest.raises(CorruptCheckpointError, match=r"overlay-00001\.pt"):
        fit(root, Experts, "mesh", resume=root / "0.ckpt")


@pytest.mark.parametrize("is_missing", [False, True])
def test_damage_to_an_overlay_is_raised_on_all_ranks(tmp_path, is_missing):
    _, (second, _) = reuse_ranks(2, fit, tmp_path, Experts, "mesh", epochs=1)
    file = data_directory(tmp_path / "0.ckpt") / "overlay-00001.pt"
    file.unlink() if is_missing else flip_bit_in(file, second["layers.expert.weight"])
    with pytest.raises(CheckpointError, match=r"overlay-00001\.pt"):
        lightning_ckpt.verify(tmp_path / "0.ckpt")
    reuse_ranks(2, resume_fails, tmp_path)


def run_command(capsys, *arguments):
    main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_the_commands_see_every_ranks_tensors(tmp_path, layout, capsys):
    reuse_ranks(2, fit, tmp_path, DriftsLater, "ddp", layout=layout)
    changed = run_command(capsys, "diff", tmp_path / "1.ckpt", tmp_path / "2.ckpt")["different"]
    assert [key for key in changed if "frozen" in key] == ["rank 1.state_dict.layers.frozen.weight"]
    assert run_command(capsys, "inspect", tmp_path / "2.ckpt")["parts"]["other ranks' own"]["values"] == 16
    notes = run_command(capsys, "export", tmp_path / "2.ckpt", tmp_path / "out.ckpt", "--to", "ckpt")["notes"]
    assert "only the lowest rank's were exported: 'layers.frozen.weight'" in notes[-1]


def test_an_export_has_every_stage(tmp_path, capsys):
    reuse_ranks(2, fit, tmp_path, ShardedStages, "mesh columns", epochs=1)
    assert not run_command(capsys, "export", tmp_path / "0.ckpt", tmp_path / "out.ckpt", "--to", "ckpt")["notes"]
    exported, loaded = torch.load(tmp_path / "out.ckpt"), lightning_ckpt.load(tmp_path / "0.ckpt")
    assert "layers.stage1.weight" in exported["state_dict"]
    for key in ("state_dict", "optimizer_states"):
        assert_same(exported[key], loaded[key])


def fabric_round_trip(root, layout):
    def make_state(seed):
        shared, own = fabric.setup_module(linear(seed)), linear(seed + 1 + rank())
        return {"shared": shared, "own": own, f"only {rank()}": torch.rand(3), "counts": [torch.rand(2), rank()]}

    def values_of(state):
        return {
            key: dict(value.state_dict()) if isinstance(value, nn.Module) else value for key, value in state.items()
        }

    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    lightning_ckpt.attach(fabric, io=SafeCheckpointIO(layout=layout))
    fabric.launch()
    saved, loaded = make_state(0), make_state(7)
    fabric.save(root / "a.ckpt", saved)
    rest = fabric.load(root / "a.ckpt", loaded)
    assert_same(values_of(loaded), values_of(saved))
    return list(rest)


def test_each_rank_of_a_fabric_gets_its_own_state_back(tmp_path, layout):
    assert reuse_ranks(2, fabric_round_trip, tmp_path, layout) == [[], ["only 0"]]
