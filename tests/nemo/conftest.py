import os

from tests.support import ranks

os.environ["WANDB_MODE"] = "disabled"
ranks.PRELOAD[:] = ["pytest", "lightning_ckpt.plugin.attach", "tests.nemo.support"]
