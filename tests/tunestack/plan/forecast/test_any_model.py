"""A model whose arithmetic isn't known is sized from its files' headers, wherever they are."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stacks.workloads.workload import Workload
from stacks.workspace import Workspace
from tests.fixtures.configs import LLAMA_70B
from trainer.errors import BadInput
from tunestack.plan.forecast.diagnosis import refusals
from tunestack.plan.forecast.models import ModelFinder
from tunestack.plan.forecast.run import Forecast

GIB = 2**30
MIXTURE = {
    "model_type": "qwen3_moe",
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "dtype": "bfloat16",
}
PARAMETERS, ACTIVE = 30_532_122_624, 3_353_032_704  # Qwen3-30B-A3B's


def mixture(layers=48, experts=128):
    weights = {"model.embed_tokens": (151936, 2048), "lm_head": (151936, 2048), "model.norm": (2048,)}
    layer = {"input_layernorm": (2048,), "post_attention_layernorm": (2048,), "mlp.gate": (experts, 2048)}
    attention = {"q_proj": (4096, 2048), "k_proj": (512, 2048), "v_proj": (512, 2048), "o_proj": (2048, 4096)}
    layer |= {
        f"self_attn.{n}": sizes for n, sizes in (attention | {"q_norm": (128,), "k_norm": (128,)}).items()
    }
    expert = {"gate_proj": (768, 2048), "up_proj": (768, 2048), "down_proj": (2048, 768)}
    layer |= {f"mlp.experts.{e}.{name}": sizes for e in range(experts) for name, sizes in expert.items()}
    weights |= {f"model.layers.{n}.{name}": sizes for n in range(layers) for name, sizes in layer.items()}
    return {f"{name}.weight": sizes for name, sizes in weights.items()}


def header(weights, dtype="BF16"):
    """The start of a safetensors file. A forecast that read any further would fail."""
    tensors, end = {}, 0
    for name, sizes in weights.items():
        start, end = end, end + math.prod(sizes) * {"BF16": 2, "I32": 4, "U8": 1}[dtype]
        tensors[name] = {"dtype": dtype, "shape": sizes, "data_offsets": [start, end]}
    text = json.dumps(tensors).encode()
    return len(text).to_bytes(8, "little") + text


def files_of(weights):
    halves = {
        "a.safetensors": dict(list(weights.items())[:9]),
        "b.safetensors": dict(list(weights.items())[9:]),
    }
    index = {"weight_map": {key: file for file, half in halves.items() for key in half}}
    stated = {"config.json": MIXTURE, "model.safetensors.index.json": index}
    files = {name: json.dumps(content).encode() for name, content in stated.items()}
    return files | {name: header(half) for name, half in halves.items()}


SMALL = mixture(layers=2, experts=16)
SMALL_PARAMETERS = sum(map(math.prod, SMALL.values()))


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def adapter_of(base):
    config = {"base_model_name_or_path": base, "r": 64, "target_modules": ["q_proj"]}
    return {"adapter_config.json": json.dumps(config).encode()}


def online(workspace, model):
    workspace.experiment(model=model, environments=["dev"], compute={"pool": "l4"})
    return Forecast.of(Workload(workspace.target(), workspace.load(env="dev")), ModelFinder())


def test_a_30b_mixture_fits_one_l4_only_in_four_bits(workspace, forecast):
    write(workspace.root / "model", files_of(mixture()))
    found = forecast(MIXTURE, rows=2, method="lora", compute={"sharding": "ddp"})
    shape = found.fit.model.shape
    assert (shape.parameters, shape.active_parameters) == (PARAMETERS, ACTIVE)
    assert found.fit.need.parts["weights"] > 55 * GIB and "doesn't fit" in refusals([found])[0].message
    found = forecast(MIXTURE, method="qlora")
    assert not refusals([found]) and not found.fit.layout.offload
    assert 16 * GIB < found.fit.need.parts["weights"] < 17 * GIB


def with_pool(workspace, gpu, count):
    pools = {"large": {"gpu": gpu, "gpus_per_node": count, "disk_gb": 400}}
    workspace.write(
        "environments/dev.yaml",
        json.dumps({"project": "my-project", "region": "us-central1", "pools": pools}),
    )
    return {"pool": "large"}


def test_a_70b_qlora_fits_four_l4s(workspace, forecast):
    found = forecast(LLAMA_70B, method="qlora", compute=with_pool(workspace, "l4", 4))
    assert found.verdict == "fits" and found.fit.layout.in_words.startswith("fsdp, gradient checkpointing")


def test_gpt_oss_120b_fits_eight_h100s_unpacked(workspace, forecast):
    plain = {"model.embed_tokens.weight": (201088, 2880), "lm_head.weight": (201088, 2880)}
    attention = {"q": (4096, 2880), "k": (512, 2880), "v": (512, 2880), "o": (2880, 4096)}
    packed = {}
    for layer in (f"model.layers.{n}" for n in range(36)):
        plain |= {f"{layer}.self_attn.{name}_proj.weight": sizes for name, sizes in attention.items()}
        plain[f"{layer}.mlp.router.weight"] = 128, 2880
        for name, outputs in ("gate_up_proj", 5760), ("down_proj", 2880):
            packed[f"{layer}.mlp.experts.{name}_blocks"] = 128, outputs, 90, 16
            packed[f"{layer}.mlp.experts.{name}_scales"] = 128, outputs, 90
    index = {"weight_map": dict.fromkeys(plain, "a.safetensors") | dict.fromkeys(packed, "b.safetensors")}
    files = {"a.safetensors": header(plain), "b.safetensors": header(packed, "U8")}
    write(workspace.root / "model", files | {"model.safetensors.index.json": json.dumps(index).encode()})
    config = {"model_type": "gpt_oss", "num_experts_per_tok": 4, "num_attention_heads": 64}
    config["quantization_config"] = {"quant_method": "mxfp4"}
    found = forecast(config, compute=with_pool(workspace, "h100", 8))
    assert found.fit.model.shape.parameters == pytest.approx(116.8e9, rel=0.001)
    assert found.verdict == "fits" and found.fit.layout.shards_weights and not found.fit.layout.offload


def test_quantised_files_count_each_packed_value(workspace, forecast):
    weights = {f"model.layers.{n}.mlp.up_proj.qweight": (512, 8192) for n in range(2)}
    files = files_of(
        {"model.embed_tokens.weight": (1000, 4096), "model.layers.0.mlp.up_proj.scales": (32, 8192)}
    )
    index = json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}).encode()
    write(
        workspace.root / "model",
        files | {"b.safetensors": header(weights, "I32"), "model.safetensors.index.json": index},
    )
    shape = forecast(
        {"model_type": "llama", "quantization_config": {"quant_method": "gptq", "bits": 4}}
    ).fit.model.shape
    assert (shape.parameters, shape.stored_bits) == (1000 * 4096 + 2 * 4096 * 8192, 4)


def test_weights_in_pytorchs_own_format_count_by_their_size(workspace, forecast):
    write(workspace.root / "model", {"pytorch_model.bin": bytes(20_000)})
    assert forecast(MIXTURE).fit.model.shape.parameters == 10_000


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"b.safetensors": b"version https://git-lfs"}, "no safetensors file"),
        ({"b.safetensors": header(SMALL)[:99]}, "can't be read"),
        (
            {"model.safetensors.index.json": b'{"weight_map": {"a": "a.safetensors", "c": "c"}}'},
            "c is missing",
        ),
    ],
)
def test_damaged_files_give_a_reason_and_no_figure(workspace, forecast, damage, reason):
    write(workspace.root / "model", files_of(SMALL) | damage)
    assert reason in forecast(MIXTURE).no_forecast


def test_an_adapter_has_its_bases_size_and_its_own_rank(workspace, forecast):
    write(workspace.root / "model", files_of(SMALL))
    write(workspace.root / "runs/first/0123/model", adapter_of(str(workspace.root / "model")))
    fit = forecast(MIXTURE, model="run://first/0123").fit
    assert (fit.model.shape.parameters, fit.footprint.trained) == (SMALL_PARAMETERS, 2 * 64 * (2048 + 4096))


@pytest.mark.parametrize("by_hash", [False, True])
def test_a_child_trains_the_adapter_of_a_parent_that_has_not_run(workspace, forecast, by_hash):
    forecast()
    workspace.experiment(
        "first", model="model", lora={"rank": 64}, environments=["dev"], compute={"pool": "l4"}
    )
    first = workspace.load(name="first", env="dev")
    workspace.experiment(
        model=f"run://{first.id if by_hash else 'first'}", environments=["dev"], compute={"pool": "l4"}
    )
    models = ModelFinder(offline=True, runs=Workspace.load(workspace.root).runs("dev"))
    parent, child = (
        Forecast.of(Workload(workspace.target(), run), models) for run in (first, workspace.load(env="dev"))
    )
    assert child.fit.footprint.trained == parent.fit.footprint.trained > 10**8


def test_a_model_in_a_bucket_and_an_earlier_run_on_it(workspace, google):
    own = workspace.target().bucket
    folders = {
        ("models", "moe"): files_of(SMALL),
        (own, "runs/first/0123/model"): adapter_of("/mnt/gs/models/moe"),
    }
    for (bucket, folder), files in folders.items():
        google.resources[f"storage/b/{bucket}"] = {"name": bucket}
        google.objects.update({(bucket, f"{folder}/{name}"): content for name, content in files.items()})
    for model in "gs://models/moe", "run://first/0123":
        assert online(workspace, model).fit.model.shape.parameters == SMALL_PARAMETERS
    assert "has no config.json" in online(workspace, "gs://models/other").no_forecast


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(404 if content is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if content is None else {"ETag": f'"{len(content)}"'}
        for name, value in (
            headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(content or "")}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        return content or b""

    def do_GET(self):
        assert "Range" in self.headers or not self.path.endswith(".safetensors")
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_the_hubs_headers_are_read_once_and_then_serve_offline(workspace):
    workspace.experiment(model="org/moe", environments=["dev"], compute={"pool": "l4"})
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = files_of(SMALL)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(workspace.root / "hf")}
        hub |= {"HF_TOKEN": "", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        asked = json.loads(workspace.tunestack("check", "--json", **hub).stdout)["runs"]
        server.shutdown()
    assert asked[0]["device_bytes_by_part"]["weights"] > 2 * SMALL_PARAMETERS
    assert json.loads(workspace.tunestack("check", "--json", "--offline", **hub).stdout)["runs"] == asked
    assert not list((workspace.root / "hf").rglob("*.safetensors"))


def test_an_adapters_new_tokens_rule_out_zero3_but_not_fsdp(forecast):
    assert forecast(LLAMA_70B, special_tokens=["<a>"]).fit.layout.sharding == "fsdp"
    with pytest.raises(BadInput, match="zero3 can't train single rows"):
        forecast(special_tokens=["<a>"], compute={"sharding": "zero3"})
