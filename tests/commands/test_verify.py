import pytest
import torch

from lightning_ckpt.commands.main import main
from tests.support.files import flip_bit_in, run_python, save

WEIGHT = torch.arange(8.0)


def test_an_intact_checkpoint_is_verified_without_lightning_or_unpickling(tmp_path, layout):
    path = save({"weight": WEIGHT}, tmp_path / "a.ckpt", layout=layout)
    program = """
import sys, pickle, torch
from importlib.metadata import entry_points
sys.modules["lightning"] = torch.load = pickle.load = pickle.loads = None
(command,) = entry_points(group="console_scripts", name="lightning-ckpt")
sys.exit(command.load()())
"""
    assert run_python("-c", program, "verify", path).stdout == f"{path} is intact.\n"


@pytest.mark.parametrize(("name", "expected"), [("a.ckpt", "mismatch in 'weight'"), ("b.ckpt", "not found")])
def test_a_fault_is_one_line_and_an_exit_code(tmp_path, capsys, name, expected):
    flip_bit_in(save({"weight": WEIGHT}, tmp_path / "a.ckpt"), WEIGHT)
    capsys.readouterr()
    assert main(["verify", str(tmp_path / name)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
