import pytest

from lightning_ckpt.storage.local import abilities
from tests.support.mounts import mounted_bucket


@pytest.fixture
def mount(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(abilities, "_warned_of", set())  # A new mount may get the device number of an earlier one.
    with mounted_bucket(kind, tmp_path / "mount") as directory:
        yield directory
