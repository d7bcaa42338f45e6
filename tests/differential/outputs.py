"""Reads the files and the logged rows that a run has left."""

import csv

import torch
from lightning.fabric.utilities.load import _load_distributed_checkpoint

import lightning_ckpt

METRICS_FILE = "logs/metrics.csv"
OUR_METRICS = "checkpoint/"


def file_names(directory):
    """Returns the relative path of each file, hidden ones too. A checkpoint that is a directory counts as one file."""
    names = []
    for path in sorted(directory.iterdir()):
        if path.is_dir() and path.suffix != ".ckpt":
            names += [f"{path.name}/{name}" for name in file_names(path)]
        else:
            names.append(path.name)
    return names


def checkpoint_names(directory):
    return [name for name in file_names(directory) if name.endswith(".ckpt")]


def read_checkpoint(path):
    """Returns a checkpoint with whole tensors. A single file is opened by torch alone, whoever wrote it."""
    if path.is_file():
        return torch.load(path, weights_only=False)
    if (path / "manifest.json").exists():
        return lightning_ckpt.load(path, weights_only=False)
    # Lightning's own directories have a key for each optimizer, where its files have one list.
    checkpoint = _load_distributed_checkpoint(path)
    optimizers = [checkpoint.pop(key) for key in sorted(checkpoint) if key.startswith("optimizer_")]
    if "model" in checkpoint:  # It is FSDPStrategy's name for the weights.
        checkpoint["state_dict"] = checkpoint.pop("model")
    return checkpoint | ({"optimizer_states": optimizers} if optimizers else {})


def logged_rows(directory):
    """Returns a dict for each call of the logger, with the values as the text that it wrote."""
    if not (directory / METRICS_FILE).exists():
        return []
    with open(directory / METRICS_FILE, newline="") as file:
        return [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]


def without_metrics(rows, prefixes):
    """Returns the rows without the metrics that start with one of the prefixes, and without rows that had no other."""
    kept = []
    for row in rows:
        rest = {name: value for name, value in row.items() if not name.startswith(prefixes)}
        if rest == row or rest.keys() - {"step", "epoch"}:
            kept.append(rest)
    return kept
