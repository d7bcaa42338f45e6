"""Ranks that share the checking of a single file leave no record out."""

import pytest
import torch

from lightning_ckpt import CorruptCheckpointError
from lightning_ckpt.formats.opening import open_checkpoint
from tests.support.files import flip_bit_in, save


def test_even_if_they_have_read_different_records_before(tmp_path):
    state = {"first": torch.rand(1000), "second": torch.rand(1000)}
    flip_bit_in(path := save(state, tmp_path / "a.ckpt", layout="file"), state["second"])
    with open_checkpoint(path) as rank_0, open_checkpoint(path) as rank_1:
        file = rank_1.read_partly()
        file.read_all_except({record for record in file.sizes if record.endswith("second")})
        rank_0.verify(0, 2)
        with pytest.raises(CorruptCheckpointError, match="checksum mismatch in 'second'"):
            rank_1.verify(1, 2)
