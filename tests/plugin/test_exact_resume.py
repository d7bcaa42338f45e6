"""A run that is resumed at any step sees the same batches and ends with the same bits."""

import itertools
import random
import signal
import warnings
from contextlib import suppress

import lightning as L
import numpy
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_ckpt
from lightning_ckpt import SafeCheckpointCallback, SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.sampling import all_of
from tests.support.training import Net, make_strategy, make_trainer, training_state, world_size


class Rows(Dataset):
    """Ten rows a rank. `augments` adds noise from every global stream."""

    def __init__(self, augments=True, log=None, size=10):
        self.rows = torch.randn(size * world_size(), 5, generator=torch.Generator().manual_seed(0))
        self.augments, self.log = augments, log

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as log:
                print(index, file=log)
        return self.rows[index] + (random.random() + numpy.random.rand() + torch.rand(()) if self.augments else 0)


class Stream(IterableDataset):
    def __init__(self):
        self.rows, self.next, self.loaded = Rows(), 0, 0

    def __iter__(self):
        self.next, self.loaded = self.loaded, 0
        while self.next < 10:
            self.next += 1
            yield self.rows[10 * dist.get_rank() + self.next - 1]


class StatefulStream(Stream):
    def state_dict(self):
        return {"next": self.next, "rank": dist.get_rank()}

    def load_state_dict(self, state):
        assert state["rank"] == dist.get_rank()
        self.loaded = state["next"]


def sampled(kind, rows, **options):
    return kind(rows, 2, sampler=DistributedSampler(rows), **options)


LOADERS = {
    "in order": lambda: DataLoader(Rows(), 2),
    "shuffled": lambda: DataLoader(Rows(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Rows(), 2, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "workers": lambda: DataLoader(Rows(False), 2, shuffle=True, num_workers=1, multiprocessing_context="fork"),
    "persistent": lambda: DataLoader(
        Rows(False), 2, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
    "distributed": lambda: sampled(DataLoader, Rows()),
    "two": lambda: [DataLoader(Rows(), 2, shuffle=True), DataLoader(Rows(size=4), 2, shuffle=True)],
    "stateful": lambda: StatefulDataLoader(Rows(), 2, shuffle=True),
    "stateful workers": lambda: sampled(StatefulDataLoader, Rows(False), num_workers=1, multiprocessing_context="fork"),
    "stateful distributed": lambda: sampled(StatefulDataLoader, Rows()),
    "stateful stream": lambda: StatefulDataLoader(StatefulStream(), 2),
    "stream": lambda: DataLoader(Stream(), 2),
}


class Noisy(Net):
    def __init__(self, loader, seed=0, validates=False, schedule="step"):
        super().__init__(seed=seed)
        self.layers.insert(2, torch.nn.Dropout(0.3))
        L.seed_everything(seed + dist.get_rank(), verbose=False)
        self.seen = []
        if not validates:
            self.validation_step = None

    def train_dataloader(self):
        return LOADERS[self.hparams.loader]()

    def val_dataloader(self):
        return LOADERS["persistent" if self.hparams.loader == "persistent" else "in order"]()

    def on_train_batch_end(self, outputs, batch, index):
        self.seen.append((self.current_epoch, index, batch, outputs["loss"].item()))

    def on_train_epoch_start(self):
        torch.rand(())

    def training_step(self, batch):
        loss = self.layers(sum(batch) if isinstance(batch, list) else batch).square().mean()
        self.log("mean", loss, on_step=False, on_epoch=True, batch_size=1)
        return loss * (1 + random.random() + numpy.random.rand())

    def validation_step(self, batch):
        self.log("worse", self.global_step + self.layers(batch).mean() / 100, sync_dist=True)

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.Adam(self.parameters(), lr=0.01), torch.optim.lr_scheduler
        if self.hparams.schedule in ("step", "epoch"):
            return [optimizer], [{"scheduler": schedulers.StepLR(optimizer, 1, 0.9), "interval": self.hparams.schedule}]
        return [optimizer], [
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, patience=0), "monitor": self.hparams.schedule}
        ]


class SavesEverywhere(L.pytorch.callbacks.Checkpoint):
    """From the hooks that ModelCheckpoint uses, and notes how many batches lay before each."""

    def __init__(self, root):
        self.root, self.saves = root, []

    def save(self, trainer, module, *_):
        if not trainer.sanity_checking and trainer.current_epoch < 2:
            self.saves.append((self.root / f"{len(self.saves)}.ckpt", trainer.fit_loop.total_batch_idx + 1))
            trainer.save_checkpoint(self.saves[-1][0])

    on_train_start = on_train_batch_end = on_validation_end = on_train_epoch_end = save


def fit(root, loader, strategy="auto", layout="auto", resume=None, callbacks=(), module=None, kind=None, **options):
    plugins = [SafeCheckpointIO(layout=layout)] if layout else []
    if options.pop("scaler", False):
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)))
    if scheduled := options.pop("accumulation", None):
        callbacks = [*callbacks, GradientAccumulationScheduler(scheduled)]
    model = (kind or Noisy)(loader, seed=9 if resume else 0, **module or {})
    options = {"epochs": 3, "strategy": make_strategy(strategy), **options}
    options["enable_checkpointing"] = any(isinstance(c, L.pytorch.callbacks.Checkpoint) for c in callbacks)
    trainer = make_trainer(root, *callbacks, plugins=plugins, use_distributed_sampler=False, **options)
    with warnings.catch_warnings(record=True) as heard, suppress(SIGTERMException, ZeroDivisionError):
        warnings.simplefilter("always")
        trainer.fit(model, ckpt_path=resume)
    end = training_state(trainer) | {
        "steps": trainer.global_step,
        "next": (random.random(), numpy.random.rand(), torch.rand(())),
    }
    end["weights"] = {
        name: value for name, value in end["weights"].items() if "running" not in name or not trainer.global_rank
    }
    return model.seen, end, [str(warning.message) for warning in heard if "not exact" in str(warning.message)]


SAMPLED_SAVES = 2


def resume_everywhere(root, loader, sweep=all_of, **options):
    """The saves from which a resumed run is not the same, and how many saves there were."""
    batches, end, _ = fit(root, loader, **options | {"layout": None})
    saver, wrong = SavesEverywhere(root), []
    saving = fit(root, loader, callbacks=[saver], **options)
    if options.get("layout", "auto"):
        assert_same(saving[:2], (batches, end))
    for path, before in sweep(saver.saves, SAMPLED_SAVES):
        try:
            assert_same(fit(root, loader, resume=path, **options)[:2], (batches[before:], end))
        except AssertionError as error:
            wrong.append(f"{path.name} after {before} batches: {str(error)[:80]}")
    return wrong, len(saver.saves)


@pytest.mark.sampled(at_least=4)
@pytest.mark.parametrize(
    ("loader", "layout"), list(zip([n for n in LOADERS if n != "stream"], itertools.cycle(["file", "shards"])))
)
def test_every_loader_resumes_exactly_at_every_step(tmp_path, sweep, layout, loader):
    assert reuse_ranks(1, resume_everywhere, tmp_path, loader, sweep, layout=layout) == [([], 13)]


@pytest.mark.slow
def test_a_shuffled_loader_resumes_exactly_from_all_the_saves(tmp_path):
    """The other tests may sample the saves, and so miss the first or the last of an epoch."""
    assert reuse_ranks(1, resume_everywhere, tmp_path, "shuffled", all_of) == [([], 13)]


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("strategy", "layout", "loader"),
    [
        ("ddp", "file", "distributed"),
        ("ddp", "shards", "stateful stream"),
        ("fsdp2", "auto", "stateful distributed"),
        ("gathered", "auto", "distributed"),
    ],
)
def test_every_rank_does(tmp_path, sweep, strategy, layout, loader):
    options = {"strategy": strategy, "layout": layout, "accumulate_grad_batches": 2}
    assert reuse_ranks(2, resume_everywhere, tmp_path, loader, sweep, **options) == [([], 13)] * 2


VALIDATES = {"validates": True, "schedule": "worse"}
LOOPS = {  # the loader, how many saves the run makes, and the options
    "epoch scheduler": ("shuffled", 13, {"module": {"schedule": "epoch"}}),
    "plateau": ("shuffled", 15, {"module": VALIDATES}),
    "validation within": ("persistent", 17, {"module": VALIDATES, "val_check_interval": 2}),
    "accumulation": ("shuffled", 17, {"module": VALIDATES, "val_check_interval": 2, "accumulate_grad_batches": 3}),
    "scheduled accumulation": ("stateful", 13, {"accumulation": {0: 1, 1: 3}}),
    "scaler": ("shuffled", 13, {"scaler": True, "accumulate_grad_batches": 2}),
    "reloading": ("shuffled", 15, {"reload_dataloaders_every_n_epochs": 1, "module": VALIDATES}),
    "limited": ("own generator", 9, {"limit_train_batches": 3, "max_steps": 8}),
}


@pytest.mark.sampled(at_least=4)
@pytest.mark.parametrize("name", LOOPS)
def test_whatever_else_the_loop_does(tmp_path, sweep, name):
    loader, saves, options = LOOPS[name]
    assert reuse_ranks(1, resume_everywhere, tmp_path, loader, sweep, **options) == [([], saves)]


def every_third(saves, count):
    return saves[::3]


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("loader", ["shuffled", "stateful distributed", "stateful stream"])
def test_stock_diverges_on_the_same_run(tmp_path, loader):
    ((wrong, saves),) = reuse_ranks(1, resume_everywhere, tmp_path, loader, every_third, layout=None)
    assert (len(wrong), saves) == (5, 13)


class Stops(L.Callback):
    def __init__(self, how):
        self.how = how

    def on_before_backward(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == 7 and self.how == "exception":
            raise ZeroDivisionError
        if trainer.fit_loop.total_batch_idx == 7 and self.how == "SIGTERM":
            signal.raise_signal(signal.SIGTERM)

    def on_exception(self, trainer, *_):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/a.ckpt")

    on_fit_end = on_exception


def stop_and_go_on(root, how):
    batches, end, _ = fit(root, "shuffled", layout=None)
    before, _, _ = fit(root, "shuffled", callbacks=[Stops(how)], max_steps=7 if how == "max_steps" else -1)
    after, resumed, _ = fit(root, "shuffled", resume=root / "a.ckpt")
    if how == "exception":  # batch norm has seen the broken batch twice
        resumed["weights"] = {
            k: end["weights"][k] if k.startswith("layers.1.") and "r" in k[9:] else v
            for k, v in resumed["weights"].items()
        }
    assert_same((before + after, resumed), (batches, end))


@pytest.mark.parametrize("how", ["exception", "SIGTERM", "max_steps"])
def test_a_run_that_was_stopped_goes_on_from_there(tmp_path, how):
    run_ranks(1, stop_and_go_on, tmp_path, how)


def resume_twice(root):
    options = {"accumulate_grad_batches": 3}
    _, end, _ = fit(root, "shuffled", callbacks=[first := SavesEverywhere(root / "first")], **options)
    fit(root, "shuffled", resume=first.saves[1][0], callbacks=[second := SavesEverywhere(root / "second")], **options)
    assert len(second.saves) >= 4
    for path, _ in second.saves[:4]:
        assert_same(fit(root, "shuffled", resume=path, **options)[1], end)


def test_a_resumed_runs_own_checkpoints_resume_exactly(tmp_path):
    run_ranks(1, resume_twice, tmp_path)


class Habits(Noisy):
    """Asks for the number of steps, peeks into its loader, validates on it, and keeps outputs for the epoch's end."""

    def train_dataloader(self):
        self.loader = getattr(self, "loader", None) or super().train_dataloader()
        return self.loader

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer, steps = torch.optim.Adam(self.parameters()), self.trainer.estimated_stepping_batches
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps), "interval": "step"}
        ]

    def on_train_start(self):
        next(iter(self.loader))

    def on_train_epoch_end(self):
        assert self.seen


class Manual(Noisy):
    def __init__(self, loader, seed=0):
        super().__init__(loader, seed)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(loss := super().training_step(batch))
        self.optimizers().step()
        return loss

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("kind", "options"), [(Habits, {"module": {"validates": True}, "val_check_interval": 2}), (Manual, {})]
)
def test_programs_with_habits_of_their_own_resume_exactly(tmp_path, kind, options):
    wrong, saves = reuse_ranks(1, resume_everywhere, tmp_path, "shuffled", kind=kind, **options)[0]
    assert [
        line for line in wrong if not line.startswith("0.ckpt") or kind is Manual
    ] == []  # that one precedes the peek
    assert saves > 10


def resume_changed(root):
    save_a_run(root, "shuffled")
    LOADERS["doubled"] = lambda: DataLoader(Rows(size=20), 2, shuffle=True)
    batches, _, (line,) = fit(root, "doubled", resume=root / "3.ckpt")
    assert (batches[0][:2], "the loaders have changed" in line) == ((0, 6), True)
    for name, first in (("3.ckpt", (0, 3)), ("6.ckpt", (1, 0))):
        assert fit(root, "stateful", resume=root / name)[0][0][:2] == first
    loader = LOADERS["shuffled"]()
    LOADERS["kept"] = lambda: loader
    assert fit(root, "kept", resume=root / "12.ckpt", epochs=2)[0] == []
    assert len(list(loader)) == 5


def test_other_loaders_resume_sensibly_and_a_finished_run_leaves_its_loader_alone(tmp_path):
    run_ranks(1, resume_changed, tmp_path)


def fail_in_a_logger(root):
    logger = CSVLogger(root)
    logger.log_metrics = lambda *_, **__: 1 / 0
    Noisy.on_train_batch_start = lambda self, *_: self.log("batch", 1.0)
    fit(root, "shuffled", callbacks=[Stops(None)], logger=logger, log_every_n_steps=3)
    return lightning_ckpt.load(root / "a.ckpt")["global_step"]


def test_an_exception_between_two_batches_is_saved_on(tmp_path):
    assert run_ranks(1, fail_in_a_logger, tmp_path) == [3]


def count_loads(root, workers):
    LOADERS["logged"] = lambda: DataLoader(
        Rows(False, root / "log"),
        2,
        shuffle=True,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    fit(root, "logged", callbacks=[saver := SavesEverywhere(root)], epochs=1)
    order = (root / "log").read_text().split()
    (root / "log").unlink()
    _, _, heard = fit(root, "logged", resume=saver.saves[3][0], epochs=1)
    assert (root / "log").read_text().split() == order[6:]
    return heard


@pytest.mark.parametrize("workers", [0, 1])
def test_skipped_samples_are_not_loaded_and_workers_randomness_is_mentioned(tmp_path, workers):
    (heard,) = run_ranks(1, count_loads, tmp_path, workers)
    assert ["workers draw at random" in line for line in heard] == [True] * workers


def save_a_run(root, loader, **options):
    return fit(root, loader, callbacks=[SavesEverywhere(root)], **options)[0]


def test_an_iterable_without_state_starts_over_and_one_line_says_so(tmp_path):
    run_ranks(1, save_a_run, tmp_path, "stream")
    ((batches, _, (line,)),) = run_ranks(1, fit, tmp_path, "stream", resume=tmp_path / "2.ckpt")
    assert (batches[0][:2], "starts over" in line) == ((0, 2), True)


def fit_on_the_same_rows(root, **options):
    rows = torch.arange(24.0)[:, None].expand(24, 5)
    LOADERS["fixed"] = lambda: sampled(DataLoader, rows)
    if "resume" in options:
        Noisy.on_fit_start = lambda self: torch.manual_seed(1)  # The other two streams are seeded by rank.
    return fit(root, "fixed", "ddp", epochs=1, **options)


def test_on_more_ranks_the_epoch_goes_on_and_ranks_share_the_streams_that_they_seed_alike(tmp_path, layout):
    before = run_ranks(2, fit_on_the_same_rows, tmp_path, layout=layout, callbacks=[SavesEverywhere(tmp_path)])
    after = run_ranks(3, fit_on_the_same_rows, tmp_path, resume=tmp_path / "3.ckpt")
    seen = [
        batch for ranks, count in ((before, 3), (after, 9)) for own, _, _ in ranks for _, _, batch, _ in own[:count]
    ]
    assert sorted(torch.cat(seen)[:, 0].tolist()) == list(range(24))
    assert [len({float(end["next"][kind]) for _, end, _ in after}) for kind in range(3)] == [3, 3, 1]
    assert ["the ranks have changed" in line for _, _, heard in after for line in heard] == [True]


def test_the_record_is_small_and_can_be_turned_off_and_stock_ignores_it(tmp_path):
    run_ranks(1, save_a_run, tmp_path, "shuffled")
    assert len(torch.load(tmp_path / "2.ckpt", weights_only=True)["lightning_ckpt_ranks"][0]) < 64_000
    options = {"resume": tmp_path / "2.ckpt"}
    ((stock, _, _),) = run_ranks(1, fit, tmp_path, "shuffled", layout=None, **options)
    callbacks = [SafeCheckpointCallback(exact_resume=False), SavesEverywhere(tmp_path / "off")]
    assert_same(run_ranks(1, fit, tmp_path, "shuffled", callbacks=callbacks, **options)[0][0], stock)
    assert "lightning_ckpt_ranks" not in lightning_ckpt.load(tmp_path / "off/1.ckpt")


def test_a_damaged_record_is_found(tmp_path):
    run_ranks(2, save_a_run, tmp_path, "distributed", strategy="ddp", layout="shards", epochs=1)
    next(tmp_path.glob("2.ckpt/*/rank-00000.bin")).write_bytes(b"")
    with pytest.raises(lightning_ckpt.CorruptCheckpointError, match="rank 0's own state"):
        lightning_ckpt.verify(tmp_path / "2.ckpt")
