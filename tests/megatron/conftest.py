from tests.support import ranks

ranks.PRELOAD[1:] = ["pytest", "omegaconf", "s3fs", "tests.support.preload", "tests.megatron.support"]
