"""The `lightning-ckpt` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Any

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.options import parse_size

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_ANY = "a checkpoint of either layout or a stock .ckpt file, as a path or a URL"


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command, as_json = options.pop("command"), options.pop("json")
    try:
        # Late, so that --help does not wait for torch.
        report = import_module(f"{__package__}.{command}").run(**options)
    except (CheckpointError, OSError) as error:
        message = " ".join(str(error).splitlines())
        if not isinstance(error, CheckpointError):
            message += ". Check the path, its permissions and the free space."
        print(f"lightning-ckpt: {message}", file=sys.stderr)
        _show(json.dumps({"error": message}) if as_json else "")
        return 2 if command == "diff" else 1  # as for diff(1), 1 is for a difference
    except KeyboardInterrupt:
        return 130
    _show(json.dumps(report.data, indent=1, allow_nan=False) if as_json else "\n".join(report.lines))
    if report.complaint:
        print(f"lightning-ckpt: {report.complaint}", file=sys.stderr)
    return int(report.fails or bool(report.complaint))


def _show(text: str) -> None:
    try:
        print(text, end="\n" if text else "", flush=True)
    except BrokenPipeError:  # as under `| head`. Python would complain again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-ckpt", description="Look into, check and convert checkpoints.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('lightning-ckpt')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, **paths: str) -> Any:
        own = commands.add_parser(name, help=summary, description=summary)
        for path, meaning in paths.items():
            own.add_argument(path, metavar=path.upper(), help=meaning)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        return own.add_argument

    add = command("inspect", "say what a checkpoint holds, or list a run's", path=f"{_ANY}; or a run's directory")
    add("--tensors", action="store_true", help="list every tensor")
    add("--quick", action="store_true", help="do not read the tensors to check them")

    add = command("verify", "check every checksum, and that the shards cover each tensor", path=_ANY)
    add("--finite", action="store_true", help="also look for NaN and Inf")

    command("diff", "say which tensors differ, and by how much", a=_ANY, b="another")

    add = command("export", "write a checkpoint in another format", path=_ANY, out="the path or URL to make")
    add("--to", required=True, choices=("hf", "ckpt", "dcp", "megatron"), help="the format")
    add("--overwrite", action="store_true", help="replace an earlier export at OUT")
    add("--key", help="hf, megatron: the checkpoint's key that holds the weights (default: state_dict, else model)")
    add("--strip-prefix", metavar="PREFIX", help="hf, megatron: take the weights under this prefix, and drop it")
    add("--dtype", type=_dtype, help="hf, megatron: cast floating-point weights to float32, bfloat16 or float16")
    add("--max-shard-size", type=_size, metavar="SIZE", help="hf: the most that one file may hold (default: 5GB)")
    return parser


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    if (name := _DTYPES.get(name, name)) not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_DTYPES.values())}")
    return name


def _size(text: str) -> int:
    if not (size := parse_size(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB or '500 MiB'")
    return size
