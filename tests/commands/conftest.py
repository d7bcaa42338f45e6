import json

import pytest

from lightning_ckpt.commands.main import main


@pytest.fixture
def command(capsys):
    """Runs the command with --json, and again without it unless it exports. Gives the code, the data and the text."""

    def run(*arguments):
        capsys.readouterr()
        code = main([*map(str, arguments), "--json"])
        out, errors = capsys.readouterr()
        if arguments[0] == "export":
            return code, json.loads(out), errors
        assert main(list(map(str, arguments))) == code
        return code, json.loads(out), "".join(capsys.readouterr())

    return run
