"""Megatron under a Checkpointer, and the plain loop in examples/loop_megatron_moe.py."""

import re
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import lightning_ckpt
from examples import loop_megatron_moe
from examples.megatron_gpt import GPT
from lightning_ckpt import Checkpointer, CheckpointError
from lightning_ckpt.commands.main import main
from tests.megatron.support import fit_once, global_state, leave_no_groups, sync
from tests.megatron.test_resume import NotDistributed, without_padding
from tests.support.compare import assert_same
from tests.support.docs import run_as_in_the_manual
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.sampling import one_of

# isort: split
from megatron.core import parallel_state
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler


class Loop:
    """Trains the example's GPT without a Trainer. Its state has what Megatron's own loop has."""

    def __init__(self, seed=0, module=GPT, **layout):
        class Stepped(module):
            global_step = property(lambda _: self.state["step"])  # Its batches follow from this.

            def optimizer_options(self):
                return {**super().optimizer_options(), "min_lr": 0.0}

        self.module = Stepped(seed=seed, **layout)
        self.module.configure_model()
        self.module.configure_optimizers()
        self.chunks, self.optimizer = list(self.module.chunks), self.module.optimizer
        rates = {"init_lr": 1e-3, "max_lr": 1e-2, "min_lr": 0.0, "lr_warmup_steps": 1, "lr_decay_steps": 10}
        decay = {"start_wd": 0.01, "end_wd": 0.01, "wd_incr_steps": 10, "wd_incr_style": "constant"}
        self.scheduler = OptimizerParamScheduler(self.optimizer, lr_decay_style="linear", **rates | decay)
        self.state = {"model": self.chunks, "optimizer": self.optimizer, "scheduler": self.scheduler, "step": 0}

    def train(self, steps):
        losses = []
        for _ in range(steps):
            losses.append(self.module.training_step(0).item())
            self.module.backward(None)
            self.optimizer.step()
            self.scheduler.step(1)
            self.state["step"] += 1
        return losses

    def hooks(self):
        return [list(part._forward_pre_hooks) for chunk in self.chunks for part in chunk.modules()]

    def whole_state(self):
        sync(self.module)
        return global_state(self.module)


def _call_and_clean_up(function, *args, **kwargs):
    result = function(*args, **kwargs)
    leave_no_groups()
    return result


def on_ranks(count, function, *args, **kwargs):
    """What the last rank returns. It is on the last pipeline stage, where the losses are."""
    return reuse_ranks(count, _call_and_clean_up, function, *args, **kwargs)[-1]


def stop_and_resume(path, **layout):
    reference = Loop(**layout)
    losses, end = reference.train(4), reference.whole_state()
    saving = Loop(**layout)
    saving.train(2)
    hooks = saving.hooks()
    with Checkpointer() as checkpointer:
        checkpointer.save(path, saving.state)
        assert saving.hooks() == hooks
        assert saving.train(2) == losses[2:]
        resumed = Loop(seed=7, **layout)
        assert checkpointer.load(path, resumed.state) == {}
    assert resumed.train(2) == losses[2:]
    assert_same(resumed.whole_state(), end)
    return any(hooks)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (1, {}),
                (2, {"module": NotDistributed}),
                (4, {"tensor_parallel": 2, "tied": True}),
                (4, {"pipeline_parallel": 2, "virtual_chunks": 2, "tied": True}),
                (4, {"experts": 4, "expert_parallel": 2}),
            ]
        ),
    ],
    ids=str,
)
def test_it_resumes_bit_for_bit_and_leaves_the_hooks_of_an_overlapped_gather_as_they_were(tmp_path, ranks, layout):
    has_hooks = on_ranks(ranks, stop_and_resume, tmp_path / "a.ckpt", **layout)
    assert has_hooks == ("module" not in layout)


def train_and_save(path, **layout):
    loop = Loop(**layout)
    loop.train(2)
    Checkpointer().save(path, loop.state).wait()  # Half of each rank's weights are a step old until it has gathered.
    return loop.whole_state()


def load_and_train(path, **layout):
    loop = Loop(seed=7, **layout)
    Checkpointer().load(path, loop.state)
    loaded = loop.whole_state()
    loop.train(1)
    assert loop.state["step"] == loop.scheduler.num_steps == 3
    return loaded


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of two data-parallel ranks, and its weights, masters and moments."""
    path = tmp_path_factory.mktemp("loop") / "a.ckpt"
    return path, on_ranks(2, train_and_save, path)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    one_of((1, {}), (2, {"tensor_parallel": 2}), (2, {"pipeline_parallel": 2, "virtual_chunks": 2})),
    ids=str,
)
def test_the_whole_distributed_optimizer_moves_to_another_layout(saved, ranks, layout):
    path, state = saved
    assert_same(without_padding(on_ranks(ranks, load_and_train, path, **layout)), without_padding(state))


def weights_in(state):
    return without_padding({key: value for key, value in state.items() if key.startswith("weight:")})


def take_only_the_weights(path, trainers_path):
    module = GPT(seed=7, pipeline_parallel=2)
    module.configure_model()
    module.optimizer, seen = SimpleNamespace(chained_optimizers=[]), []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lightning_ckpt")
        for load in (
            lambda: lightning_ckpt.load_weights(module, path),
            lambda: lightning_ckpt.load_weights(list(module.chunks), trainers_path),
            lambda: Checkpointer().load(path, {"model": module.chunks[0]}),
            lambda: Checkpointer().load(trainers_path, {"state_dict": module}),
        ):
            load()
            seen.append(global_state(module))
    module.configure_optimizers()
    with pytest.warns(UserWarning, match=r"reload_model_params\(\)"):
        lightning_ckpt.load_weights(module, path)
    with pytest.warns(UserWarning, match=r"reload_model_params\(\)"):
        Checkpointer().load(path, {"model": module.chunks[0]})
    return seen


def test_weights_move_between_a_loop_and_a_trainer_on_another_layout(tmp_path, saved):
    path, state = saved
    of_trainer = fit_once(2, tmp_path, 3).end
    seen = on_ranks(2, take_only_the_weights, path, tmp_path / "3.ckpt")
    assert_same(list(map(weights_in, seen)), [weights_in(state), weights_in(of_trainer)] * 2)


def load_in_unusual_ways(root, path):
    loop, checkpointer = Loop(seed=7), Checkpointer()
    with pytest.raises(CheckpointError, match=r"'optimizer' is Megatron's optimizer.*Put that model"):
        checkpointer.save(root / "a.ckpt", {"optimizer": loop.optimizer})
    with pytest.raises(CheckpointError, match="Use layout='shards'"):
        Checkpointer(layout="file").save(root / "a.ckpt", loop.state)
    checkpointer.save(root / "whole.ckpt", {"model": torch.nn.Linear(1, 1)})
    with pytest.raises(CheckpointError, match="is a single file, so it holds no Megatron model"):
        checkpointer.load(root / "whole.ckpt", {"model": loop.chunks})
    with pytest.raises(CheckpointError, match="is in Megatron's torch_dist format"):
        checkpointer.load(root / "torch_dist", loop.state, strict=False)

    lightning_ckpt.load_weights(loop.chunks, path)
    checkpointer.save(root / "weights.ckpt", {"model": loop.chunks})
    fresh = Loop(seed=8)
    checkpointer.load(root / "weights.ckpt", fresh.state, strict=False)
    return fresh.whole_state()


@pytest.mark.filterwarnings("ignore:.*reload_model_params")
def test_what_would_be_wrong_is_refused_and_weights_alone_become_the_masters(tmp_path, saved):
    path, state = saved
    assert main(["export", str(path), f"{tmp_path}/torch_dist", "--to", "megatron"]) == 0
    loaded = on_ranks(2, load_in_unusual_ways, tmp_path, path)
    assert_same(weights_in(loaded), weights_in(state))
    masters = {key.replace("param:", "weight:"): value for key, value in loaded.items() if key.startswith("param:")}
    assert_same(without_padding(masters), weights_in(state))


def save_and_load_while_freed(path):
    def free(loop):  # This is how verl offloads between steps.
        data = loop.chunks[0].buffers[0].param_data
        data.cpu_data = data.clone()
        data.untyped_storage().resize_(0)
        return data

    def bring_back(data):
        assert not data.untyped_storage().nbytes()
        data.untyped_storage().resize_(data.cpu_data.nbytes)
        data.copy_(data.cpu_data)

    with Checkpointer() as checkpointer:
        saving = Loop()
        saving.train(2)
        data = free(saving)
        checkpointer.save(path, saving.state)
        bring_back(data)
        losses = saving.train(2)
        data = free(resumed := Loop(seed=7))
        checkpointer.load(path, resumed.state)
        bring_back(data)
    assert resumed.train(2) == losses


@pytest.mark.slow
def test_parameter_buffers_may_be_freed_during_a_save_and_a_load(tmp_path):
    on_ranks(2, save_and_load_while_freed, tmp_path / "a.ckpt")


def resume_two_models(path):
    def pair(seed):
        actor = Loop(seed)
        # The example's GPT would make new process groups, and the second model must share the first one's.
        with mock.patch.multiple(
            parallel_state, destroy_model_parallel=mock.Mock(), initialize_model_parallel=mock.Mock()
        ):
            critic = Loop(seed + 1)
        return actor, critic, {"actor": actor.state, "critic": critic.state}

    *saving, state = pair(0)
    for steps, loop in enumerate(saving, 1):
        loop.train(steps)
    with Checkpointer() as checkpointer:
        checkpointer.save(path, state)
        losses = [loop.train(2) for loop in saving]
        *resumed, state = pair(7)
        checkpointer.load(path, state)
    assert [loop.train(2) for loop in resumed] == losses


@pytest.mark.slow
def test_two_models_each_keep_their_own_optimizer(tmp_path):
    on_ranks(2, resume_two_models, tmp_path / "a.ckpt")


def test_the_commands_take_a_loops_checkpoint(tmp_path, saved):
    path, state = saved
    assert main(["inspect", str(path)]) == main(["export", str(path), f"{tmp_path}/out", "--to", "megatron"]) == 0
    exported = {key.removeprefix("weight:"): torch.empty_like(value) for key, value in weights_in(state).items()}
    dcp.load(exported, checkpoint_id=tmp_path / "out", no_dist=True)
    assert_same(list(exported.values()), list(weights_in(state).values()))


def run_the_example(root, layout, other_layout):
    def run(name, steps, layout):
        state = loop_megatron_moe.train(root / name, steps, *layout)
        module = SimpleNamespace(chunks=[state["model"]], optimizer=state["optimizer"])
        sync(module)
        seen = global_state(module)
        leave_no_groups()
        return seen

    uninterrupted = run("whole", 3, layout)
    run("stopped", 2, layout)
    assert_same(run("stopped", 3, layout), uninterrupted)
    assert_same(run("stopped", 3, other_layout), uninterrupted)  # It only loads, having no step left to take.
    assert not any(map(torch.equal, run("stopped", 4, other_layout).values(), uninterrupted.values()))
    return {key.partition(":")[0] for key in uninterrupted}


@pytest.mark.parametrize(
    ("ranks", "layout", "other_layout"),
    [(2, (1, 2), (2, 1)), pytest.param(4, (2, 2), (1, 4), marks=pytest.mark.slow)],
    ids=str,
)
def test_the_example_resumes_bit_for_bit_and_on_another_layout(tmp_path, ranks, layout, other_layout):
    # Its offloading patches torch for good, so it needs ranks of its own.
    fields = run_ranks(ranks, run_the_example, tmp_path, layout, other_layout)[0]
    assert fields == {"weight", "param", "exp_avg", "exp_avg_sq"}


@pytest.mark.slow
def test_the_manuals_commands_run_under_torchrun(tmp_path):
    outputs = run_as_in_the_manual("examples.loop_megatron_moe", tmp_path)
    assert [re.findall(r"step (\d+): loss", output) for output in outputs] == [list("1234"), list("5678")]
