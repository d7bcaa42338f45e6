"""What a state may hold, what each rank gets back of it, and what is refused."""

import random
import warnings

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DistributedSampler

import lightning_ckpt
from lightning_ckpt import Checkpointer, CheckpointError
from lightning_ckpt.commands.main import main
from tests.checkpointer.support import Loop, network, rank
from tests.support.compare import assert_same, whole
from tests.support.ranks import reuse_ranks


def nested_state(seed):
    heads = [network(seed), network(seed + 1)]
    temperature = nn.Parameter(torch.full((2,), float(seed)))
    optimizer = torch.optim.Adam([*heads[0].parameters(), *heads[1].parameters(), temperature])
    return {
        "nets": {"heads": heads, "temperature": temperature, "seen": seed},
        "training": (optimizer, torch.amp.GradScaler("cpu", init_scale=2.0 + seed), None),
        "streams": [torch.Generator().manual_seed(seed), [seed]],
        "history": {"losses": [seed] * seed, "best": torch.tensor(seed)},
        7: f"seed {seed}",
    }


def values_of(state):
    (optimizer, scaler, _), nets = state["training"], state["nets"]
    return [
        [dict(head.state_dict()) for head in nets["heads"]],
        [nets["temperature"].detach(), nets["seen"], optimizer.state_dict(), scaler.state_dict()],
        [state["streams"][0].get_state(), state["streams"][1], state["history"], state[7]],
    ]


def test_live_objects_in_dicts_and_lists_are_loaded_in_place(tmp_path, layout):
    saved, loaded = nested_state(1), nested_state(5)
    optimizer, nets, temperature = saved["training"][0], loaded["nets"], loaded["nets"]["temperature"]
    sum(weight.square().sum() for weight in optimizer.param_groups[0]["params"]).backward()
    optimizer.step()
    with Checkpointer(layout=layout) as checkpointer:
        checkpointer.save(tmp_path / "a.ckpt", saved)
        assert checkpointer.load(tmp_path / "a.ckpt", loaded) == {}
    assert_same(values_of(loaded), values_of(saved))
    assert (loaded["nets"] is nets, nets["temperature"] is temperature) == (True, True)
    lightning_ckpt.load_weights(head := network(9), tmp_path / "a.ckpt", strip_prefix="nets.heads.1")
    assert_same(dict(head.state_dict()), values_of(saved)[0][1])


def test_a_file_opens_with_torch_load(tmp_path):
    loop = Loop()
    loop.train(1)
    Checkpointer().save(tmp_path / "a.pt", loop.state).wait()
    expected = {key: value if key == "step" else value.state_dict() for key, value in loop.state.items()}
    assert_same(torch.load(tmp_path / "a.pt"), expected)
    assert [(found.path, found.step) for found in lightning_ckpt.list_checkpoints(tmp_path)] == [
        (f"{tmp_path}/a.pt", 1)
    ]


def test_what_torch_save_wrote_loads(tmp_path):
    saved, loaded = Loop(), Loop(seed=1)
    saved.train(1)
    torch.save({"model": saved.model.state_dict(), "optimizer": saved.optimizer.state_dict()}, tmp_path / "a.pt")
    Checkpointer().load(tmp_path / "a.pt", {"model": loaded.model, "optimizer": loaded.optimizer})
    assert_same((loaded.weights(), loaded.moments()), (saved.weights(), saved.moments()))


def test_a_generator_takes_the_state_that_torch_save_wrote(tmp_path):
    saved, loaded = torch.Generator().manual_seed(1), torch.Generator()
    torch.save({"rng": saved.get_state()}, tmp_path / "a.pt")
    Checkpointer().load(tmp_path / "a.pt", {"rng": loaded})
    assert_same(loaded.get_state(), saved.get_state())


def test_a_load_that_leaves_the_whole_model_unchanged_says_so(tmp_path):
    checkpointer, path = Checkpointer(), tmp_path / "a.ckpt"
    checkpointer.save(path, {"model": network()})
    with pytest.warns(UserWarning, match="'model' is a module's state dict"):
        checkpointer.load(path, {"model": network(1).state_dict()})
    with pytest.warns(UserWarning, match="'model' is unchanged.* such as '0.weight'.* such as 'net.0.weight'"):
        checkpointer.load(path, {"model": nn.ModuleDict({"net": network(1)})}, strict=False)


def load_nested_state_dicts(root, kind):
    saved = Loop(kind)
    saved.train(1)
    weights = whole(saved.model.state_dict())  # Under DDP, these names start with "module.".
    if rank() == 0:
        torch.save({"nets": [{"model": weights, "step": 1, "note": "kept"}]}, root / "torch.pt")
    dcp.save({"nets": [{"model": saved.model.state_dict(), "step": 1, "note": "kept"}]}, checkpoint_id=root / "dcp")
    for name in ("torch.pt", "dcp"):
        loaded = Loop(kind, seed=1)
        state = {"nets": [{"model": loaded.model, "step": 0}]}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(lightning_ckpt|sharded)")
            assert Checkpointer().load(root / name, state) == {"nets.0.note": "kept"}
        assert_same((loaded.weights(), state["nets"][0]["step"]), (saved.weights(), 1))


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_nested_state_dicts_from_torch_save_and_dcp_load_into_the_same_nesting(tmp_path, kind):
    reuse_ranks(2, load_nested_state_dicts, tmp_path, kind)


def test_a_load_returns_what_is_not_asked_for_and_names_what_is_missing(tmp_path):
    checkpointer, path = Checkpointer(), tmp_path / "a.ckpt"
    checkpointer.save(path, {"model": network(), "step": 3, "note": "kept"})
    state = {"model": network(1), "step": 0, "epoch": 4}
    with pytest.raises(KeyError, match=r"lacks \['epoch'\].*strict=False"):
        checkpointer.load(path, state)
    assert state["step"] == 0
    assert checkpointer.load(path, state, strict=False) == {"note": "kept"}
    assert (state["step"], state["epoch"]) == (3, 4)
    with pytest.raises(CheckpointError, match=r"(?s)does not fit the model.*2\.weight.*strict=False"):
        checkpointer.load(path, {"model": network()[:1]})


def make_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = list(range(40))
    return StatefulDataLoader(rows, batch_size=2, sampler=DistributedSampler(rows, 2, rank(), shuffle=True))


def resume_own_values(path, kind, layout):
    loader = make_loader()
    batches = iter(loader)
    for _ in range(2 + rank()):
        next(batches)
    own = {"tokens": 10 * rank(), "queue": [torch.tensor(rank())] * rank(), f"stage {rank()}": "here"}
    own |= {"python": random.Random(rank()).getstate(), "best": None if rank() else torch.ones(1)}
    with Checkpointer(layout=layout) as checkpointer:
        checkpointer.save(path, {"model": Loop(kind).model, "loader": loader, **own})
        expected = [batch.tolist() for batch in batches]
        for others in ({"model": Loop(kind, seed=1).model}, {}):  # A loop may load its loader without its model.
            state = {**others, "loader": make_loader(), **dict.fromkeys(own, "unset")}
            checkpointer.load(path, state)
            assert [batch.tolist() for batch in state["loader"]] == expected
            assert_same({key: state[key] for key in own}, own)
    return len(expected)


@pytest.mark.parametrize(("kind", "layout"), [("ddp", "file"), ("fsdp2", "shards")])
def test_loaders_and_plain_values_return_to_their_own_rank(tmp_path, kind, layout):
    pytest.importorskip("torchdata")
    assert reuse_ranks(2, resume_own_values, tmp_path / "a.ckpt", kind, layout) == [8, 7]


def save_positions(path, kind, layout, differs):
    state = {"model": Loop(kind).model, "step": 3, "position": 5 + (rank() if differs else 0)}
    Checkpointer(layout=layout).save(path, state).wait()


def load_position(path, kind):
    state = {"model": Loop(kind, seed=1).model, "step": 0, "position": 0}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Checkpointer().load(path, state)
    return state["position"], [str(each.message) for each in caught if "lightning_ckpt" in str(each.message)]


@pytest.mark.parametrize(
    ("source", "target"), [(("ddp", "file"), (1, "plain")), (("fsdp2", "shards"), (2, "tp"))], ids=str
)
def test_on_another_layout_all_get_rank_zeros_values_and_one_warning_names_them(tmp_path, source, target):
    reuse_ranks(2, save_positions, path := tmp_path / "a.ckpt", *source, differs=True)
    (position, (warning,)), *others = reuse_ranks(target[0], load_position, path, target[1])
    assert (position, others) == (5, [(5, [])] * len(others))
    assert f"{path}, 'position' differed by rank" in warning


def test_values_that_are_equal_on_all_ranks_are_stored_once_and_bring_no_warning(tmp_path):
    reuse_ranks(2, save_positions, path := tmp_path / "a.ckpt", "ddp", "file", differs=False)
    assert list(torch.load(path)) == ["model", "step", "position"]
    assert reuse_ranks(1, load_position, path, "plain") == [(5, [])]


def test_the_commands_take_a_checkpoint_with_the_ranks_own_values(tmp_path):
    reuse_ranks(2, save_positions, path := tmp_path / "a.ckpt", "ddp", "shards", differs=True)
    assert main(["inspect", str(path)]) == main(["export", str(path), f"{tmp_path}/one.ckpt", "--to", "ckpt"]) == 0
    assert main(["diff", str(path), f"{tmp_path}/one.ckpt"]) == 0
    assert reuse_ranks(2, load_position, tmp_path / "one.ckpt", "ddp") == [(5, []), (6, [])]


def resume_numpys_state(path):
    saved, state = numpy.random.RandomState(rank()).get_state(), {"numpy": None}
    with Checkpointer() as checkpointer:
        checkpointer.save(path, {"numpy": saved})
        with pytest.raises(Exception, match="weights_only"):
            checkpointer.load(path, state)
        checkpointer.load(path, state, weights_only=False)
    assert numpy.array_equal(state["numpy"][1], saved[1])


def test_other_classes_load_only_without_weights_only(tmp_path):
    reuse_ranks(2, resume_numpys_state, tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        (nn.Linear(1, 1), TypeError, "The state is a Linear. Give a dict"),
        ({"a": {"b": nn.Linear(1, 1)}, "a.b": 1}, CheckpointError, "would both be saved as 'a.b'"),
        ({"pair": (nn.Linear(1, 1), 3)}, CheckpointError, "'pair.1' lies in a tuple"),
        ({"schedule": lambda step: 1}, CheckpointError, "pickle"),
    ],
    ids=["no dict", "one key twice", "tuple", "lambda"],
)
def test_a_state_that_cannot_be_saved_is_refused_at_once(tmp_path, state, error, message):
    with pytest.raises(error, match=message):
        Checkpointer().save(tmp_path / "a.ckpt", state)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_cannot_be_loaded_is_refused_by_name(tmp_path):
    checkpointer, path = Checkpointer(), tmp_path / "a.pt"
    with pytest.raises(FileNotFoundError, match=r"a\.pt"):
        checkpointer.load(path, {})
    torch.save([1], path)
    with pytest.raises(CheckpointError, match=r"a\.pt holds a list, and no dict"):
        checkpointer.load(path, {})
    torch.save(network().state_dict(), path)
    with pytest.raises(KeyError, match=r"lacks \['model'\].*'0\.weight'.*lightning_ckpt\.load_weights"):
        checkpointer.load(path, {"model": network()})
    torch.save({"optimizer": Loop().optimizer.state_dict()}, path)
    with pytest.raises(CheckpointError, match=r"a\.pt does not fit the optimizer 'optimizer'.*parameter group"):
        checkpointer.load(path, {"optimizer": torch.optim.Adam(network()[0].parameters())})
    torch.save({"model": 3, "scale": torch.ones(1)}, path)
    with pytest.raises(CheckpointError, match=r"'model' in .*a\.pt is no state dict"):
        checkpointer.load(path, {"model": network()})
    with pytest.raises(CheckpointError, match=r"'scale' is no tensor of shape \[2\]"):
        checkpointer.load(path, {"scale": nn.Parameter(torch.ones(2))})


def test_options_are_checked():
    with pytest.raises(TypeError, match=r"Checkpointer has no option 'keep'\. Its options are mode, layout"):
        Checkpointer(keep=2)
    with pytest.raises(ValueError, match=r"Checkpointer\(timeout='soon'\) is not valid"):
        Checkpointer(timeout="soon")
