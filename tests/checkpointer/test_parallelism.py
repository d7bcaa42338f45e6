"""A plain loop resumes bit for bit under each kind of parallelism, and moves between them."""

import warnings

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lightning_ckpt
from lightning_ckpt import Checkpointer, CheckpointError
from tests.checkpointer.support import WIDTH, Loop, network, rank
from tests.support.compare import assert_same, whole
from tests.support.files import stored_tensors
from tests.support.ranks import reuse_ranks
from tests.support.sampling import one_of
from tests.support.training import world_size

slow = pytest.mark.slow


def stop_and_resume(path, kind, **options):
    reference = Loop(kind)
    losses = reference.train(5)
    saving = Loop(kind)
    saving.train(2)
    with Checkpointer(**options) as checkpointer, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lightning_ckpt")
        checkpointer.save(path, saving.with_rng)
        assert saving.train(3) == losses[2:]
        resumed = Loop(kind, seed=1)
        assert checkpointer.load(path, resumed.with_rng) == {}
    assert (resumed.train(3), resumed.state["step"]) == (losses[2:], 5)
    assert_same(resumed.weights(), reference.weights())


@pytest.mark.parametrize(
    ("kind", "ranks", "layout", "is_directory"),
    [
        ("plain", 1, "auto", False),
        ("plain", 2, "shards", True),
        ("ddp", 2, "auto", False),
        ("fsdp1", 2, "auto", True),
        ("fsdp2", 2, "auto", True),
        ("tp", 2, "auto", True),
        ("fp8 fsdp2", 2, "auto", True),
        *one_of(
            ("plain", 1, "shards", True),
            ("plain", 2, "auto", False),
            ("ddp", 2, "shards", True),
            ("ddp zero", 2, "auto", False),
            ("ddp zero", 2, "shards", True),
            ("fsdp1 flat", 2, "auto", True),
            ("fp8", 1, "auto", False),
        ),
        pytest.param("ddp compiled", 2, "auto", False, marks=slow),
        pytest.param("fsdp2 tp", 4, "auto", True, marks=slow),
    ],
)
def test_it_resumes_bit_for_bit_and_saving_changes_nothing(tmp_path, kind, ranks, layout, is_directory):
    reuse_ranks(ranks, stop_and_resume, path := tmp_path / "a.ckpt", kind, layout=layout)
    assert path.is_dir() == is_directory
    lightning_ckpt.verify(path)
    assert list(lightning_ckpt.load(path)["model"]) == list(network().state_dict())


@slow
@pytest.mark.parametrize("options", [{"mode": "spawn"}, {"mode": "sync"}, {"max_host_memory": 0}], ids=str)
def test_it_does_so_in_every_mode(tmp_path, options):
    reuse_ranks(2, stop_and_resume, tmp_path / "a.ckpt", "fsdp2", **options)


@slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_it_does_so_from_a_store(bucket, kind):
    reuse_ranks(2, stop_and_resume, bucket / "a.ckpt", kind)


def resume_from_the_start(path, kind):
    saving = Loop(kind)
    with Checkpointer() as checkpointer:
        checkpointer.save(path, saving.with_rng)
        losses = saving.train(2)
        checkpointer.load(path, saving.state)  # This also rolls back a loop that has trained.
    assert saving.train(2) == losses


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2", "fp8 fsdp2"])
def test_a_running_loop_goes_back_to_a_checkpoint_from_before_its_first_step(tmp_path, kind):
    reuse_ranks(2, resume_from_the_start, tmp_path / "a.ckpt", kind)


def train_and_save(path, kind, **options):
    loop = Loop(kind)
    loop.train(2)
    Checkpointer(**options).save(path, loop.state).wait()
    return loop.weights(), loop.moments(), loop.optimizer.param_groups[0]["lr"]


def load_and_train(path, kind):
    loop = Loop(kind, seed=1)
    Checkpointer().load(path, loop.state)
    loaded = loop.weights(), loop.moments(), loop.optimizer.param_groups[0]["lr"]
    loop.train(1)
    assert loop.state["step"] == 3
    return loaded


KINDS = [("plain", 1), ("ddp", 2), ("fsdp1", 2), ("fsdp2", 2), ("tp", 2), ("fp8 fsdp2", 2)]


@pytest.mark.sampled(at_least=4)
@pytest.mark.parametrize("target", [*KINDS, pytest.param(("fsdp2", 3), marks=slow)], ids=str)
@pytest.mark.parametrize("source", KINDS, ids=str)
def test_weights_and_moments_move_to_any_other_kind(tmp_path, source, target):
    saved = reuse_ranks(source[1], train_and_save, tmp_path / "a.ckpt", source[0])[0]
    for loaded in reuse_ranks(target[1], load_and_train, tmp_path / "a.ckpt", target[0]):
        assert_same(loaded, saved)


def test_ddp_shares_the_writing_of_shards(tmp_path):
    weights, moments, _ = reuse_ranks(2, train_and_save, tmp_path / "a.ckpt", "ddp", layout="shards")[0]
    sizes = [sum(t.nbytes for t in tensors.values()) for tensors in stored_tensors(tmp_path / "a.ckpt").values()]
    assert len(sizes) == 2
    assert sum(sizes) == sum(t.nbytes for tensors in (weights, *moments) for t in tensors.values())


def save_after_an_evaluation(path):
    def evaluate(loop):  # FSDP2 leaves the root's parameters gathered after it.
        with torch.no_grad():
            loop.model(torch.ones(1, WIDTH))

    saving = Loop("fsdp2")
    saving.train(2)
    evaluate(saving)
    Checkpointer().save(path, saving.with_rng).wait()
    losses = saving.train(2)
    for evaluates_first in (False, True):
        resumed = Loop("fsdp2", seed=1)
        if evaluates_first:
            evaluate(resumed)
        Checkpointer().load(path, resumed.with_rng)
        assert resumed.train(2) == losses


def test_fsdp2_may_have_left_its_parameters_gathered(tmp_path):
    reuse_ranks(2, save_after_an_evaluation, tmp_path / "a.ckpt")


class AppState:
    """This is how the tutorial of torch.distributed.checkpoint hands over a model and its optimizer."""

    def __init__(self, loop):
        self.model, self.optimizer = loop.model, loop.optimizer

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, saved):
        set_state_dict(self.model, self.optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"])


def move_an_app_state(path):
    saving, resumed = Loop("fsdp2"), Loop("tp", seed=1)
    saving.train(2)
    with Checkpointer() as checkpointer:
        checkpointer.save(path, {"app": AppState(saving)})
        checkpointer.load(path, {"app": AppState(resumed)})
    assert_same((resumed.weights(), resumed.moments()), (saving.weights(), saving.moments()))


def test_an_object_that_was_written_for_torchs_own_checkpoints_gets_its_present_sharding(tmp_path):
    reuse_ranks(2, move_an_app_state, tmp_path / "a.ckpt")


def resume_stages(path, layout):
    def stage(seed):
        layers = torch.nn.ModuleDict({str(2 * rank()): network(seed)[2 * rank()]})
        return {"model": layers, "optimizer": torch.optim.Adam(layers.parameters())}

    saved, loaded = stage(0), stage(1)
    sum(weight.sum() for weight in saved["model"].parameters()).backward()
    saved["optimizer"].step()
    with Checkpointer(layout=layout) as checkpointer:
        checkpointer.save(path, saved)
        checkpointer.load(path, loaded)
    for key in saved:
        assert_same(loaded[key].state_dict(), saved[key].state_dict())
    return dict(saved["model"].state_dict())


def sharded_stage(path, seed, stages, *, loads):
    """Each stage is one layer, which FSDP2 shards over that stage's ranks. Returns the weights and the moments."""
    mesh = init_device_mesh("cpu", (stages, world_size() // stages), mesh_dim_names=("stage", "data"))
    names = ["0", "2"] if stages == 1 else [str(2 * mesh["stage"].get_local_rank())]
    model = torch.nn.ModuleDict({name: fully_shard(network(seed)[int(name)], mesh=mesh["data"]) for name in names})
    state = {"model": model, "optimizer": (optimizer := torch.optim.Adam(model.parameters()))}
    if loads:
        Checkpointer().load(path, state)
    else:
        for weight in model.parameters():
            weight.grad = weight.detach() * 2
        optimizer.step()
        Checkpointer().save(path, state).wait()
    return {name: (whole(weight), whole(optimizer.state[weight])) for name, weight in model.named_parameters()}


@slow
@pytest.mark.parametrize(("ranks", "stages"), [(4, 2), (2, 2), (2, 1)])
def test_sharded_pipeline_stages_move_to_other_layouts(tmp_path, ranks, stages):
    saved = reuse_ranks(4, sharded_stage, tmp_path / "a.ckpt", 0, 2, loads=False)
    loaded = reuse_ranks(ranks, sharded_stage, tmp_path / "a.ckpt", 1, stages, loads=True)
    assert_same(loaded[0] | loaded[-1], saved[0] | saved[-1])


def test_pipeline_stages_return_to_their_ranks_and_join_on_one(tmp_path, layout):
    first, second = reuse_ranks(2, resume_stages, tmp_path / "a.ckpt", layout)
    Checkpointer().load(tmp_path / "a.ckpt", {"model": (model := network(1))})
    assert_same(dict(model.state_dict()), first | second)


def load_sharded_moments_into_a_whole_model(path, kind):
    saved = Loop(kind)
    saved.train(1)
    model = network(1)
    optimizer = torch.optim.Adam(list(model.parameters())[::-1])
    with Checkpointer() as checkpointer:
        checkpointer.save(path, saved.state)
        checkpointer.load(path, {"model": model, "optimizer": optimizer})
        assert_same([optimizer.state[parameter] for parameter in model.parameters()], saved.moments())

        with pytest.warns(UserWarning, match="is matched by position"):
            checkpointer.load(path, {"optimizer": torch.optim.Adam(model.parameters())})
        head = torch.nn.Linear(WIDTH, 1)
        with_head = torch.optim.Adam([*model.parameters(), *head.parameters()])
        with pytest.warns(UserWarning, match="an optimizer starts afresh"):
            checkpointer.load(path, {"model": model, "head": head, "optimizer": with_head}, strict=False)

        first, *others = model.parameters()
        split = torch.optim.Adam([{"params": [first], "weight_decay": 0.5}, {"params": others}])
        with pytest.raises(CheckpointError, match=r"joins the group of '0\.weight' with another group"):
            checkpointer.load(path, {"model": model, "optimizer": split})
        checkpointer.load(path, {"model": model, "optimizer": split}, strict=False)
        assert (split.param_groups[0]["weight_decay"], len(split.state)) == (0.5, 1 + len(others))

        model.append(extra := torch.nn.Linear(WIDTH, WIDTH))
        of_other_layers = torch.optim.Adam([*model[0].parameters(), *extra.parameters()])
        checkpointer.load(path, {"model": model, "optimizer": of_other_layers}, strict=False)
        assert list(map(id, of_other_layers.state)) == list(map(id, model[0].parameters()))


@pytest.mark.parametrize("kind", one_of("fsdp2", "fsdp1"))
def test_a_whole_model_takes_sharded_optimizer_state_by_name_and_not_by_position(tmp_path, kind):
    reuse_ranks(2, load_sharded_moments_into_a_whole_model, tmp_path / "a.ckpt", kind)
