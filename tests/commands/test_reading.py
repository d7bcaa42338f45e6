"""`inspect`, `verify` and `diff`."""

import os
import pickle
import pty
import subprocess
import sys

import pytest
import torch

from lightning_ckpt.commands.main import main
from tests.plugin.test_trainer import fit
from tests.support.files import ROOT, damage, flip_bit_in, run_python, save
from tests.support.ranks import reuse_ranks, run_ranks

WEIGHT = torch.arange(24.0).view(4, 6)


@pytest.fixture(params=["file", "shards", "stock", "file in a store", "shards in a store"])
def store(request, tmp_path):
    """Saves a state under a name, in each of the ways that the commands read."""
    kind = request.param.split()[0]
    root = request.getfixturevalue("bucket") if "store" in request.param else tmp_path

    def put(state, name="a.ckpt"):
        torch.save(state, root / name) if kind == "stock" else save(state, root / name, layout=kind)
        return root / name

    put.kind = kind
    return put


class Settings:
    def __init__(self):
        self.scale = torch.full((9,), 2.0)


def state(**weights):
    weights = {"a": WEIGHT, "tied": WEIGHT.detach(), "half": torch.ones(5, dtype=torch.bfloat16), **weights}
    optimizer = {"state": {0: {"exp_avg": WEIGHT / 2}}, "param_groups": [{"params": [0]}]}
    scores = {"best": {"kth_value": torch.tensor(float("inf"))}}
    rest = {"callbacks": scores, "hyper_parameters": {"settings": Settings()}, "global_step": 7, "epoch": 1}
    return {"state_dict": weights, "optimizer_states": [optimizer], **rest}


def test_inspect_says_what_is_there(store, command):
    code, data, text = command("inspect", store(state()), "--tensors")
    layout = "shards" if store.kind == "shards" else "file"
    assert (code, data["step"], data["epoch"], data["layout"], data["health"]) == (0, 7, 1, layout, "intact")
    sizes = {name: part["bytes"] for name, part in data["parts"].items()}
    assert sizes == {"weights": 106, "optimizer": 96, "callbacks": 4, "hyper_parameters": 36}
    assert (data["dtypes"], data["quantized"]) == ({"float32": 232, "bfloat16": 10}, {})
    assert [data["tensors"][1][field] for field in ("key", "shape", "same_as")] == [
        "state_dict.tied",
        [4, 6],
        "state_dict.a",
    ]
    assert "tied to state_dict.a" in text
    assert "hyper_parameters.settings.scale" in text


@pytest.mark.sampled(at_least=1)
def test_verify_finds_nan_and_inf_but_not_in_a_score(store, command):
    assert command("verify", path := store(state()))[::2] == (0, f"{path} is intact.\n")
    assert command("verify", path, "--finite")[0] == 0
    bad = {
        "b": torch.tensor([1, float("nan"), float("inf"), -float("inf")]),
        "fp8": torch.tensor([float("nan")]).to(torch.float8_e4m3fn),
    }
    code, data, text = command("verify", store(state(**bad), "b.ckpt"), "--finite")
    assert (code, data["not_finite"]) == (
        1,
        {"state_dict.b": {"nan": 1, "inf": 2}, "state_dict.fp8": {"nan": 1, "inf": 0}},
    )
    assert "state_dict.b: 1 NaN, 2 Inf" in text


def test_diff_says_what_differs_and_by_how_much(store, command, tmp_path):
    views = {"turned": WEIGHT.T, "slice": WEIGHT[1:3, ::2], "nan": torch.tensor(float("nan")), "none": torch.ones(0, 2)}
    first = store(state(**views))
    copies = {name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()}
    assert command("diff", first, save(state(**copies), tmp_path / "same.ckpt", layout="shards"))[0] == 0
    changed = state(
        **copies | {"slice": torch.ones(1), "new": torch.ones(1), "half": torch.ones(5), "a": WEIGHT.clone()}
    )
    changed["state_dict"]["a"][0, :2] += torch.tensor([3, -4])
    code, data, text = command("diff", first, save(changed, tmp_path / "b.ckpt"))
    assert (code, data["only_in_a"], data["only_in_b"]) == (1, [], ["state_dict.new"])
    relative = pytest.approx(5 / WEIGHT.norm().item())
    assert data["different"] == {
        "state_dict.a": {"count": 2, "of": 24, "largest": 4, "relative": relative, "not_finite": 0},
        "state_dict.half": {
            "count": 0,
            "of": 5,
            "largest": 0,
            "relative": 0,
            "not_finite": 0,
            "dtypes": ["bfloat16", "float32"],
        },
        "state_dict.slice": {"shapes": [[2, 3], [1]]},
    }
    assert "2 of 24" in text


def test_diff_sees_through_layouts_world_sizes_and_the_keys_of_optimizers(tmp_path, command):
    reuse_ranks(2, fit, tmp_path / "ddp", "ddp")
    run_ranks(3, resave, tmp_path / "ddp/1.ckpt", sharded := tmp_path / "fsdp2.ckpt")
    assert [command("inspect", path)[1]["world_size"] for path in (tmp_path / "ddp/1.ckpt", sharded)] == [2, 3]
    _, data, _ = command("diff", tmp_path / "ddp/1.ckpt", sharded)
    assert (data["same"], data["different"], data["only_in_b"]) == (35, {}, [])
    _, data, _ = command("diff", sharded, tmp_path / "ddp/0.ckpt")
    assert data["different"]["optimizer_states.0.state.layers.0.weight.exp_avg"]["count"] == 30


def resave(source, target):
    import lightning_ckpt
    from tests.support.training import Net, make_strategy, make_trainer

    trainer = make_trainer(target.parent, strategy=make_strategy("fsdp2"), enable_checkpointing=False)
    lightning_ckpt.attach(trainer)
    trainer.fit(Net(), ckpt_path=source)
    trainer.save_checkpoint(target)


def test_inspect_names_the_quantized_tensors(tmp_path, command, layout):
    weight = pytest.importorskip("torchao.quantization").to_nf4(torch.randn(128, 128))
    save({"state_dict": {"w": weight}}, tmp_path / "a.ckpt", layout=layout)
    _, data, text = command("inspect", tmp_path / "a.ckpt")
    assert (data["quantized"], "NF4Tensor in 1" in text) == ({"state_dict.w": "NF4Tensor"}, True)
    torch.save({"state_dict": {"w": weight}}, tmp_path / "stock.ckpt")
    assert set(command("inspect", tmp_path / "stock.ckpt")[1]["quantized"].values()) == {"NF4Tensor"}


def test_a_runs_directory_gets_a_table(tmp_path, command):
    run = tmp_path / "version_0/checkpoints"
    for step, layout in enumerate(("file", "shards", "shards")):
        save({**state(), "global_step": step}, run / f"{step}.ckpt", layout=layout)
    assert command("inspect", tmp_path)[0] == 0
    damage(run / "1.ckpt")
    (run / "last.ckpt").symlink_to("gone.ckpt")
    (run / "deepspeed.ckpt/checkpoint").mkdir(parents=True)
    code, data, text = command("inspect", tmp_path)
    rows = {row["path"].rpartition("/")[2]: (row["step"], row["health"]) for row in data["checkpoints"]}
    assert rows == {
        "0.ckpt": (0, "intact"),
        "1.ckpt": (1, "damaged"),
        "2.ckpt": (2, "intact"),
        "last.ckpt": (None, "damaged"),
        "deepspeed.ckpt": (None, "unchecked"),
    }
    assert (code, "2 of 5 checkpoints are damaged" in text, "version_0/checkpoints/2.ckpt" in text) == (1, True, True)


@pytest.mark.slow
def test_a_run_in_a_store_gets_one_too(bucket, command):
    for step in range(5):
        save({"global_step": step}, bucket / f"run/{step}.ckpt", layout=("file", "shards")[step % 2])
    assert [row["step"] for row in command("inspect", bucket / "run")[1]["checkpoints"]] == list(range(5))


@pytest.mark.parametrize("name", ["a.ckpt", "none.ckpt", "notes.txt", "empty"])
@pytest.mark.parametrize("arguments", ["inspect {}", "verify {}", "diff {} {}", "export {} {out} --to ckpt"])
def test_a_fault_is_one_line_and_an_exit_code(tmp_path, capsys, layout, arguments, name):
    path = save(state(), tmp_path / "a.ckpt", layout=layout)
    flip_bit_in(next(path.glob("*/weights*")) if path.is_dir() else path, WEIGHT)
    (tmp_path / "notes.txt").write_text("no checkpoint")
    (tmp_path / "empty").mkdir()
    capsys.readouterr()
    path = tmp_path / name
    assert main(arguments.format(path, path, out=tmp_path / "out").split()) == (2 if "diff" in arguments else 1)
    out, errors = capsys.readouterr()
    (line,) = errors.splitlines()
    assert (out, str(path) in line, "mismatch in 'a'" in line) == ("", True, name == "a.ckpt")
    assert len(os.listdir(tmp_path)) == 3


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


EVERY_COMMAND = """
import sys, torch
from importlib.metadata import entry_points
for name in ("lightning", "pytorch_lightning", "tests", "torchao", "transformers"):
    sys.modules[name] = None  # importing it now fails
(command,) = entry_points(group="console_scripts", name="lightning-ckpt")
for path in sys.argv[1:]:
    exports = [["export", path, f"{path}.{to}", "--to", to] for to in ("hf", "ckpt", "dcp", "megatron")]
    for arguments in (["inspect", path], ["verify", path, "--finite"], ["diff", path, path], *exports):
        assert command.load()(arguments) == 0, arguments
"""


def test_the_commands_need_no_lightning_and_run_nothing_that_a_checkpoint_names(tmp_path):
    trapped = {**state(), "trap": Trap(tmp_path / "sprung")}
    paths = [save(trapped, tmp_path / f"{layout}.ckpt", layout=layout) for layout in ("file", "shards")]
    run_python("-c", EVERY_COMMAND, *paths)
    assert not (tmp_path / "sprung").exists()
    pickle.loads(pickle.dumps(trapped["trap"]))
    assert (tmp_path / "sprung").exists()


def test_progress_shows_on_a_terminal_and_nowhere_else(tmp_path, capsys, monkeypatch):
    path = save(state(), tmp_path / "a.ckpt")
    capsys.readouterr()
    assert (main(["verify", str(path)]), capsys.readouterr().err) == (0, "")
    screen, terminal = pty.openpty()
    termios = pytest.importorskip("termios")
    termios.tcsetwinsize(terminal, (24, 80))
    with open(terminal, "w") as errors, open(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stderr", errors)
        main(["verify", str(path)])
        monkeypatch.undo()
        assert b"verifying:   0%" in shown.read(4096)


def test_help_does_not_wait_for_torch():
    program = "import sys; sys.modules['torch'] = None; from lightning_ckpt.commands.main import main; main(['--help'])"
    assert "export" in subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout
