"""The GPU's command line, given to the parser of the very release of vLLM whose image is pinned."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from stacks.workloads.serving.engines import VLLM_VERSION
from stacks.workloads.serving.manifests import template
from tests.fixtures.frameworks import python_with
from tests.fixtures.pins import LLAMA_8B, ON_THE_HUB, pin, promoted
from trainer.chat.vllm_parsers import TOOL_PARSERS
from trainer.spec.vllm import NOT_IN_FP16, RANKS

pytestmark = pytest.mark.frameworks

# What its parser imports, beside our own packages. All that it asks for would be many GB, for CUDA.
REQUIREMENTS = f"""vllm=={VLLM_VERSION}
apache-tvm-ffi==0.1.11 blake3==1.0.12 cbor2==6.4.0 ijson==3.6.0 llguidance==1.7.6 meteorjson==3.13.0
mistral_common==1.13.1 msgspec==0.23.0 oss-harmony==0.0.12 partial-json-parser==0.2.1.1.post7
prometheus_client==0.27.0 prometheus-fastapi-instrumentator==8.1.1 pybase64==1.6.0 pycountry==26.2.16
pydantic-extra-types==2.11.1 pyzmq==27.3.0 tiktoken==0.14.0 uvloop==0.24.0 xgrammar==0.2.9
""".split()
PARSE = """
import json, sys
import vllm.envs, vllm.platforms
from vllm.platforms.cpu import CpuPlatform
vllm.platforms._current_platform = CpuPlatform()
from vllm.config.lora import LoRAConfig
from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS as not_in_fp16
from vllm.entrypoints.common import cli_args
from vllm.reasoning import ReasoningParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, parsed = cli_args.make_arg_parser(FlexibleArgumentParser()), []
for words in json.load(sys.stdin):
    assert {word for word in words if word.startswith("--")} <= parser._option_string_actions.keys()
    given = parser.parse_args(words)
    cli_args.validate_parsed_serve_args(given)
    cli_args.validate_api_server_args(given)
    assert given.reasoning_parser in ("", *ReasoningParserManager.list_registered())
    LoRAConfig(max_lora_rank=given.max_lora_rank)
    parsed.append(vars(given) | {"lora_modules": [[m.name, m.path] for m in given.lora_modules or ()]})
with open(sys.argv[1], "w") as file:
    facts = {"variables": list(vllm.envs.environment_variables), "not_in_fp16": list(not_in_fp16)}
    json.dump({"commands": parsed} | facts, file, default=str)
"""


def test_vllm_takes_each_command_as_it_is_meant(workspace, tmp_path):
    thinking = {"template_arguments": {"enable_thinking": False}, "trust_remote_code": True}
    models = [
        promoted(size=LLAMA_8B, **thinking),
        promoted(adapter=ON_THE_HUB),
        *(promoted(adapter={"rank": rank}, precision="fp32") for rank in RANKS),
        *(
            promoted(parsers=["--enable-auto-tool-choice", "--tool-call-parser", each])
            for each in TOOL_PARSERS
        ),
        *(promoted(parsers=["--reasoning-parser", each]) for each in ("qwen3", "deepseek_r1", "gemma4")),
    ]
    engines = [
        template(pin(workspace.root, each, pool="l4", gpus=2))["spec"]["containers"][0] for each in models
    ]
    python = python_with("vllm", "--no-deps", "--no-compile", *REQUIREMENTS)
    [packages] = python.parents[1].glob("lib/*/site-packages")
    Path(packages, "ours.pth").write_text(sysconfig.get_path("purelib"))
    variables = {each["name"]: each["value"] for each in engines[0]["env"]} | {"HOME": str(tmp_path)}
    subprocess.run(
        [python, "-c", PARSE, tmp_path / "parsed.json"],
        input=json.dumps([each["args"] for each in engines]).encode(),
        env=os.environ | variables | {"HF_HUB_OFFLINE": "1"},
        check=True,
    )
    found = json.loads((tmp_path / "parsed.json").read_text())
    assert {name for name in variables if name.startswith("VLLM_")} <= set(found["variables"])
    assert set(found["not_in_fp16"]) == set(NOT_IN_FP16)
    whole, on_the_hub, on_a_folder, *_ = found["commands"]
    assert (
        whole.items()
        >= {
            "model_tag": "/mnt/model/run/model",
            "served_model_name": ["router"],
            "dtype": "bfloat16",
            "max_model_len": 8192,
            "tensor_parallel_size": 2,
            "override_generation_config": {"temperature": 0, "repetition_penalty": 1},
            "default_chat_template_kwargs": {"enable_thinking": False},
            "trust_remote_code": True,
            "port": engines[0]["ports"][0]["containerPort"],
        }.items()
    )
    assert (
        on_the_hub.items()
        >= {
            "model_tag": "org/base",
            "revision": ON_THE_HUB["revision"],
            "enable_lora": True,
            "middleware": ["tunestack_adapter_only.AdapterOnly"],
            "max_lora_rank": 16,
            "lora_modules": [["router", "/mnt/model/run/model"]],
            "tokenizer": "/mnt/model/run/model",
            "trust_remote_code": False,
        }.items()
    )
    assert (on_a_folder["model_tag"], on_a_folder["dtype"]) == ("/mnt/model/base", "float32")
