"""The files in configs/, and options as people type them, through a real LightningCLI."""

import warnings
from datetime import timedelta

import pytest
from lightning.pytorch.cli import LightningCLI

import lightning_ckpt
from lightning_ckpt import SafeCheckpointCallback, SafeCheckpointIO
from lightning_ckpt.options import parse_duration, parse_size
from tests.support.cli import run_cli
from tests.support.ranks import reuse_ranks
from tests.support.training import Net

reads_hyperparameters = pytest.mark.skipif(
    not hasattr(LightningCLI, "_parse_ckpt_path"), reason="this LightningCLI reads no checkpoint's hyperparameters"
)


class Typed(Net):
    def __init__(self, width: int = 6):
        super().__init__(width)


def fit(root, configs, epochs, *arguments):
    module = Typed
    if "fp8_fsdp2.yaml" in configs:
        from examples.fp8_qwen3 import Qwen3 as module
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cli = run_cli(module, root, configs, f"--trainer.max_epochs={epochs}", *arguments)
    io = cli.trainer.strategy.checkpoint_io
    assert sum(isinstance(callback, SafeCheckpointCallback) for callback in cli.trainer.callbacks) == 1
    said = [str(warning.message) for warning in caught if "lightning_ckpt" in str(warning.message)]
    return cli.trainer.checkpoint_callback.best_model_path, cli.model.hparams.width, io._max_host_memory, said


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("configs", "ranks"),
    [
        ("low_memory default fp8_fsdp2 low_memory s3", 2),
        pytest.param("fp8_fsdp2", 2, marks=pytest.mark.slow),
        *(pytest.param(config, 1, marks=pytest.mark.slow) for config in ("default", "low_memory", "s3")),
    ],
)
def test_each_config_fits_and_resumes_and_so_does_a_stack(tmp_path, request, configs, ranks):
    if "fp8" in configs:
        pytest.importorskip("torchao")
    files = [f"{name}.yaml" for name in configs.split()]
    options = [f"--trainer.callbacks.dirpath={request.getfixturevalue('bucket') / 'run'}"] if "s3" in configs else []
    first, _, limit, _ = reuse_ranks(ranks, fit, tmp_path, files, 1, *options)[0]
    assert (lightning_ckpt.load(first)["global_step"], limit) == (2, 1 << 30 if "low_memory" in configs else None)
    second, *_ = reuse_ranks(ranks, fit, tmp_path, files, 2, *options, f"--ckpt_path={'last' if options else first}")[0]
    assert (lightning_ckpt.load(second)["global_step"], second.startswith("s3://")) == (4, bool(options))


def io_with(**options):
    return [
        "--trainer.plugins+=lightning_ckpt.SafeCheckpointIO",
        *(f"--trainer.plugins.{k}={v}" for k, v in options.items()),
    ]


@pytest.mark.sampled(at_least=1)
@reads_hyperparameters
@pytest.mark.parametrize(("layout", "in_store"), [("shards", False), ("shards", True), ("file", True)])
def test_a_resume_takes_the_checkpoints_hyperparameters(tmp_path, request, layout, in_store):
    where = request.getfixturevalue("bucket") / "run" if in_store else tmp_path
    options = [f"--trainer.callbacks.dirpath={where}", *io_with(layout=layout)]
    path, *_ = reuse_ranks(1, fit, tmp_path, ["s3.yaml"], 1, *options, "--model.width=9")[0]
    assert reuse_ranks(1, fit, tmp_path, ["s3.yaml"], 2, *options, f"--ckpt_path={path}")[0][1::2] == (9, [])


class Rate(Net):
    def __init__(self, width: int = 6, rate: float = 0.1, betas: tuple[float, float] = (0.9, 0.99)):
        super().__init__(width)
        self.save_hyperparameters()


def resume_last(root):
    options = [f"--trainer.callbacks.dirpath={root}", *io_with(layout="shards")]
    run_cli(Rate, root, ["s3.yaml"], *options, "--trainer.max_epochs=1", "--model.rate=0.5", "--model.betas=[0.1,0.2]")
    with pytest.warns(
        UserWarning,
        match=r"not taken the hyperparameters .*last\.ckpt(?=.*rate=0.5, now 0.1)(?=.*betas=\[0.1, 0.2\])",
    ):
        run_cli(Rate, root, ["s3.yaml"], *options, "--trainer.max_epochs=2", "--ckpt_path=last")


def test_where_the_cli_cannot_have_read_them_a_warning_names_those_that_differ(tmp_path):
    reuse_ranks(1, resume_last, tmp_path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mode": "fast"}, "'thread', 'spawn', 'sync'"),
        ({"timeout": "soon"}, "'90s', '10m' or '1h30m'"),
        ({"max_host_memory": "8 gigs"}, "'8GB' or '1.5 GiB'"),
        ({"moed": "sync"}, "mode, layout, timeout, max_host_memory, write_threads"),
    ],
)
def test_a_wrong_option_or_value_names_the_valid_ones(tmp_path, capsys, monkeypatch, options, expected):
    monkeypatch.setattr("sys.argv", [])
    config = {"trainer": {"plugins+": [{"class_path": "lightning_ckpt.SafeCheckpointIO", "init_args": options}]}}
    (tmp_path / "wrong.yaml").write_text(repr(config))
    with pytest.raises((SystemExit, ValueError, TypeError)) as caught:
        run_cli(Typed, tmp_path, [tmp_path / "wrong.yaml"])
    assert expected in f"{caught.value}{capsys.readouterr().err}"
    with pytest.raises((ValueError, TypeError), match=expected):
        SafeCheckpointIO(**options)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *(("10m", 600), (" 1H 30min ", 5400), ("1h30m", 5400), ("1.5 hours", 5400), ("90", 90), ("1e3", 1000)),
        *(("1:30:00", 5400), ("10:00", 600), ("250ms", 0.25), (timedelta(days=1), 86400)),
        *(("", None), ("1h30", None), ("-5m", None), ("0s", None), ("1,5h", None), ("10 months", None), (True, None)),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GB", 8 * 10**9),
        ("8\u00a0GiB", 8 << 30),
        ("8Gi", 8 << 30),
        ("8e9", 8 * 10**9),
        ("10 bytes", 10),
        ("1,5GB", None),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size
