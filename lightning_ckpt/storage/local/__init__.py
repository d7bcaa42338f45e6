"""Checkpoints on a mounted filesystem, where a rename publishes them."""
