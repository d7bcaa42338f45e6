"""Saves and loads checkpoints, across ranks and in the background. It knows nothing of Lightning.

Start with `engine.py`, whose `Engine` is what the other packages call. `save.py` has the steps of a save, and
`loader.py` has those of a load. docs/architecture.md describes both.
"""
