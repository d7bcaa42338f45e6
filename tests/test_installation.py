"""Installed away from the checkout, with none of the extras in sight."""

import shutil
import subprocess
import tomllib
import venv
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.files import ROOT

PROGRAM = """
import sys
from pathlib import Path
from importlib.util import find_spec
assert not any(map(find_spec, ("megatron", "torchao", "transformers", "s3fs", "jsonargparse")))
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


def entries_of(requirements, seen, extras=()):
    """What these distributions, and all that they need, have put into site-packages."""
    for wanted in map(Requirement, requirements):
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and (key := (wanted.name, *wanted.extras)) not in seen:
            seen.add(key)
            found = metadata.distribution(wanted.name)
            yield from map(found.locate_file, {file.parts[0] for file in found.files} - {"..", "__pycache__"})
            yield from entries_of(found.requires or (), seen, wanted.extras)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_saves_and_resumes(tmp_path, way):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "lightning_ckpt", source / "lightning_ckpt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(home := tmp_path / "venv")
    # So that it needs no index, it borrows what the package declares, and nothing else.
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for entry in entries_of([*declared, "pip", "setuptools"], set()):
        with suppress(FileExistsError):
            (next(home.glob("lib/*/site-packages")) / entry.name).symlink_to(entry)
    pip = (home / "bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check")
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    if way == "wheel":
        run(*pip, "wheel", *offline, source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *arguments.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, package, cwd=tmp_path)
    shutil.rmtree(source)
    run(home / "bin/python", "-c", PROGRAM, cwd=tmp_path)
    assert "is intact" in run(home / "bin/lightning-ckpt", "verify", Path("run/last.ckpt"), cwd=tmp_path)
