"""Writes the Python program, in a model's card, that loads and asks the model as scoring did."""

from trainer.card.saved import Adapter, SavedModel
from trainer.spec.vllm import DTYPES

FOLDER = 'folder = "."  # this folder, or its repository on the Hub'
BASE = "base = config.base_model_name_or_path  # or wherever a copy of the base model is"
# The configs that unpack a base model's stored weights, as training does.
UNPACKING = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
FOUR_BITS = """\
quantization = BitsAndBytesConfig(  # the adapter was trained on 4-bit weights
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype="{dtype}",
)"""
NO_REPACKING = """\
for layer in model.modules():
    layer.support_avx512bf16_for_cpu = False  # or bitsandbytes computes more coarsely on some CPUs"""
ROUND_EXPERTS = """\
for name, weight in model.named_parameters():  # the experts had 4 bits too, which transformers leaves out
    if ".experts." in name and weight.dim() == 3:
        for expert in weight.data.view(len(weight), -1, 64):
            expert.copy_(dequantize_4bit(*quantize_4bit(expert, compress_statistics=True, quant_type="nf4")))
"""
RESIZE = "model.resize_token_embeddings(max(len(tokenizer), model.get_input_embeddings().num_embeddings))"
RATE = """\
model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
print(model(**inputs.to(model.device)).logits.item())  # the higher, the better the answer"""


def snippet(saved: SavedModel, new_tokens: int) -> str:
    """`new_tokens` is the room for the answer."""
    names, loading = _loading(saved)
    imports = ["from peft import PeftConfig, PeftModel"] if saved.adapter else []
    if saved.adapter and saved.adapter.has_four_bit_experts:
        imports.insert(0, "from bitsandbytes.functional import dequantize_4bit, quantize_4bit")
    imports.append(f"from transformers import {', '.join(sorted(names))}")
    if saved.prompting.images:
        imports.append("from transformers.image_utils import load_image")
    asking = _rating(saved) if saved.recipe.task_spec.is_reward_model else _answering(saved, new_tokens)
    return "\n".join([*imports, "", FOLDER, *loading, "", 'prompt = "Hello"', *asking])


def _loading(saved: SavedModel) -> tuple[list[str], list[str]]:
    """Returns the names that it takes from transformers, and its lines."""
    remote = ["trust_remote_code=True"] if saved.recipe.trust_remote_code else []
    loader = "AutoModelForImageTextToText" if saved.vision else "AutoModelForCausalLM"
    options = [f'dtype="{DTYPES[saved.precision]}"', 'device_map="auto"', *remote]
    if saved.recipe.task_spec.is_reward_model:
        loader, options = "AutoModelForSequenceClassification", ["num_labels=1", *options]
    names = [loader, "AutoTokenizer"]
    lines = [_call("tokenizer = AutoTokenizer.from_pretrained", "folder", *remote)]
    if saved.prompting.images:
        names.append("AutoProcessor")
        lines.append(_call("processor = AutoProcessor.from_pretrained", "folder", 'backend="pil"', *remote))
    if not saved.adapter:
        return names, [*lines, _call(f"model = {loader}.from_pretrained", "folder", *options)]
    lines += ["config = PeftConfig.from_pretrained(folder)", BASE]
    if quantization := _quantization(saved, saved.adapter):
        names.append(quantization[0])
        lines.append(quantization[1])
        options.append("quantization_config=quantization")
    lines.append(_call(f"model = {loader}.from_pretrained", "base", "revision=config.revision", *options))
    if saved.recipe.method == "qlora":
        lines.append(NO_REPACKING)
    if saved.adapter.has_four_bit_experts:
        lines.append(ROUND_EXPERTS.rstrip())
    if saved.adapter.has_token_rows:
        lines.append(RESIZE)
    return names, [*lines, "model = PeftModel.from_pretrained(model, folder)"]


def _quantization(saved: SavedModel, adapter: Adapter) -> tuple[str, str] | None:
    """Returns the name of the config with which training loaded the base, and the line that makes it."""
    if saved.recipe.method == "qlora":
        return "BitsAndBytesConfig", FOUR_BITS.format(dtype=DTYPES[saved.precision])
    stored = adapter.base_config.get("quantization_config") or {}
    if name := UNPACKING.get(stored.get("quant_method", "")):
        return name, f"quantization = {name}(dequantize=True)"
    return None


def _answering(saved: SavedModel, new_tokens: int) -> list[str]:
    options = [f"max_new_tokens={new_tokens}", "do_sample=False", "repetition_penalty=1.0"]
    if saved.adapter and saved.adapter.stops:
        options.append(f"eos_token_id={list(saved.adapter.stops)}")
    return [
        *_inputs(saved),
        _call("tokens = model.generate", "**inputs.to(model.device)", *options),
        'print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]


def _inputs(saved: SavedModel) -> list[str]:
    if not saved.chat:
        return ['inputs = tokenizer(prompt, return_tensors="pt")']
    lines, arguments = [], ["messages", "add_generation_prompt=True", *_template_arguments(saved)]
    if saved.prompting.tools:
        lines.append("tools = None  # or their JSON schemas, as the rows have them")
        arguments.append("tools=tools")
    if not saved.prompting.images:
        return [
            *lines,
            'messages = [{"role": "user", "content": prompt}]',
            _call("inputs = tokenizer.apply_chat_template", *arguments, 'return_tensors="pt"'),
        ]
    return [
        *lines,
        'image = load_image("picture.png")',
        'messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]',
        _call("text = tokenizer.apply_chat_template", *arguments, "tokenize=False"),
        'inputs = processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt")',
        "inputs = inputs.to(dtype=model.dtype)",
    ]


def _rating(saved: SavedModel) -> list[str]:
    if not saved.chat:
        return ['inputs = tokenizer(prompt + " there" + tokenizer.eos_token, return_tensors="pt")', RATE]
    arguments = ["messages", *_template_arguments(saved), 'return_tensors="pt"']
    return [
        'messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "Hi"}]',
        _call("inputs = tokenizer.apply_chat_template", *arguments),
        RATE,
    ]


def _template_arguments(saved: SavedModel) -> list[str]:
    arguments = dict(saved.prompting.template_arguments)
    return [f"**{arguments!r}"] if arguments else []


def _call(function: str, *arguments: str) -> str:
    line = f"{function}({', '.join(arguments)})"
    return line if len(line) <= 100 else f"{function}(\n    {', '.join(arguments)}\n)"
