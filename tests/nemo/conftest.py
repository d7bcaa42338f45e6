import os

from tests.support import ranks

os.environ["WANDB_MODE"] = "disabled"
ranks.PRELOAD[:] = ["pytest", "tests.support.preload", "tests.nemo.support"]
