"""A rank's record may be larger than the store allows a message to be."""

import torch

from lightning_ckpt import SafeCheckpointIO
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, Record, every_epoch, make_trainer


class ShuffledLoader:
    """Its state is a permutation of more than a million samples, which differs by rank."""

    def __init__(self, seed):
        self.order, self.position = torch.randperm(1_100_000, generator=torch.Generator().manual_seed(seed)), 0

    def __len__(self):
        return 2

    def __iter__(self):
        for _ in range(len(self)):
            self.position += 20
            yield self.order[-self.position :][:20].view(4, 5) / 1e6

    def state_dict(self):
        return {"order": self.order, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


def fit_and_resume(root, layout):
    records = Record(), Record()
    for run, resume in enumerate((None, root / "0.ckpt")):
        io = SafeCheckpointIO(layout=layout, timeout=30)
        trainer = make_trainer(root, records[run], every_epoch(root), strategy="ddp", plugins=[io])
        trainer.fit(Net(), ShuffledLoader(seed=10 * run + trainer.global_rank), ckpt_path=resume)
    assert records[1].losses == records[0].losses[2:]
    return records[1].losses


def test_each_rank_gets_its_own_large_loader_state_back(tmp_path, layout):
    first, second = reuse_ranks(2, fit_and_resume, tmp_path, layout)
    assert first != second
