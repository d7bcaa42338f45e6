"""What the fork server imports once, so that each rank starts without that cost."""

from contextlib import suppress

import torch._dynamo  # Every optimizer imports this.
import torch.distributed.checkpoint.state_dict  # noqa: F401

from benchmarks import models, subjects  # noqa: F401

with suppress(ImportError):
    import s3fs  # noqa: F401  # Where it is installed, Lightning's first save imports it, and would be charged for that.
