from tests.support import ranks

ranks.PRELOAD[:] = ["pytest", "lightning_ckpt.plugin.attach", "tests.megatron.support"]
