"""The shortcuts for ordinary tensors give the same answers as the long ways."""

import pytest
import torch

from lightning_ckpt.engine import traits
from lightning_ckpt.formats.skeleton import PROTOCOL, StatePickler, reduce_tensor


@pytest.mark.parametrize("has_guards", [True, False])
def test_any_change_of_a_trait_is_noticed_with_or_without_torchs_guards(monkeypatch, has_guards):
    assert traits._guards_work()
    monkeypatch.setattr(traits, "_guards_work", lambda: has_guards)
    first, last = torch.ones(3), torch.ones(2, 2, dtype=torch.complex64)
    known = traits.Traits([first, last])
    assert known.fit([first.detach(), last.clone()])
    with torch.inference_mode():
        assert known.fit([first, last.clone()])
    changes = [last.t(), last.view(4), last.view(torch.float64), last.conj(), torch._neg_view(last), last.to("meta")]
    changes += [last.detach().requires_grad_(), torch.nn.Parameter(last, requires_grad=False)]
    assert not any(known.fit([first, changed]) for changed in changes)
    assert not known.fit([first])
    last.unsqueeze_(0)
    assert not known.fit([first, last])


def test_guards_that_miss_a_change_are_not_used(monkeypatch):
    class Blind:
        def check(self, *tensors):
            return True

    monkeypatch.setattr(traits, "_new_guards", lambda tensors: Blind())
    assert not traits._guards_work.__wrapped__()


def test_tensors_are_pickled_into_the_same_bytes_as_by_their_own_method():
    base, tagged = torch.rand(4, 6), torch.ones(2)
    tagged.note = "kept"
    dtypes = torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn
    state = [base, base.t(), base[1:, ::2], base.view(torch.int64), torch._neg_view(base), torch.ones(0), tagged]
    state += [torch.tensor(1.0), torch.ones(2, requires_grad=True), torch.nn.Parameter(base), base.to_sparse()]
    state += [torch.empty(2, device="meta"), *map(base.to, dtypes)]

    def pickled(reduce):
        return StatePickler(lambda _, tensor: reduce(tensor), keeps_storages=False).skeleton(state).pickled

    assert pickled(reduce_tensor) == pickled(lambda tensor: tensor.__reduce_ex__(PROTOCOL))
