"""What a release promises for good: the public API, and that its checkpoints open."""

import inspect
import json
from pathlib import Path

import pytest
import torch

import lightning_ckpt
from lightning_ckpt.commands import main
from tests.fine_tuning.support import Tuned, fit, from_pretrained, logits
from tests.fixtures.make import loop_state, values_of_loop
from tests.support.compare import assert_same
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, Record, make_trainer

FIXTURES = Path(__file__).parent / "fixtures"
CHECKPOINTS = sorted(FIXTURES.glob("version_*/*.ckpt"))

# Add to these, and change nothing in them.
SIGNATURES = {
    "SafeCheckpointIO": "*, mode='auto', layout='auto', timeout=1800.0, max_host_memory=None, "
    "write_threads=1, **unknown",
    "SafeCheckpointIO.save_checkpoint": "self, checkpoint, path, storage_options=None",
    "SafeCheckpointIO.load_checkpoint": "self, path, map_location='cpu', weights_only=None",
    "SafeCheckpointIO.remove_checkpoint": "self, path",
    "SafeCheckpointIO.teardown": "self",
    "SafeCheckpointIO.wait": "self",
    "SafeCheckpointCallback": "*, exact_resume=True, io=None, log_costs=True, skip_frozen=False, "
    "initial_weights=None, export_to=None, **unknown",
    "Checkpointer": "*, mode='auto', layout='auto', timeout=1800.0, max_host_memory=None, write_threads=1, **unknown",
    "Checkpointer.save": "self, path, state",
    "Checkpointer.load": "self, path, state, *, strict=True, weights_only=None",
    "Checkpointer.remove": "self, path",
    "Checkpointer.wait": "self",
    "Checkpointer.close": "self",
    "attach": "fabric_or_trainer, *, io=None",
    "list_checkpoints": "directory",
    "load": "path, *, keys=None, map_location=None, weights_only=None",
    "load_from_checkpoint": "cls, path, **kwargs",
    "load_weights": "module, path, *, strip_prefix='', strict=True",
    "nemo.add_to_recipe": "recipe, **options",
    "register_adapter": "kind, *, dequantize, requantize=copy_values",
    "verify": "path",
}
COMMANDS = {
    "inspect": "path --json --tensors --quick",
    "verify": "path --json --finite",
    "diff": "a b --json",
    "export": "path out --json --to --overwrite --key --strip-prefix --dtype --max-shard-size --base --weights-only",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    function = lightning_ckpt
    for step in name.split("."):
        function = getattr(function, step)
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature(bare))
    for each in (each for each in bare if inspect.isfunction(each.default)):
        text = text.replace(repr(each.default), each.default.__name__)
    assert text == f"({SIGNATURES[name]})"


def test_nothing_else_is_public():
    errors = {"CheckpointError", "CorruptCheckpointError"}
    assert set(dir(lightning_ckpt)) == {name.partition(".")[0] for name in SIGNATURES} | errors
    assert lightning_ckpt.nemo.__all__ == ["add_to_recipe"]
    assert issubclass(lightning_ckpt.CorruptCheckpointError, lightning_ckpt.CheckpointError)
    assert issubclass(lightning_ckpt.CheckpointError, RuntimeError)
    for ours in (
        lightning_ckpt.SafeCheckpointIO(),
        lightning_ckpt.SafeCheckpointCallback(),
        lightning_ckpt.Checkpointer(),
    ):
        added = {name for name in set(dir(ours)) - set(dir(type(ours).__mro__[1])) if not name.startswith("_")}
        assert {f"{type(ours).__name__}.{name}" for name in added} <= SIGNATURES.keys()


def test_what_the_functions_return(tmp_path):
    model = torch.nn.Linear(2, 2)
    with lightning_ckpt.Checkpointer() as checkpointer:
        handle = checkpointer.save(tmp_path / "a.ckpt", {"model": model})
    assert {"path", "wait", "stall_seconds", "write_seconds"} <= set(dir(handle))
    (listed,) = lightning_ckpt.list_checkpoints(tmp_path)
    assert {"path", "step", "scores"} <= set(dir(listed))
    loaded = lightning_ckpt.load_weights(model, listed.path)
    assert (loaded.missing_keys, loaded.unexpected_keys, loaded.unset_keys) == ([], [], [])


def test_commands():
    (commands,) = (action.choices for action in main._parser()._actions if action.dest == "command")
    found = {
        name: [(*each.option_strings, each.dest)[0] for each in own._actions[1:]] for name, own in commands.items()
    }
    assert {name: " ".join(arguments) for name, arguments in found.items()} == COMMANDS


def resume(root, path):
    record = Record()
    make_trainer(root, record, epochs=2, plugins=[lightning_ckpt.SafeCheckpointIO()]).fit(Net(seed=1), ckpt_path=path)
    return record.start, len(record.losses)


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_what_a_release_wrote_opens_whole(tmp_path, capsys, path):
    expected = torch.load(path.with_suffix(".expected.pt"))
    lightning_ckpt.verify(path)
    assert_same(dict(lightning_ckpt.load(path)["state_dict"]), expected["weights"])
    assert_same(reuse_ranks(1, resume, tmp_path, path)[0], (expected, 2))
    assert main.main(["export", str(path), str(tmp_path / "one.ckpt"), "--to", "ckpt"]) == 0
    capsys.readouterr()
    main.main(["diff", str(path), str(tmp_path / "one.ckpt"), "--json"])
    result = json.loads(capsys.readouterr().out)
    # An export leaves out the tensors of the other ranks, and says so.
    lost = [key for key in result["only_in_a"] if not key.startswith("rank 1.")]
    assert (result["same"] > 0, result["different"], lost, result["only_in_b"]) == (True, {}, [], [])


def test_an_adapter_that_a_release_saved_without_its_base_still_resumes_and_merges(tmp_path):
    base, path = FIXTURES / "version_2/features/base", FIXTURES / "version_2/features/adapter.ckpt"
    expected = torch.load(path.with_suffix(".expected.pt"))
    assert_same(fit(tmp_path, Tuned(base, seed=1), epochs=2, resume=path, skip_frozen=True).start, expected["state"])
    assert main.main(["export", str(path), str(tmp_path / "hf"), "--to", "hf", "--base", str(base)]) == 0
    torch.testing.assert_close(logits(from_pretrained(tmp_path / "hf")), expected["logits"])


def load_loop(path):
    state = loop_state(seed=9)
    lightning_ckpt.Checkpointer().load(path, state)
    return values_of_loop(state)


def test_each_rank_of_a_loop_that_a_release_saved_gets_its_own_state():
    path = FIXTURES / "version_2/features/loop.ckpt"
    assert_same(reuse_ranks(2, load_loop, path), torch.load(path.with_suffix(".expected.pt")))


def test_each_version_has_both_layouts():
    from lightning_ckpt.formats import FORMAT_VERSION

    wanted = [f"version_{n}/{layout}.ckpt" for n in range(1, FORMAT_VERSION + 1) for layout in ("file", "shards")]
    assert [str(path.relative_to(FIXTURES)) for path in CHECKPOINTS] == wanted
