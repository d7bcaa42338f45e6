"""Installed away from the checkout, with none of the extras in sight."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.files import ROOT

PROGRAM = """
import sys
from pathlib import Path
for extra in ("megatron", "torchao", "transformers", "transformer_engine", "s3fs", "jsonargparse", "psutil"):
    sys.modules[extra] = None  # importing it now fails
import lightning as L, lightning_ckpt, torch
from lightning.pytorch.demos import BoringModel

home = Path(lightning_ckpt.__file__).parent
assert home.is_relative_to(sys.prefix) and (home / "py.typed").exists(), home
assert list(home.parent.glob("lightning_ckpt-*.dist-info/licenses/LICENSE"))
for steps, resume in ((2, None), (4, "last")):
    saver = L.pytorch.callbacks.ModelCheckpoint("run", every_n_train_steps=2, save_last=True)
    io = lightning_ckpt.SafeCheckpointIO(mode="spawn", layout="shards")
    trainer = L.Trainer(max_steps=steps, callbacks=[saver], plugins=[io], accelerator="cpu", logger=False)
    trainer.fit(BoringModel(), ckpt_path=resume)
assert trainer.ckpt_path.endswith("last.ckpt") and lightning_ckpt.load("run/last.ckpt")["global_step"] == 4
"""


def run(*command, cwd):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_saves_and_resumes(tmp_path, way):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "lightning_ckpt", source / "lightning_ckpt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(home := tmp_path / "venv")
    # It borrows torch and Lightning, and so needs no index. The checkout is installed by a hook, which does not follow.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = (home / "bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check")
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    if way == "wheel":
        run(*pip, "wheel", *offline, source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *arguments.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--ignore-installed", package, cwd=tmp_path)
    shutil.rmtree(source)
    run(home / "bin/python", "-c", PROGRAM, cwd=tmp_path)
    assert "is intact" in run(home / "bin/lightning-ckpt", "verify", Path("run/last.ckpt"), cwd=tmp_path)
