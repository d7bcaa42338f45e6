"""Programs with resume logic of their own, with Lightning's callbacks, or with data that is set up as they run."""

import io
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_ckpt.plugin.resume import budget, callbacks
from tests.plugin.resume import programs
from tests.plugin.resume.programs import EXACT
from tests.plugin.resume.support import (
    Program,
    Validated,
    assert_exact,
    assert_warned,
    difference,
    on_ranks,
    resume_each,
    resume_twice,
)

TABLE = f"{programs.__name__}:EXACT"


@pytest.mark.sampled(at_least=20)
@pytest.mark.parametrize("name", EXACT)
def test_it_resumes_exactly_and_in_silence(tmp_path, name):
    program, number = EXACT[name]
    assert_exact(resume_each(tmp_path, program, [number]))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_it_does_so_from_every_save(tmp_path, name):
    assert_exact(resume_each(tmp_path, EXACT[name][0]))


ON_TWO_RANKS = [
    ("BaseFinetuning", "fsdp2"),
    ("counted batches", "fsdp2"),
    ("counted batches", "ddp"),
    ("sums over the epoch", "ddp"),
    ("ModelPruning", "ddp"),
    ("SWA", "ddp"),
    ("EarlyStopping within an epoch", "ddp"),
]


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(("name", "strategy"), ON_TWO_RANKS[:1])
def test_it_does_so_on_two_ranks(tmp_path, name, strategy):
    for outcomes in on_ranks(2, tmp_path, name, TABLE, [EXACT[name][1]], strategy=strategy):
        assert_exact(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "strategy"), ON_TWO_RANKS)
def test_it_does_so_on_two_ranks_from_every_save(tmp_path, name, strategy):
    for outcomes in on_ranks(2, tmp_path, name, TABLE, strategy=strategy):
        assert_exact(outcomes)


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize("name", EXACT)
def test_the_next_checkpoint_of_the_resumed_run_resumes_exactly_too(tmp_path, name):
    program, number = EXACT[name]
    assert_exact(resume_twice(tmp_path, program, max(0, number - 2)))


def without_randomness(model):
    """Stock Lightning restores no random state, which would hide whatever else it gets wrong."""

    class Plain(model):
        def setup(self, stage):
            self.body[-1].p = 0.0

        def train_dataloader(self):
            return DataLoader(range(8), 2)

    return Plain


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("name", "number", "is_right"),
    [
        ("a sampler's generator", 9, True),  # That is the plain model, since its loader is replaced.
        ("BaseFinetuning", 9, False),
        ("EarlyStopping at an epoch's end", 11, False),
        ("SWA with batch norm", 14, False),
        ("ModelPruning", 9, False),
        ("accumulation by hand", 4, False),
    ],
)
def test_stock_gets_these_wrong_even_at_the_end_of_an_epoch(tmp_path, name, number, is_right):
    program = replace(EXACT[name][0], model=without_randomness(EXACT[name][0].model))
    straight = program.fit(tmp_path, saves="saves", numbers=[number], plugin=False)
    resumed = program.fit(tmp_path, resume=straight.saves[number][0], plugin=False)
    weights = straight.end["weights"].items()
    assert all(torch.equal(value, resumed.end["weights"][key]) for key, value in weights) == is_right


def test_stock_sees_the_right_batches_with_a_sampler_that_resumes_itself(tmp_path):
    program = Program(data=programs.CountsSteps, options={"epochs": 1})
    straight = program.fit(tmp_path, saves="saves", numbers=[1], plugin=False)
    assert program.fit(tmp_path, resume=straight.saves[1][0], plugin=False).batches == straight.batches[2:]


def test_a_run_that_stopped_early_goes_on_without_the_callback(tmp_path):
    program, number = EXACT["EarlyStopping at an epoch's end"]
    path, _ = program.fit(tmp_path, saves="saves", numbers=[number]).saves[number]
    assert len(replace(program, callbacks=list).fit(tmp_path, resume=path).batches) == 4


def test_early_stopping_gets_the_turn_that_a_modules_own_save_came_before(tmp_path):
    program = Program(programs.SavesAtTheEpochsEnd, programs.stops("worse"))
    straight = program.fit(tmp_path)
    resumed = program.fit(tmp_path / "resumed", resume=tmp_path / "epoch 0.ckpt", seed=1)
    assert (len(straight.batches), difference(resumed, straight, 4), resumed.warnings) == (8, None, [])


def test_each_rank_validates_with_its_own_buffers_between_two_steps(tmp_path):
    for outcomes in on_ranks(2, tmp_path, "validation", f"{programs.__name__}:BETWEEN_STEPS", [1], strategy="ddp"):
        assert_exact(outcomes)


@pytest.mark.parametrize(("is_told", "batches"), [(True, 2), (False, 3)])
def test_model_checkpoint_does_not_save_twice_at_one_step(tmp_path, monkeypatch, is_told, batches):
    if not is_told:
        monkeypatch.setattr(callbacks, "restore_savers", lambda *_: None)

    def saver():
        return [ModelCheckpoint(tmp_path / "out", "{step}", save_top_k=-1, save_on_train_epoch_end=False)]

    program = Program(Validated, saver, options={"accumulate_grad_batches": 2, "val_check_interval": 1, "epochs": 1})
    program.fit(tmp_path)
    program.fit(tmp_path, resume=tmp_path / "out/step=1.ckpt")
    loop = torch.load(tmp_path / "out/step=1.ckpt")["loops"]["fit_loop"]
    assert loop["epoch_loop.batch_progress"]["total"]["ready"] == batches


def test_a_loader_that_starts_on_its_first_batch_does_not_draw_twice(tmp_path):
    outcomes = resume_each(tmp_path, programs.loading(lambda _: programs.Counted()), [0, 6])
    assert_exact({6: outcomes[6]})
    assert_warned({0: outcomes[0]}, "perhaps also when it starts")  # No later fetch had shown that it draws only then.


def test_an_iterable_that_counts_its_epochs_is_not_started_in_vain(tmp_path):
    program = programs.loading(lambda _: DataLoader(programs.StreamOfEpochs(), 2))
    assert_exact(resume_each(tmp_path, program, [9]))


@pytest.fixture
def no_room(monkeypatch):
    """Makes every model too large for its gradients or masks to go into a record."""
    monkeypatch.setattr(budget, "LIMIT_BYTES", 64)


def test_batches_that_run_again_are_not_counted_again(tmp_path, no_room):
    program = Program(programs.CountsItsBatches, options={"accumulate_grad_batches": 3})
    assert_exact(resume_each(tmp_path, program, [6]))
    (record,) = torch.load(tmp_path / "saves/6.ckpt")["lightning_ckpt_ranks"]
    assert torch.load(io.BytesIO(record))["gradients"]["values"] is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("counted batches", "gave other gradients"),
        ("accumulation by hand", "lacks the gradients"),
        ("an offset between steps", "lacks the gradients"),
        ("ModelPruning", "too large"),
    ],
)
def test_what_is_too_large_for_the_record_is_warned_of(tmp_path, no_room, name, text):
    program, number = EXACT[name]
    assert_warned(resume_each(tmp_path, program, [number]), text)


RELEASED_FIELDS = "layout phase streams replay prefetch is_over offset length kinds positions generators accumulate "
RELEASED_FIELDS += "reloaded validation metrics running"


def rewrite_as_released(path):
    checkpoint = torch.load(path)
    record = torch.load(io.BytesIO(checkpoint["lightning_ckpt_ranks"][0]))
    record = {name: record[name] for name in RELEASED_FIELDS.split()}
    record["positions"] = [{key: position[key] for key in ("iter", "first")} for position in record["positions"]]
    state = record["streams"]["numpy"]
    keys = state["state"]["key"][1].view(torch.int32).clone()
    record["streams"]["numpy"] = ("MT19937", keys, state["state"]["pos"], state["has_gauss"], state["gauss"])
    torch.save(record, stream := io.BytesIO())
    torch.save({**checkpoint, "lightning_ckpt_ranks": [stream.getvalue()]}, path)


@pytest.mark.parametrize(
    ("program", "text"),
    [
        (Program(options={"accumulate_grad_batches": 3}), None),
        (EXACT["a sampler with an offset"][0], "cannot show whether"),
        (EXACT["BaseFinetuning"][0], "which weights were frozen"),
    ],
    ids=["plain", "own offset", "thawed"],
)
def test_a_record_of_the_first_release_is_exact_or_warns(tmp_path, program, text):
    straight = program.fit(tmp_path, saves="saves", numbers=[6])
    path, before = straight.saves[6]
    rewrite_as_released(path)
    resumed = program.fit(tmp_path, resume=path, seed=1)
    outcomes = {6: (difference(resumed, straight, before), resumed.warnings)}
    assert_warned(outcomes, text) if text else assert_exact(outcomes)


def test_a_record_of_the_first_release_lacks_a_samplers_count_of_epochs(tmp_path):
    program, number = EXACT["a sampler that counts epochs"]
    straight = program.fit(tmp_path, saves="saves", numbers=[number])
    path, before = straight.saves[number]
    rewrite_as_released(path)
    resumed = program.fit(tmp_path, resume=path)
    assert_warned({number: (difference(resumed, straight, before), resumed.warnings)}, "keeps between epochs")
