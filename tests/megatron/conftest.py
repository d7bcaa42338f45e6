from tests.support import ranks

ranks.PRELOAD[:] = ["pytest", "omegaconf", "s3fs", "tests.support.preload", "tests.megatron.support"]
