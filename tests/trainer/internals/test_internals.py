"""Each private part of a library that `trainer/internals/` uses is still where we expect it."""

import ast
import inspect
from pathlib import Path
from pkgutil import resolve_name

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
TRAINER, GRPO = "transformers:Trainer", "trl:GRPOTrainer"
MOE = "transformers.integrations.moe"
STAGE_2 = "deepspeed.runtime.zero.stage_1_and_2"
STAGE_3 = "deepspeed.runtime.zero.stage3"
PARTITIONING = "deepspeed.runtime.zero.partition_parameters"

# By the module that uses them: an object, and what we pass to it.
CALLED = {
    "peft": {
        "peft.utils.transformers_weight_conversion:convert_peft_config_for_transformers": [
            "config",
            "model",
            None,
        ],
    },
    "torch": {"torch.cpu:_is_avx512_bf16_supported": [], "torch.cpu:_is_amx_tile_supported": []},
    "transformers": {
        f"{TRAINER}._prepare_input": ["self", "data"],
        f"{TRAINER}._prepare_inputs": ["self", "inputs"],
        "transformers:GenerationConfig._get_default_generation_params": [],
        "transformers:GenerationMixin._get_logits_processor": ["self", "config"],
        "transformers:GenerationMixin._prepare_generation_config": ["self", "config"],
        "transformers.cli.serving.utils:get_response_template": ["tokenizer", "config"],
        "transformers.conversion_mapping:get_model_conversion_mapping": ["model"],
        "transformers.core_model_loading:rename_source_key": [
            "key",
            "renamings",
            "converters",
            "prefix",
            "state",
        ],
        f"{MOE}:_grouped_mm": ["rows", "matrices", "ends"],
        f"{MOE}:get_best_experts_implementation": ["experts", "x", "chosen"],
        "transformers.utils.chat_template_utils:_compile_jinja_template": ["source"],
        "transformers.models.llama.modeling_llama:apply_rotary_pos_emb": ["q", "k", "cos", "sin"],
    },
    "trl": {
        f"{GRPO}._tokenize_prompts": ["self", "prompts"],
        f"{GRPO}._generate_and_score_completions": ["self", "rows"],
        "trl.trainer.utils:_ChunkedLogProbFunction.forward": [
            *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size", "cap", "scale"),
            *("outputs", "support_ids", "score_ids"),
        ],
    },
}
# By the module that relies on them: an object, and words that its source must hold.
MENTIONED = {
    "lm_eval": {
        f"lm_eval.{module}": ["from tqdm import tqdm"]
        for module in ("api.model", "api.task", "models.huggingface")
    },
    "peft": {
        "peft.utils.other:TrainableTokensWrapper": ["def original_module("],
        "peft.tuners.lora:ParamWrapper": ["def get_param(self)", "param = self.get_param()"],
    },
    "deepspeed": {
        "deepspeed.ops": ["__compatible_ops__"],
        PARTITIONING: [".ds_id =", ".ds_numel =", ".ds_tensor ="],
        STAGE_2: ["self.bit16_groups =", "self.single_partition_of_fp32_groups =", "._hp_mapping"],
        STAGE_3: ["self.grad_position =", "self.fp32_partitioned_groups_flat =", "def get_param_id("],
        "deepspeed.runtime.zero.parameter_offload": ["@instrument_w_nvtx", "def _start_of_forward_hook("],
        "deepspeed.utils.nvtx": ["def instrument_w_nvtx(func)"],
        "deepspeed.utils.tensor_fragment": ["lp_fragment_address", "hp_fragment_address"],
    },
    "transformers": {
        TRAINER: ["self._init_training_state(", "self._prepare_inputs(", "self._prepare_input(inputs)"],
        "transformers:PreTrainedConfig": ["def _attn_implementation("],
        "transformers.core_model_loading": [
            "model._weight_conversions =",
            "def was_used(",
            "def revert_weight_conversion(",
            *("def dot_natural_key(", "def add_tensor("),
        ],
        "transformers.utils.import_utils:requires": ["fun.__backends ="],
        "transformers.quantizers.auto": ['"bitsandbytes_4bit": Bnb4BitHfQuantizer'],
        "transformers.integrations.deepspeed": ["global _hf_deepspeed_config_weak_ref"],
        f"{MOE}:use_experts_implementation": [
            "experts_class.forward = forward",
            "experts_class._apply_gate =",
            *("self.has_gate =", "self.has_bias =", "self.is_transposed ="),
            *("self.has_post_expert_norm =", "self._is_expert_parallel ="),
        ],
        "transformers.models.llama.modeling_llama:LlamaAttention.forward": ["= apply_rotary_pos_emb("],
    },
    "trl": {
        "trl.kernels.chunked_logprob": ["return _TRITON_AVAILABLE and"],
        "trl.trainer.utils": ["_CHUNKED_LOGPROB_CHUNK_SIZE ="],
        "trl:DPOTrainer": ["self._prepare_dataset("],
        "trl:KTOTrainer": [
            "self._prepare_dataset(",
            "self._compute_kl_logps(model, batch)",
            "(KL_logps - ref_KL_logps).mean()",
        ],
        "trl:RewardTrainer": ["self._prepare_dataset("],
        GRPO: [
            "self._calculate_rewards(",
            "self._tokenize_prompts(",
            'self._metrics[mode]["reward"].append(',
        ],
    },
}


def cases(table):
    return [(library, *case) for library, each in table.items() for case in each.items()]


def find(library, name):
    try:
        return resolve_name(name)
    except (ImportError, AttributeError) as error:
        pytest.fail(f"an upgrade has moved {name} ({error}); adapt trainer/internals/{library}.py")


@pytest.mark.parametrize(("library", "name", "arguments"), cases(CALLED))
def test_a_private_function_still_takes_our_arguments(library, name, arguments):
    try:
        inspect.signature(find(library, name)).bind(*arguments)
    except TypeError as error:
        pytest.fail(f"an upgrade has changed {name} ({error}); adapt trainer/internals/{library}.py")


@pytest.mark.parametrize(("library", "name", "words"), cases(MENTIONED))
def test_a_private_attribute_is_still_used_by_its_library(library, name, words):
    source = inspect.getsource(find(library, name))
    gone = [each for each in words if each not in source]
    assert not gone, f"an upgrade has taken {gone} from {name}; adapt trainer/internals/{library}.py"


def private_uses(tree):
    """Attributes with an underscore or DeepSpeed's prefix that the file doesn't define, and such imports."""
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name)}
    own |= {n.attr for n in attributes if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
    inherited = {node.attr for node in attributes if ast.unparse(node.value) == "super()"}
    imported = {each.name for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names}
    names = ({node.attr for node in attributes} - own) | inherited | imported
    return {name for name in names if name.startswith(("_", "ds_")) and not name.endswith("__")}


def test_no_other_module_uses_a_librarys_private_parts():
    files = [
        file for package in ("stacks", "trainer", "tunestack") for file in (ROOT / package).rglob("*.py")
    ]
    trees = {file: ast.parse(file.read_text()) for file in files if "internals" not in file.parts}
    documented = {"_exit", "_asdict", "_replace"}  # of the standard library
    found = {file.name: uses for file, tree in trees.items() if (uses := private_uses(tree) - documented)}
    assert found == {}
