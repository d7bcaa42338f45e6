"""`dirpath="s3://..."` through a Trainer."""

import logging

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.faults import logged
from tests.support.ranks import outcomes, reuse_ranks
from tests.support.s3 import three_quick_attempts
from tests.support.sampling import one_of
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer


class Losses(Record):
    on_train_start = on_train_end = L.Callback.on_train_start


def fit(root, url, strategy="auto", epochs=2, resume=None, *callbacks, plugin=True, **options):
    record = Losses()
    saver = every_epoch(url, save_top_k=1, save_last=True)
    plugins = [SafeCheckpointIO(**options)] if plugin else None
    trainer = make_trainer(
        root, record, saver, *callbacks, epochs=epochs, strategy=make_strategy(strategy), plugins=plugins
    )
    with three_quick_attempts(), logged(logging.WARNING) as record.warnings:
        trainer.fit(Net(seed=1 if resume else 0), ckpt_path=resume)
    return record


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("strategy", "ranks", "layout"),
    [
        ("ddp", 2, "file"),
        ("fsdp2", 2, "auto"),
        *one_of(
            ("auto", 1, "file"),
            ("ddp", 2, "shards"),
            ("gathered", 2, "auto"),
            ("fsdp1 sharded", 2, "auto"),
            ("fsdp1 full", 2, "auto"),
        ),
    ],
)
def test_top_k_and_last_under_every_strategy(tmp_path, bucket, strategy, ranks, layout):
    reference, first, resumed = reuse_ranks(ranks, stop_and_go_on, tmp_path, bucket, strategy, layout)[0]
    assert first.losses + resumed.losses == reference.losses
    assert resumed.warnings == []
    assert bucket.names("run/")[-2:] == ["2.ckpt", "last.ckpt"]
    assert not {"0.ckpt"} & set(bucket.names("run/"))
    ours, local = (lightning_ckpt.load(f"{place}/last.ckpt") for place in (bucket / "run", tmp_path))
    for key in ("state_dict", "optimizer_states", "global_step"):
        assert_same(ours[key], local[key])


def stop_and_go_on(root, bucket, strategy, layout):
    runs = (root, 3, None), (bucket / "run", 2, None), (bucket / "run", 3, "last")
    return [fit(root, url, strategy, epochs, resume, layout=layout) for url, epochs, resume in runs]


@pytest.mark.slow
def test_stock_lightning_finds_no_last_checkpoint_in_a_store(tmp_path, bucket):
    reuse_ranks(1, fit, tmp_path, bucket / "run", plugin=False)
    assert len(reuse_ranks(1, fit, tmp_path, bucket / "run", "auto", 3, "last", plugin=False)[0].losses) == 6
    assert len(reuse_ranks(1, fit, tmp_path, bucket / "run", "auto", 4, "last")[0].losses) < 8


@pytest.mark.slow
def test_last_falls_back_from_damage_but_not_from_an_outage(tmp_path, bucket, layout):
    reuse_ranks(1, fit, tmp_path, bucket / "run", layout=layout)
    with bucket.requests("vanish", r"GET .*(last\.ckpt|safetensors)\?"):
        ((ok, error),) = outcomes(1, fit, tmp_path, bucket / "run", "auto", 3, "last")
    assert (ok, "The store failed to read" in error) == (False, True)
    bucket.damage("run/last.ckpt")
    (record,) = reuse_ranks(1, fit, tmp_path, bucket / "run", "auto", 3, "last")
    assert (len(record.losses), f"FALLS BACK to {bucket / 'run/1.ckpt'}" in record.warnings[0]) == (2, True)


class Outage(L.Callback):
    def __init__(self, bucket, match):
        self.bucket, self.match = bucket, match

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.strategy.checkpoint_io.wait()
            if trainer.is_global_zero:
                self.bucket.order("vanish", self.match)
            trainer.strategy.barrier()


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("moment", ["HEAD", "PUT .*-00001"])
def test_a_store_that_vanishes_is_an_error_on_every_rank(tmp_path, bucket, moment):
    with bucket.requests():
        results = outcomes(2, fit, tmp_path, bucket / "run", "fsdp2", 4, None, Outage(bucket, moment), patience=30)
    assert [(ok, "StoreError: " in error) for ok, error in results] == [(False, True)] * 2
    assert [lightning_ckpt.load(bucket / f"run/{name}.ckpt")["epoch"] for name in ("0", "last")] == [0, 0]


@pytest.mark.parametrize("refused", ["PUT", ""])
def test_a_store_that_refuses_is_an_error_before_the_first_step(tmp_path, bucket, refused):
    trainer = make_trainer(tmp_path, ModelCheckpoint(bucket / "run"), plugins=[SafeCheckpointIO()])
    with bucket.requests("deny", refused), pytest.raises(CheckpointError, match=f"{bucket / 'run'}.*credentials"):
        trainer.fit(Net())
    assert (trainer.global_step, bucket.objects()) == (0, [])


@pytest.mark.parametrize("plugin", [True, False])
def test_a_file_is_saved_and_resumed_without_the_right_to_list_as_in_stock_lightning(bucket, plugin):
    def trainer(epochs):
        plugins = [SafeCheckpointIO()] if plugin else None
        return make_trainer(bucket / "logs", epochs=epochs, plugins=plugins, enable_checkpointing=False)

    (first := trainer(1)).fit(Net())
    with bucket.requests("deny", "list-type"):
        first.save_checkpoint(bucket / "a.ckpt")
        (second := trainer(2)).fit(Net(), ckpt_path=bucket / "a.ckpt")
    assert (second.global_step, bucket.objects()) == (4, ["a.ckpt"])


def test_names_get_their_versions_and_the_root_may_be_a_url(bucket, layout):
    for _ in range(2):
        make_trainer(bucket / "root", epochs=1, plugins=[SafeCheckpointIO(layout=layout)]).fit(Net())
    assert bucket.names("root/checkpoints/") == ["epoch=0-step=2-v1.ckpt", "epoch=0-step=2.ckpt"]


@pytest.mark.parametrize("plugin", [True, False])
def test_top_k_spares_the_run_that_is_resumed_where_stock_lightning_deletes_it(tmp_path, bucket, plugin):
    reuse_ranks(1, fit, tmp_path, bucket / "first", "auto", 1)
    reuse_ranks(1, fit, tmp_path, bucket / "second", "auto", 2, bucket / "first/0.ckpt", plugin=plugin)
    assert ("0.ckpt" in bucket.names("first/")) == plugin


def test_an_unfinished_requeue_save_is_passed_over(bucket):
    def trainer(epochs):
        plugins = [SafeCheckpointIO(layout="shards")]
        return make_trainer(bucket / "root", epochs=epochs, plugins=plugins, enable_checkpointing=False)

    (first := trainer(1)).fit(Net())
    first.save_checkpoint(bucket / "root/hpc_ckpt_1.ckpt")
    bucket.write("root/hpc_ckpt_2.ckpt/0123456789abcdef/index.jsonl", b"")
    (second := trainer(2)).fit(Net(), ckpt_path="hpc")
    assert second.ckpt_path == bucket / "root/hpc_ckpt_1.ckpt"
