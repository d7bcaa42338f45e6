"""Checkpoints on a mounted filesystem: a local disk, a network mount or a mounted bucket."""
