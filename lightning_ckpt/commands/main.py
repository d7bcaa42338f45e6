"""The `lightning-ckpt` command."""

import argparse
import sys
from collections.abc import Sequence

from lightning_ckpt.errors import CheckpointError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-ckpt", description="Work with Lightning checkpoints.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check every checksum, and that the shards cover each tensor"
    commands.add_parser("verify", help=summary, description=summary).add_argument("path", help="a .ckpt of any layout")
    path = parser.parse_args(arguments).path

    from lightning_ckpt.engine.restore import verify  # late, so that --help does not wait for torch

    try:
        verify(path)
    except (CheckpointError, OSError) as error:
        print(f"lightning-ckpt: {error}", file=sys.stderr)
        return 1
    print(f"{path} is intact.")
    return 0
