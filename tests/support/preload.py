"""Imported by the server that forks the ranks, so that no rank has to import the package for itself."""

import lightning_ckpt

for name in lightning_ckpt.__all__:
    getattr(lightning_ckpt, name)  # The package imports each of its public names on first use.
