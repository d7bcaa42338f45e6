"""Parses the arguments of the `lightning-ckpt` command, runs the subcommand, and prints its report."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module, metadata

from lightning_ckpt.errors import CheckpointError, check_platform
from lightning_ckpt.options import parse_size

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}  # Torch's names, by short name.
_ANY_CHECKPOINT = "a checkpoint, a safetensors file or a Hugging Face directory, as a path or a URL"


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, or else with those of the process, and returns the exit code.

    The code is 0 for success, 1 for an error or a fault that was found, and 130 after Ctrl-C. As with diff(1), the
    `diff` subcommand gives 1 for a difference and 2 for an error. Arguments that are not valid exit with code 2.
    """
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    as_json = options.pop("json")
    try:
        check_platform()
        # This and the subcommand are imported only now, so that --help does not wait for torch.
        from lightning_ckpt.engine.verification import again_if_replaced

        report = again_if_replaced(partial(import_module(f"{__package__}.{command}").run, **options))
    except (CheckpointError, OSError, ImportError) as error:
        message = " ".join(str(error).splitlines())
        if isinstance(error, OSError) and not isinstance(error, CheckpointError):
            message += ". Check the path, its permissions and the free space."
        print(f"lightning-ckpt: {printable(message)}", file=sys.stderr)
        _show(json.dumps({"error": message}) if as_json else "")
        return 2 if command == "diff" else 1
    except KeyboardInterrupt:
        return 130

    if as_json:
        _show(json.dumps(report.data, indent=1, allow_nan=False))
    else:
        _show("\n".join(map(printable, report.lines)))
    if report.complaint:
        print(f"lightning-ckpt: {printable(report.complaint)}", file=sys.stderr)
    return 1 if report.fails or report.complaint else 0


def printable(text: str) -> str:
    """Escapes control characters, with which a name in a checkpoint could forge a line or control the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _show(text: str) -> None:
    """Prints to stdout. It is no error if the reader has gone, as under `| head`."""
    try:
        print(text, end="\n" if text else "", flush=True)
    except BrokenPipeError:
        # Python flushes stdout again on its way out, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    """Builds the parser. Each argument except --json goes to the subcommand's `run` as a keyword of the same name."""
    parser = argparse.ArgumentParser(prog="lightning-ckpt", description="Inspect, check and convert checkpoints.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('lightning-ckpt')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str, **help_by_path: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        for path, path_help in help_by_path.items():
            subparser.add_argument(path, metavar=path.upper(), help=path_help)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        return subparser

    inspect = add_command(
        "inspect",
        "say what a checkpoint holds, or list the checkpoints of a run",
        path=f"{_ANY_CHECKPOINT}; or a run's directory",
    )
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")
    inspect.add_argument("--quick", action="store_true", help="skip verifying the checksums, which reads every tensor")

    verify = add_command("verify", "check every checksum, and that the shards cover each tensor", path=_ANY_CHECKPOINT)
    verify.add_argument("--finite", action="store_true", help="also look for NaN and Inf")

    add_command(
        "diff", "say which tensors differ, and by how much", a=_ANY_CHECKPOINT, b="the checkpoint to compare it with"
    )

    export = add_command(
        "export", "write a checkpoint in another format", path=_ANY_CHECKPOINT, out="the path or URL to create"
    )
    export.add_argument("--to", required=True, choices=("hf", "peft", "ckpt", "dcp", "megatron"), help="the format")
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export at OUT")
    export.add_argument(
        "--key",
        help="hf, peft, megatron: the checkpoint's key that holds the weights (default: state_dict, else model)",
    )
    export.add_argument(
        "--strip-prefix",
        metavar="PREFIX",
        help="hf, peft, megatron: take only the weights whose names have this prefix, and drop the prefix",
    )
    export.add_argument(
        "--dtype",
        type=_dtype,
        help="hf, peft, megatron: cast floating-point weights to float32, bfloat16, float16 or float64",
    )
    export.add_argument(
        "--max-shard-size", type=_size, metavar="SIZE", help="hf: the largest size of a weights file (default: 5GB)"
    )
    export.add_argument("--base", help="the pretrained weights, if the checkpoint was saved with skip_frozen")
    export.add_argument(
        "--weights-only",
        action="store_true",
        default=None,
        help="ckpt: drop the state of the optimizers, the schedulers and the callbacks",
    )
    return parser


def _dtype(text: str) -> str:
    """Parses --dtype into torch's name for it. It returns a name, since torch has not been imported yet."""
    name = text.lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_DTYPES.values())}")
    return name


def _size(text: str) -> int:
    """Parses --max-shard-size into bytes."""
    size = parse_size(text)
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB or '500 MiB'")
    return size
