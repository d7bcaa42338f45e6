"""What the fork server imports once, so that each rank starts without that cost."""

import torch._dynamo  # Every optimizer imports this.
import torch.distributed.checkpoint.state_dict  # noqa: F401

from benchmarks import models, subjects  # noqa: F401
