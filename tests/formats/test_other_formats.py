"""What other libraries write opens through the same calls and commands, and a healthy file is never called damaged."""

import gzip
import json
import pickle
import tarfile
import zipfile

import lightning as L
import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError
from lightning_ckpt.formats.safetensors_layout import DTYPES
from tests.commands.conftest import command  # noqa: F401
from tests.support.compare import assert_same, whole
from tests.support.files import flip_bit_in, save, stored_tensors
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WEIGHTS = dict(Net(seed=3).state_dict())
SERIES = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def one_file(root):
    safetensors.torch.save_file(WEIGHTS, root / "model.safetensors")
    return root / "model.safetensors"


def directory_of_one(root):
    return one_file(root).parent


def series(root, files=SERIES, write=safetensors.torch.save_file):
    for number, file in enumerate(files):
        write(dict(list(WEIGHTS.items())[number::2]), root / file)
    return root


def write_index(root, files, name="model.safetensors.index.json"):
    weight_map = {key: files[position % 2] for position, key in enumerate(WEIGHTS)}
    (root / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return root


def indexed(root):
    return write_index(series(root), SERIES)


def older_indexed(root):
    files = ["pytorch_model-1.bin", "pytorch_model-2.bin"]
    return write_index(series(root, files, torch.save), files, "pytorch_model.bin.index.json")


def plain_dcp(root):
    dcp.save(WEIGHTS, checkpoint_id=root)
    return root


WRITERS = [one_file, directory_of_one, series, indexed, older_indexed, plain_dcp]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "a [1]").mkdir()
    return tmp_path / "a [1]"


@pytest.mark.parametrize("write", WRITERS)
def test_every_call_and_command_takes_it(tmp_path, source, command, write):  # noqa: F811
    path = write(source)
    assert_same(lightning_ckpt.load(path), WEIGHTS)
    assert_same(lightning_ckpt.load(path, keys=["*.3.bias"]), {"layers.3.bias": WEIGHTS["layers.3.bias"]})
    lightning_ckpt.load_weights(module := Net(), path)
    assert_same(dict(module.state_dict()), WEIGHTS)
    assert command("verify", path)[0] == 0
    code, data, _ = command("inspect", path, "--tensors")
    assert (code, len(data["tensors"])) == (0, len(WEIGHTS))
    assert command("diff", path, save(WEIGHTS, tmp_path / "ours.ckpt"))[1]["same"] == len(WEIGHTS)
    for to in ("hf", "ckpt", "dcp"):
        assert command("export", path, tmp_path / to, "--to", to)[0] == 0
        assert_same(lightning_ckpt.load(tmp_path / to), WEIGHTS)


@pytest.mark.parametrize("write", [one_file, indexed, plain_dcp])
def test_it_opens_at_a_url(source, bucket, write):
    path = write(source)
    for file in source.iterdir():
        bucket.write(f"model/{file.name}", file.read_bytes())
    assert_same(lightning_ckpt.load(bucket / ("model" if path == source else f"model/{path.name}")), WEIGHTS)


def test_a_format_without_checksums_is_not_called_intact(source, command):  # noqa: F811
    code, data, text = command("verify", one_file(source))
    assert (code, data["has_checksums"]) == (0, False)
    assert "no checksums" in text


def load_raw(path, *, is_sharded, is_stock):
    strategy = ModelParallelStrategy(lambda module, mesh: fully_shard(module, mesh=mesh["data_parallel"]), 2, 1)
    fabric = L.Fabric(accelerator="cpu", **{"strategy": strategy, "devices": 2} if is_sharded else {})
    if not is_stock:
        lightning_ckpt.attach(fabric)
    fabric.launch()
    fabric.load_raw(path, module := fabric.setup(Net()))
    return whole(dict(module.state_dict()))


def test_fabric_loads_a_raw_safetensors_file_as_stock_does(source):
    assert_same(load_raw(one_file(source), is_sharded=False, is_stock=False), WEIGHTS)
    for is_stock in (True, False):
        assert_same(reuse_ranks(2, load_raw, one_file(source), is_sharded=True, is_stock=is_stock), [WEIGHTS] * 2)


def test_a_dcp_directory_gives_back_the_nested_state(source):
    module = Net()
    optimizer = torch.optim.Adam(module.parameters())
    module.layers(torch.ones(2, 5)).sum().backward()
    optimizer.step()
    state = {"model": WEIGHTS, "optimizer": optimizer.state_dict(), "step": 3, "names": ["a", "b"]}
    dcp.save(state, checkpoint_id=source)
    assert_same(lightning_ckpt.load(source), state)
    flip_bit_in(next(source.glob("*.distcp")), WEIGHTS["layers.2.weight"])
    for read in (lightning_ckpt.load, lightning_ckpt.verify):
        with pytest.raises(CorruptCheckpointError, match=r"model\.layers\.2\.weight"):
            read(source)


class Losses(L.Callback):
    """`Record` cannot look at FSDP1's weights before the first step."""

    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].item())


def fit(root, strategy, resume=None):
    record = Losses() if strategy.startswith("fsdp1") else Record()
    plugins = [lightning_ckpt.SafeCheckpointIO()] if resume else []
    options = {"epochs": 2 if resume else 1, "strategy": make_strategy(strategy), "plugins": plugins}
    make_trainer(root, every_epoch(root), record, **options).fit(Net(seed=bool(resume)), ckpt_path=resume)
    return record if strategy != "fsdp1 sharded" else record.losses


@pytest.mark.parametrize(("size", "strategy"), [(1, "auto"), (2, "ddp"), (2, "fsdp2")])
def test_lightnings_model_parallel_directory_resumes_under_any_strategy(tmp_path, size, strategy):
    stock, _ = reuse_ranks(2, fit, tmp_path / "stock", "fsdp2")
    assert (tmp_path / "stock/0.ckpt/meta.pt").exists()
    resumed = reuse_ranks(size, fit, tmp_path / "ours", strategy, tmp_path / "stock/0.ckpt")[0]
    assert_same(resumed.start["moments"], stock.end["moments"])
    assert_same(resumed.start["weights"], dict(lightning_ckpt.load(tmp_path / "stock/0.ckpt")["state_dict"]))
    assert_same(resumed.start["weights"]["layers.2.weight"], stock.end["weights"]["layers.2.weight"])
    assert (len(resumed.losses), resumed.start["lr"]) == (2, stock.end["lr"])


@pytest.mark.slow
def test_lightnings_two_kinds_of_directory_resume_under_each_others_strategy(tmp_path):
    reuse_ranks(2, fit, tmp_path / "fsdp1", "fsdp1 sharded")
    reuse_ranks(2, fit, tmp_path / "fsdp2", "fsdp2")
    for writer in ("fsdp1", "fsdp2"):
        path = tmp_path / writer / "0.ckpt"
        under_fsdp1 = reuse_ranks(2, fit, tmp_path / f"{writer}-a", "fsdp1 sharded", path)[0]
        under_fsdp2 = reuse_ranks(2, fit, tmp_path / f"{writer}-b", "fsdp2", path)[0]
        assert under_fsdp1 == pytest.approx(under_fsdp2.losses, rel=1e-5)
        saved = lightning_ckpt.load(path)
        assert_same(under_fsdp2.start["moments"], saved["optimizer_states"][0]["state"])


def dtypes_that_the_library_writes():
    for dtype in sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str):
        try:
            tensor = (torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % 2).view(dtype).view(3, 2)
            yield dtype, tensor, safetensors.torch.save({"a": tensor})
        except (KeyError, RuntimeError, safetensors.SafetensorError):
            continue


def test_our_dtype_table_is_the_librarys(tmp_path):
    written = {}
    for dtype, tensor, content in dtypes_that_the_library_writes():
        written[str(dtype)] = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["a"]["dtype"]
        (tmp_path / "a.safetensors").write_bytes(content)
        assert_same(lightning_ckpt.load(tmp_path / "a.safetensors"), {"a": tensor})
        path = save({"a": tensor}, tmp_path / "a.ckpt", layout="shards")
        assert_same(lightning_ckpt.load(path), {"a": tensor})
        assert_same([value for file in stored_tensors(path).values() for value in file.values()], [tensor])
    assert written == DTYPES


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.add(__file__, "model_config.yaml")


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "text")


def directory_with(*files):
    def write(path):
        for file in files:
            (path / file).parent.mkdir(parents=True, exist_ok=True)
            (path / file).write_text("{}")

    return write


def holding(content):
    return lambda path: path.write_bytes(content)


UNREADABLE = {
    "model.safetensors": (holding(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "a Git LFS pointer"),
    "download.ckpt": (holding(b"<!DOCTYPE html>\n<html></html>"), "a web page"),
    "a.gguf": (holding(b"GGUF\3\0\0\0" + bytes(64)), "a GGUF file"),
    "a.npy": (lambda path: numpy.save(path, numpy.ones(3)), "a NumPy array"),
    "a.npz": (lambda path: numpy.savez(path, a=numpy.ones(3)), "a NumPy .npz archive"),
    "a.pkl": (holding(pickle.dumps({"a": 1})), "a pickle that torch.save did not write"),
    "a.ckpt.gz": (holding(gzip.compress(b"anything")), "a compressed file"),
    "a.nemo": (write_tar, "a tar archive"),
    "a.zip": (write_zip, "a zip archive"),
    "config.json": (holding(b'{"hidden_size": 3}'), "a text file"),
    "deepspeed.ckpt": (directory_with("checkpoint/mp_rank_00_model_states.pt", "latest"), "DeepSpeed"),
    "no-weights": (directory_with("config.json"), "a model's directory without its weights"),
    "two-models": (directory_with("a.safetensors", "b.safetensors"), "several models' weights"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_we_cannot_read_is_named_for_what_it_is(tmp_path, command, name):  # noqa: F811
    write, kind = UNREADABLE[name]
    write(path := tmp_path / name)
    with pytest.raises(CheckpointError, match=kind) as caught:
        lightning_ckpt.load(path)
    assert not isinstance(caught.value, CorruptCheckpointError)
    code, _, text = command("verify", path)
    assert code == 1
    assert kind in text
    assert "damaged" not in text


def test_torchs_format_from_before_zip_files_is_not_called_damaged(tmp_path, command):  # noqa: F811
    torch.save(WEIGHTS, path := tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert_same(lightning_ckpt.load(path), WEIGHTS)
    assert "damaged" not in command("inspect", path)[2]


@pytest.mark.parametrize("write", [series, indexed])
@pytest.mark.parametrize("harm", ["gone", "cut"])
def test_an_unfinished_download_is_damage(source, write, harm):
    file = write(source) / SERIES[1]
    file.unlink() if harm == "gone" else file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CorruptCheckpointError, match=SERIES[1]):
        lightning_ckpt.load(source)


@pytest.mark.parametrize("name", ["../model.safetensors", "{outside}", "a/../../model.safetensors", ""])
def test_no_listing_leads_outside_its_directory(tmp_path, source, name):
    name = name.format(outside=one_file(tmp_path))
    with pytest.raises(CheckpointError, match="points outside its directory"):
        lightning_ckpt.load(write_index(source, [name, name]))
    listing = plain_dcp(tmp_path / "dcp") / ".metadata"
    metadata = pickle.loads(listing.read_bytes())
    next(iter(metadata.storage_data.values())).relative_path = name
    listing.write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match="points outside its directory"):
        lightning_ckpt.load(listing.parent)


def test_the_links_of_the_hubs_cache_are_followed(tmp_path, source):
    (source / "model.safetensors").symlink_to(one_file(tmp_path).rename(tmp_path / "blob"))
    assert_same(lightning_ckpt.load(source), WEIGHTS)
