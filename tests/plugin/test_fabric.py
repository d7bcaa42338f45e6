"""`attach(fabric)`, under each of Fabric's strategies."""

import multiprocessing

import lightning as L
import pytest
import torch
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.commands.main import main
from tests.support.compare import assert_same, whole
from tests.support.faults import held_writer, on_new_file
from tests.support.files import damage, names, stored_tensors
from tests.support.ranks import outcomes, reuse_ranks, run_ranks
from tests.support.training import gathering, world_size

STRATEGIES = [("auto", 1), ("ddp", 2), ("fsdp2", 2), ("gathered", 2), ("fsdp1 sharded", 2), ("fsdp1 full", 2)]


class FSDPOnCPU(FSDPStrategy):
    def setup_module(self, module):
        L.pytorch.strategies.fsdp._get_full_state_dict_context = gathering
        return FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True)


def shard(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


class Program:
    def __init__(self, strategy="auto", seed=0, plugin=True, build=None, **options):
        if strategy in ("fsdp1 sharded", "fsdp1 full"):
            strategy = FSDPOnCPU(state_dict_type=strategy.split()[1])
        elif strategy in ("fsdp2", "gathered"):
            strategy = ModelParallelStrategy(shard, world_size(), 1, save_distributed_checkpoint=strategy == "fsdp2")
        self.fabric = L.Fabric(accelerator="cpu", devices=world_size(), strategy=strategy)
        self.io = lightning_ckpt.attach(self.fabric, io=SafeCheckpointIO(**options)) if plugin else None
        self.fabric.launch()
        torch.manual_seed(seed)
        model = self.fabric.setup_module(
            build() if build else torch.nn.Sequential(*map(torch.nn.Linear, (5, 7), (7, 3)))
        )
        optimizer = self.fabric.setup_optimizers(torch.optim.Adam(model.parameters(), 0.1))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        self.state = {"optimizer": optimizer, "model": model, "schedule": schedule, "step": 0}

    def train(self, steps, width=5):
        losses = []
        for _ in range(steps):
            batch = torch.randn(16, width, generator=torch.Generator().manual_seed(self.state["step"]))
            self.fabric.backward(loss := self.state["model"](batch).square().mean())
            for action in (
                self.state["optimizer"].step,
                self.state["optimizer"].zero_grad,
                self.state["schedule"].step,
            ):
                action()
            self.state["step"] += 1
            losses.append(loss.item())
        return losses


def save_and_go_on(path, strategy, **options):
    program = Program(strategy, **options)
    program.train(2)
    program.fabric.save(path, {**program.state, "note": "kept"})
    return program.train(3)


def load_and_go_on(path, strategy):
    program = Program(strategy, seed=1)
    assert program.fabric.load(path, program.state) == {"note": "kept"}
    return program.train(3)


def load_and_save(path, moved, strategy):
    program = Program(strategy, seed=1)
    program.fabric.load(path, program.state)
    program.fabric.save(moved, program.state)
    program.train(1)


def both(path, strategy, **options):
    return save_and_go_on(path, strategy, **options), load_and_go_on(path, strategy)


@pytest.mark.sampled(at_least=3)
@pytest.mark.parametrize(("strategy", "ranks"), STRATEGIES)
def test_it_resumes_exactly_and_on_any_other_strategy(tmp_path, strategy, ranks):
    for reference, resumed in reuse_ranks(ranks, both, path := tmp_path / "a.ckpt", strategy):
        assert resumed == reference
    assert path.is_dir() == (strategy in ("fsdp2", "fsdp1 sharded"))
    lightning_ckpt.verify(path)
    assert lightning_ckpt.load(path)["model"]["0.weight"].shape == (7, 5)
    other = ("auto", 1) if path.is_dir() else ("fsdp2", 3)
    reuse_ranks(other[1], load_and_save, path, moved := tmp_path / "moved.ckpt", other[0])
    assert main(["diff", str(path), str(moved)]) == 0


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(("strategy", "layout"), [("fsdp2", "auto"), ("gathered", "auto"), ("ddp", "shards")])
def test_a_store_serves_as_well(bucket, strategy, layout):
    for reference, resumed in reuse_ranks(2, both, bucket / "a.ckpt", strategy, layout=layout):
        assert resumed == reference


def test_ddp_shares_the_writing_of_shards(tmp_path):
    reuse_ranks(2, save_and_go_on, tmp_path / "a.ckpt", "ddp", layout="shards")
    assert len(stored_tensors(tmp_path / "a.ckpt")) == 2


def stock_then_ours(path, strategy):
    program = Program(strategy, plugin=False)
    program.train(2)
    program.fabric.save(path, program.state)
    resumed = Program(strategy, seed=1)
    resumed.fabric.load(path, resumed.state)
    assert resumed.train(1) == program.train(1)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "gathered"])
def test_what_stock_fabric_wrote_loads(tmp_path, strategy):
    reuse_ranks(2, stock_then_ours, tmp_path / "a.ckpt", strategy)


def test_damage_is_an_error_on_every_rank(tmp_path):
    reuse_ranks(2, save_and_go_on, tmp_path / "a.ckpt", "fsdp2")
    damage(tmp_path / "a.ckpt")
    for ok, error in outcomes(2, load_and_go_on, tmp_path / "a.ckpt", "fsdp2"):
        assert (ok, "CorruptCheckpointError" in error) == (False, True)


def fail_on_rank(rank, path, strategy):
    def fail():
        if torch.distributed.get_rank() == rank:
            raise OSError(28, "No space left on device")

    program = Program(strategy)
    program.fabric.save(path, program.state)
    program.train(1)
    with on_new_file(fail), pytest.raises(CheckpointError, match=f"No space left.*rank {rank}"):
        program.fabric.save(path, program.state)


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("fsdp2", 1)])
def test_a_failed_save_is_an_error_on_every_rank_and_keeps_the_old_checkpoint(tmp_path, strategy, rank):
    run_ranks(2, fail_on_rank, rank, tmp_path / "a.ckpt", strategy)
    assert (names(tmp_path), lightning_ckpt.load(tmp_path / "a.ckpt")["step"]) == (["a.ckpt"], 0)


def save_in_the_background(path):
    program = Program("fsdp2")
    program.train(1)
    weights = whole(program.state["model"].state_dict())
    with held_writer():
        program.fabric.save(path, program.state, storage_options={"background": True})
        program.train(1)
        assert not path.exists()
        program.fabric.barrier()
    program.io.wait()
    assert_same(dict(lightning_ckpt.load(path)["model"]), weights)


def test_a_save_may_run_in_the_background(tmp_path):
    reuse_ranks(2, save_in_the_background, tmp_path / "a.ckpt")


def use_the_other_arguments(root, strategy):
    program, other = Program(strategy), Program(strategy, seed=1)
    fabric, model = program.fabric, program.state["model"]
    fabric.save(root / "a.ckpt", {"model": model, "step": 3}, filter={"model": lambda name, _: "bias" in name})
    assert list(fabric.load(root / "a.ckpt")["model"]) == ["0.bias", "1.bias"]
    with pytest.raises(CheckpointError, match=r"does not fit the model(.|\n)*0\.weight"):
        other.fabric.load(root / "a.ckpt", {"model": other.state["model"]})
    with pytest.raises(KeyError, match=r"lacks \['optimizer', 'schedule'\]"):
        other.fabric.load(root / "a.ckpt", other.state)
    other.fabric.load(root / "a.ckpt", other.state, strict=False)
    assert other.state["step"] == 3
    weights = whole(model.state_dict())
    if fabric.is_global_zero:
        torch.save(weights, root / "raw.pt")
    fabric.barrier()
    other.fabric.load_raw(root / "raw.pt", other.state["model"])
    assert_same(whole(other.state["model"].state_dict()), weights)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_filters_strictness_and_raw_weights(tmp_path, strategy):
    reuse_ranks(2, use_the_other_arguments, tmp_path, strategy)


def two_models(path):
    first, second, third, fourth = (Program("fsdp2", seed) for seed in range(4))
    first.train(1), second.train(2)
    state = lambda *pair: {f"{k}{n}": v for n, own in enumerate(pair) for k, v in own.state.items()}  # noqa: E731
    first.fabric.save(path, state(first, second))
    third.fabric.load(path, state(third, fourth))
    third.state["step"], fourth.state["step"] = 1, 2
    assert (third.train(2), fourth.train(2)) == (first.train(2), second.train(2))


def test_several_sharded_models_fit_in_one_checkpoint(tmp_path):
    reuse_ranks(2, two_models, tmp_path / "a.ckpt")


def one_optimizer_for_two(path):
    def state(seed):
        first, second = (Program("fsdp2", seed + n).state["model"] for n in range(2))
        return {"a": first, "b": second, "optimizer": torch.optim.Adam([*first.parameters(), *second.parameters()])}

    fabric, saved, loaded = Program("fsdp2").fabric, state(0), state(2)
    (saved["a"](torch.ones(5)) + 3 * saved["b"](torch.ones(5))).sum().backward()
    saved["optimizer"].step()
    fabric.save(path, saved)
    fabric.load(path, dict(reversed(loaded.items())))
    assert_same(*(whole(own["optimizer"].state_dict()["state"]) for own in (loaded, saved)))


def test_an_optimizer_of_two_models_does_not_depend_on_the_order_of_the_state(tmp_path):
    reuse_ranks(2, one_optimizer_for_two, tmp_path / "a.ckpt")


def fork_and_fail_unheard(path):
    def fail():
        raise OSError(28, "No space left on device")

    with on_new_file(fail):
        save = lambda: SafeCheckpointIO().save_checkpoint({"a": torch.ones(1)}, path, {"background": True})  # noqa: E731
        (rank := multiprocessing.get_context("fork").Process(target=save)).start()
        rank.join()
    return rank.exitcode


@pytest.mark.slow
def test_a_forked_rank_whose_save_fails_unheard_does_not_exit_with_success(tmp_path):
    assert run_ranks(1, fork_and_fail_unheard, tmp_path / "a.ckpt") == [1]


def fp8():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return convert_to_float8_training(torch.nn.Sequential(torch.nn.Linear(32, 32)), config=config)


def resume_fp8(path):
    program, resumed = Program("fsdp2", build=fp8), Program("fsdp2", 1, build=fp8)
    program.train(2, 32)
    program.fabric.save(path, program.state)
    resumed.fabric.load(path, resumed.state)
    assert resumed.train(2, 32) == program.train(2, 32)


def test_fp8_weights_are_stored_in_high_precision(tmp_path):
    pytest.importorskip("torchao")
    reuse_ranks(2, resume_fp8, tmp_path / "a.ckpt")
    assert stored_tensors(tmp_path / "a.ckpt")["state-00001.safetensors"]["model.0.weight"].dtype == torch.float32


def test_quantized_weights_keep_their_values_under_any_key(tmp_path):
    to_nf4 = pytest.importorskip("torchao.quantization").to_nf4
    fabric, model = L.Fabric(accelerator="cpu", devices=1), torch.nn.Linear(128, 128, bias=False)
    model.weight = torch.nn.Parameter(to_nf4(model.weight.detach()), requires_grad=False)
    lightning_ckpt.attach(fabric)
    fabric.save(tmp_path / "a.ckpt", {"net": model})
    assert torch.equal(torch.load(tmp_path / "a.ckpt")["net"]["weight"], model.weight.get_original_weight())


def test_attach_keeps_one_io():
    fabric = L.Fabric(accelerator="cpu", devices=1, plugins=[io := SafeCheckpointIO()])
    assert lightning_ckpt.attach(fabric) is lightning_ckpt.attach(fabric, io=io) is io
    with pytest.raises(CheckpointError, match="Two SafeCheckpointIOs"):
        lightning_ckpt.attach(fabric, io=SafeCheckpointIO())
    with pytest.raises(TypeError, match="a Trainer or a Fabric, not a Linear"):
        lightning_ckpt.attach(torch.nn.Linear(1, 1))
