"""A checkpoint manager for Megatron-Bridge, built on `Checkpointer`. `nemo.add_to_recipe` installs it.

- `recipe.py` puts the manager's name, which carries its options, into a recipe
- `manager.py` is what Bridge calls to save, to load, and before each step
- `refusals.py` lists the settings that it does not serve
- `loop_state.py` has what a checkpoint holds besides the model and the optimizer
- `run_directory.py` keeps Bridge's trackers and its other small files in step with the checkpoints
- `checkpointer.py` adds to `Checkpointer` the steps that keep the ranks together
- `reports.py` tells Bridge's loggers and callbacks of a save or a load
- `library.py` looks up the names that we use from Bridge

Recipes and each checkpoint's `run_config.yaml` name `lightning_ckpt.bridge.CheckpointManager`, so it must not move.
"""

from lightning_ckpt.bridge.manager import CheckpointManager


def __getattr__(name: str) -> type[CheckpointManager]:
    """Finds the manager under a name that ends in options, such as "CheckpointManager(mode=sync)"."""
    if name.startswith(f"{CheckpointManager.__name__}("):
        return CheckpointManager
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
