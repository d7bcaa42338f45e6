"""Reads a file of the plugin's run beside that of the stock run, and removes the differences that are by design.

docs/programs.md lists them. Any other is a fault.
"""

import io
from collections.abc import Mapping

import torch

import lightning_ckpt
from tests.differential.differences import differences
from tests.differential.outputs import read_checkpoint

GATHERING_STRATEGIES = ["gathered", "fsdp1 full"]
_OUR_KEYS = "lightning_ckpt_"


def comparable_contents(program, our_path, stock_path):
    """Returns what the two files hold, in forms that must be equal bit for bit."""
    paths = (our_path, stock_path)
    if any(path.is_symlink() for path in paths):
        return [{"link to": path.is_symlink() and str(path.readlink())} for path in paths]
    if our_path.suffix == ".pt":
        return [torch.load(path, weights_only=False) for path in paths]
    if our_path.suffix != ".ckpt":
        return [path.read_bytes() for path in paths]
    stock = read_checkpoint(stock_path)
    # Where stock writes a directory, no program can have relied on `torch.load`.
    ours = lightning_ckpt.load(our_path, weights_only=False) if stock_path.is_dir() else read_checkpoint(our_path)
    ours = {key: value for key, value in ours.items() if not key.startswith(_OUR_KEYS)}
    if stock_path.is_dir():
        for overlay in _overlays(our_path):
            _take_the_copies_that_stock_kept(ours, overlay, stock)
    if program.strategy in GATHERING_STRATEGIES and "optimizer_states" in stock:
        for pair in zip(ours["optimizer_states"], stock["optimizer_states"], strict=True):
            _number_parameters_as_stock_does(*pair)
    return [ours, stock]


def _overlays(path):
    """Returns what each rank except rank 0 has kept as its own, from the places that docs/format.md gives."""
    if path.is_dir():
        files = path.glob("*/overlay-*.pt")
    else:
        files = map(
            io.BytesIO, filter(None, read_checkpoint(path).get("lightning_ckpt_overlays", {}).get("overlays", []))
        )
    return [torch.load(file, weights_only=False) for file in files]


def _take_the_copies_that_stock_kept(ours, overlay, stock):
    """Puts another rank's value in the place of rank 0's, wherever that is the one which stock Lightning has stored.

    Where the ranks' plain values differ, as batch norm's buffers do, Lightning's directories keep an arbitrary rank's.
    The plugin keeps every rank's, so stock's must be among them.
    """
    overlay, stock = _as_mapping(overlay), _as_mapping(stock)
    for key in _as_mapping(ours).keys() & overlay.keys() & stock.keys():
        if not differences(overlay[key], stock[key], key):
            ours[key] = overlay[key]
        elif isinstance(overlay[key], Mapping | list):
            _take_the_copies_that_stock_kept(ours[key], overlay[key], stock[key])


def _as_mapping(container):
    return dict(enumerate(container)) if isinstance(container, list) else container


def _number_parameters_as_stock_does(optimizer, stock_optimizer):
    """The plugin keys a gathered optimizer's state by name, since other strategies misread Lightning's numbers."""
    numbers = {}
    for group, stock_group in zip(optimizer["param_groups"], stock_optimizer["param_groups"], strict=True):
        numbers.update(zip(group["params"], stock_group["params"], strict=True))
        group["params"] = stock_group["params"]
    optimizer["state"] = {numbers[name]: state for name, state in optimizer["state"].items()}
