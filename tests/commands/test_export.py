"""Each export, opened by the library that it is for."""

import collections
import dataclasses
import enum
import json
import os

import lightning as L
import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from torch.distributed.fsdp import fully_shard

import lightning_ckpt
from lightning_ckpt.commands.main import main
from lightning_ckpt.formats.dcp import writer as dcp_writer
from tests.plugin.test_trainer import fit
from tests.support.compare import assert_same, whole
from tests.support.faults import listening
from tests.support.files import names, run_python, save
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import make_strategy, make_trainer

FORMATS = ["hf", "ckpt", "dcp", "megatron"]
STATE = {
    "state_dict": {
        "net.a": torch.arange(600.0),
        "net.b": torch.arange(300),
        "net.c": torch.ones(2, 150),
        "d": torch.ones(1),
    }
}


class FineTune(L.LightningModule):
    def __init__(self, source):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.llm = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
        self.temperature = torch.nn.Parameter(torch.ones(2), requires_grad=False)

    def configure_model(self):
        fully_shard(self.llm, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        return self.llm(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.llm.parameters(), lr=0.01)


TOKENS = torch.arange(100, 116).view(1, 16)


def fine_tune(source, root):
    module, plugins = FineTune(source), [lightning_ckpt.SafeCheckpointIO()]
    before = logits_of(module.llm)
    options = {"strategy": make_strategy("fsdp2"), "plugins": plugins, "enable_checkpointing": False}
    trainer = make_trainer(root, epochs=1, **options)
    trainer.fit(module.train(), torch.utils.data.DataLoader(TOKENS.repeat(4, 1)))
    trainer.save_checkpoint(root / "tuned.ckpt")
    return before, logits_of(module.llm)


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=TOKENS).logits


def open_pretrained(path):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(report.values())
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    return logits_of(model)


DOWNLOAD = """
import os
del os.environ["HF_HUB_OFFLINE"]
from huggingface_hub import hf_hub_download
for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"):
    try:
        files = [hf_hub_download(name, file) for file in ("config.json", "generation_config.json", "model.safetensors")]
    except Exception as error:
        continue
    print(os.path.dirname(files[0]))
    break
"""


@pytest.mark.slow
def test_a_fine_tuned_pretrained_model_gives_the_same_logits_from_pretrained(tmp_path, command):
    pytest.importorskip("transformers")
    if not (source := run_python("-c", DOWNLOAD).stdout.strip()):
        pytest.skip("neither SmolLM2 nor distilgpt2 can be downloaded from Hugging Face")
    before, after = run_ranks(2, fine_tune, source, tmp_path)[0]
    code, data, _ = command(
        "export", tmp_path / "tuned.ckpt", tmp_path / "hf", "--to", "hf", "--max-shard-size", "200MB"
    )
    assert (code, data["notes"][1]) == (0, "Left out 1 other tensors, such as 'temperature'.")
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 1
    assert "lm_head.weight" not in json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())["weight_map"]
    assert not torch.equal(before, after)
    assert torch.equal(run_ranks(1, open_pretrained, tmp_path / "hf")[0], after)


def exported_weights(directory):
    index = json.loads((directory / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: safetensors.torch.load_file(directory / file)[name] for name, file in index.items()}


def test_hf_takes_a_prefix_a_dtype_and_a_size(tmp_path, command, layout):
    options = ["--to", "hf", "--strip-prefix", "net", "--dtype", "bf16", "--max-shard-size", "3kB"]
    _, data, _ = command("export", save(STATE, tmp_path / "a.ckpt", layout=layout), tmp_path / "hf", *options)
    expected = {"a": torch.arange(600.0).bfloat16(), "b": torch.arange(300), "c": torch.ones(2, 150).bfloat16()}
    assert_same(exported_weights(tmp_path / "hf"), expected)
    assert names(tmp_path / "hf")[:2] == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert "no transformers config" in data["notes"][-1]


def fit_fp8(root, plugin):
    from examples.fp8_qwen3 import Qwen3

    options = {"plugins": [lightning_ckpt.SafeCheckpointIO()], "strategy": make_strategy("fsdp2")} if plugin else {}
    trainer = make_trainer(root, epochs=1, enable_checkpointing=False, **options)
    trainer.fit(module := Qwen3())
    trainer.save_checkpoint(root / "a.ckpt")
    return whole(dict(module.model.state_dict()))


@pytest.mark.parametrize(("ranks", "plugin"), [(2, True), (1, False)], ids=["ours", "stock"])
def test_fp8_training_weights_come_in_high_precision(tmp_path, command, ranks, plugin):
    pytest.importorskip("torchao")
    weights = reuse_ranks(ranks, fit_fp8, tmp_path, plugin)[0]
    command("export", tmp_path / "a.ckpt", tmp_path / "hf", "--to", "hf", "--strip-prefix", "model.")
    assert_same(exported_weights(tmp_path / "hf"), weights)
    assert (tmp_path / "hf/config.json").exists() == plugin


def test_quantized_state_comes_as_values_and_what_hides_its_values_is_refused(tmp_path, command, layout):
    quantization, optim = (
        pytest.importorskip("torchao.quantization"),
        pytest.importorskip("torchao.optim.subclass_8bit"),
    )
    weight, moment = quantization.to_nf4(torch.randn(128, 128)), optim.OptimState8bit.zeros((4096,), True)
    moment.copy_(torch.randn(4096))
    save({"state_dict": {"w": weight}, "moment": moment}, tmp_path / "a.ckpt", layout=layout)
    assert (
        "2 tensors were quantized"
        in command("export", tmp_path / "a.ckpt", tmp_path / "b.ckpt", "--to", "ckpt")[1]["notes"][0]
    )
    assert_same(
        torch.load(tmp_path / "b.ckpt"),
        {"state_dict": {"w": weight.get_original_weight()}, "moment": moment.dequantize()},
    )
    two = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor(torch.ones(2), torch.ones(2))
    for to in FORMATS:
        path = save({"state_dict": {"w": two}}, tmp_path / "c.ckpt", layout=layout)
        assert "part of a TwoTensor" in command("export", path, tmp_path / "out", "--to", to)[2]


RESUME_WITHOUT_THE_PLUGIN = """
import sys, torch
import lightning.pytorch.trainer.connectors.callback_connector as connector
sys.modules["lightning_ckpt"], connector._load_external_callbacks = None, lambda group: []  # as if it were uninstalled
from tests.support.training import Net, Record, make_trainer
make_trainer(sys.argv[1], record := Record(), epochs=3).fit(Net(seed=1), ckpt_path=sys.argv[1] + "/one.ckpt")
torch.save((record.start, len(record.losses)), sys.argv[1] + "/start.pt")
"""


def test_ckpt_and_dcp_resume_without_the_plugin(tmp_path, command):
    end = reuse_ranks(2, fit, tmp_path, "fsdp2")[0].end
    for to, name in (("ckpt", "one.ckpt"), ("dcp", "dcp")):
        assert command("export", tmp_path / "1.ckpt", tmp_path / name, "--to", to)[0] == 0
    run_python("-c", RESUME_WITHOUT_THE_PLUGIN, tmp_path)
    assert_same(torch.load(tmp_path / "start.pt"), (end, 2))
    for name in ("one.ckpt", "dcp"):
        assert_same(reuse_ranks(3, fit, tmp_path / "stock", "fsdp2", "stock", 3, tmp_path / name)[0].start, end)


def test_dcp_load_reads_chunks_into_plain_tensors(tmp_path, command, layout, monkeypatch):
    monkeypatch.setattr(dcp_writer, "_CHUNK", 1000)
    model = torch.nn.Linear(40, 30)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    state = {"model": dict(model.state_dict()), "optimizer": optimizer.state_dict()}
    command("export", save({**state, "step": 3}, tmp_path / "a.ckpt", layout=layout), tmp_path / "dcp", "--to", "dcp")
    blank = torch.utils._pytree.tree_map_only((torch.Tensor, float), lambda value: value * 0, state)
    blank["optimizer"]["param_groups"][0]["betas"] = (0.0, 0.0)
    dcp.load(blank, checkpoint_id=tmp_path / "dcp")
    assert_same(blank["model"], state["model"])
    assert_same(blank["optimizer"]["state"], state["optimizer"]["state"])
    assert blank["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    assert torch.load(tmp_path / "dcp/meta.pt") == {"step": 3}


@dataclasses.dataclass
class Settings:
    class Kind(enum.Enum):
        WIDE = 1

    kind: Kind
    sizes: set
    scale: torch.Tensor


def test_ckpt_keeps_every_object_without_importing_its_class(tmp_path, command, layout):
    tied, image = torch.nn.Parameter(torch.ones(3)), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = {
        "a": tied,
        "b": tied.detach(),
        "image": image,
        "fp8": torch.ones(2).to(torch.float8_e5m2),
        "conj": torch.tensor([1j]).conj(),
    }
    objects = [
        OmegaConf.create({"a": [1, {"b": "${a}"}]}),
        b"\xff",
        b"",
        range(3),
        torch.bfloat16,
        torch.Size([2]),
        os.path.join,
        2**80,
    ]
    settings = Settings(Settings.Kind.WIDE, {1, 2}, torch.arange(9.0))
    state = {
        "state_dict": tensors,
        "objects": objects,
        "settings": settings,
        "array": numpy.arange(3),
        "sparse": torch.eye(2).to_sparse(),
    }
    command("export", save(state, tmp_path / "a.ckpt", layout=layout), tmp_path / "b.ckpt", "--to", "ckpt")
    loaded = torch.load(tmp_path / "b.ckpt", weights_only=False)
    assert_same(loaded["state_dict"], tensors)
    assert loaded["state_dict"]["a"].data_ptr() == loaded["state_dict"]["b"].data_ptr()
    assert (loaded["state_dict"]["image"].stride(), loaded["objects"]) == (image.stride(), objects)
    assert_same(vars(loaded["settings"]), vars(settings))
    assert_same([loaded["array"].tolist(), loaded["sparse"]], [[0, 1, 2], state["sparse"]])


@pytest.mark.parametrize("to", FORMATS)
def test_nothing_is_overwritten_unasked_and_no_half_is_left(tmp_path, command, to):
    path, out = save(STATE, tmp_path / "a.ckpt"), tmp_path / "out"

    def export(*options):
        return command("export", path, out, "--to", to, *options)

    def content():
        return out.read_bytes() if out.is_file() else {name: (out / name).read_bytes() for name in names(out)}

    def fill_the_disk(event, arguments):
        if event == "os.rename" or (event == "open" and str(arguments[0]).endswith(("index.json", ".metadata"))):
            raise OSError(28, "No space left on device")

    with listening(fill_the_disk):
        assert ("No space left" in export()[2], names(tmp_path)) == (True, ["a.ckpt"])
    assert export()[0] == 0
    before = content()
    save({"state_dict": {"other": torch.ones(3)}}, path)
    assert "exists. Name another place, or pass --overwrite" in export()[2]
    with listening(fill_the_disk):
        assert export("--overwrite")[0] == 1
    assert (content(), names(tmp_path)) == (before, ["a.ckpt", "out"])
    assert (export("--overwrite")[0], content() != before) == (0, True)


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize("to", FORMATS)
def test_an_export_goes_from_a_store_to_a_store(tmp_path, bucket, command, to):
    path = save(STATE, bucket / "a.ckpt", layout="shards")
    with bucket.requests("deny", r"PUT .*/out(\?|.*(index|metadata))"):
        assert command("export", path, bucket / "out", "--to", to)[0] == 1
    assert bucket.objects("out") == []
    for out in (bucket / "out", tmp_path / "out"):
        assert command("export", path, out, "--to", to)[0] == 0
    for file in [tmp_path / "out"] if to == "ckpt" else (tmp_path / "out").iterdir():
        assert bucket.read(str(file.relative_to(tmp_path))) == file.read_bytes()
    assert "exists" in command("export", path, bucket / "out", "--to", to)[2]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("{root} --to hf --overwrite", "holds it"),
        ("{root}/a.ckpt --to ckpt --overwrite", "a.ckpt itself"),
        ("{root}/mine --to hf --overwrite", "holds 'tokenizer.json', which is no part of such an export"),
        ("{root}/mine/tokenizer.json --to hf --overwrite", "exists as a file, and this export is a directory"),
        ("{root}/out --to ckpt --dtype bf16", "--dtype has no meaning for --to ckpt"),
        ("{root}/out --to hf --strip-prefix nett", "They start with ['d', 'net']"),
        ("{root}/out --to hf --key model", "Give --key one of ['state_dict']"),
        ("{root}/out --to hf --dtype float16", "'d' has values too large for torch.float16"),
    ],
)
def test_a_wrong_request_is_refused_with_the_remedy(tmp_path, command, arguments, expected):
    save({"state_dict": STATE["state_dict"] | {"d": torch.tensor([1e5])}}, tmp_path / "a.ckpt")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/tokenizer.json").touch()
    code, _, error = command("export", tmp_path / "a.ckpt", *arguments.format(root=tmp_path).split())
    assert (code, expected in error) == (1, True)
    assert (names(tmp_path), names(tmp_path / "mine")) == (["a.ckpt", "mine"], ["tokenizer.json"])


@pytest.mark.parametrize(
    ("option", "valid"), [("--to=onnx", "hf"), ("--dtype=int4", "bfloat16"), ("--max-shard-size=big", "5GB")]
)
def test_a_wrong_value_names_the_valid_ones(capsys, option, valid):
    with pytest.raises(SystemExit):
        main(["export", "a", "b", "--to=hf", option])
    assert valid in capsys.readouterr().err.splitlines()[-1]


def test_an_export_goes_through_a_link_and_loses_no_config_of_the_users(tmp_path, command):
    path = save({"state_dict": {"net.a": torch.ones(1), "net.b": torch.ones(1)}}, tmp_path / "a.ckpt")
    (tmp_path / "disk").mkdir()
    (tmp_path / "out").symlink_to("disk")
    notes = command("export", path, tmp_path / "out", "--to", "hf")[1]["notes"]
    assert "--strip-prefix net" in notes[1]
    (tmp_path / "disk/config.json").write_text("mine")
    assert "this export would lose" in command("export", path, tmp_path / "out", "--to", "hf", "--overwrite")[2]
    assert (len(names(tmp_path / "disk")), (tmp_path / "out").is_symlink()) == (3, True)


@pytest.mark.filterwarnings("ignore:.*quantized")
def test_unusual_stock_files(tmp_path, command):
    def stock(name, values):
        weights = collections.defaultdict(None, {"q": torch.quantize_per_tensor(values, 0.5, 0, torch.qint8)})
        torch.save({"state_dict": weights, "kind": Settings.Kind.WIDE}, tmp_path / name, pickle_protocol=4)
        return tmp_path / name

    first = stock("a.ckpt", torch.ones(4))
    assert command("diff", first, stock("b.ckpt", torch.zeros(4)))[0] == 1
    assert "part of a qtensor" in command("export", first, tmp_path / "hf", "--to", "hf")[2]
    command("export", first, tmp_path / "c.ckpt", "--to", "ckpt")
    loaded = torch.load(tmp_path / "c.ckpt", weights_only=False)
    assert (loaded["state_dict"]["q"].dequantize().tolist(), loaded["kind"]) == ([1] * 4, Settings.Kind.WIDE)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"state_dict": collections.defaultdict(None, {"w": torch.ones(3)})}, first)
    assert command("inspect", first)[1]["health"] == "unchecked"
    command("export", first, tmp_path / "dcp", "--to", "dcp")
    dcp.load(blank := {"state_dict": {"w": torch.zeros(3)}}, checkpoint_id=tmp_path / "dcp")
    assert blank["state_dict"]["w"].tolist() == [1] * 3
