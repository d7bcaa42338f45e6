import os

from tests.support import ranks

os.environ["WANDB_MODE"] = "disabled"
ranks.PRELOAD[1:] = ["pytest", "tests.support.preload", "tests.nemo.support"]
