import pytest

from tests.support.files import run_python


@pytest.mark.slow
def test_the_demo_survives_its_kill():
    output = run_python("-m", "examples.demo").stdout
    assert "MB, unfinished)" in output
    assert "Left on disk: step=3.ckpt" in output
    assert output.endswith("equal the uninterrupted ones bit for bit.\n")
