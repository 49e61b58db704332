"""The model and the rows that both sides get."""

import json
import random
from itertools import cycle, islice, product

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from trainer.datasets.rows import IGNORED
from trainer.model.plan import has_fast_bf16
from trainer.spec import Recipe
from trainer.tokenize import prepare

SMOLLM, RANDOM = "HuggingFaceTB/SmolLM2-135M-Instruct", "random-llama-8b"
LLAMA_8B = {
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
QWEN3_30B_A3B = {
    "num_hidden_layers": 48,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
MIXTURE, TINY, TINY_MIXTURE = "random-qwen3-30b-a3b", "random-tiny", "random-tiny-mixture"
RANDOM_MODELS = {
    RANDOM: LLAMA_8B | {"model_type": "llama"},
    MIXTURE: QWEN3_30B_A3B | {"model_type": "qwen3_moe"},
    TINY: LLAMA_8B | _TINY | {"model_type": "llama", "intermediate_size": 128},
    TINY_MIXTURE: QWEN3_30B_A3B
    | _TINY
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 64, "num_experts": 16},
}
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <end> {% endfor %}"
    "{{ 'assistant ' if add_generation_prompt }}"
)
WORDS = "the of and to in is that it for on with as was by at from this not are or".split()  # noqa: SIM905
# By the kind of row: its greatest length, and how many are in a step.
LENGTHS = {"short": 2048, "long": 2048, "4k": 4096, "16k": 16384}
BATCH = {"short": 32, "long": 4, "4k": 4, "16k": 1}
if not torch.cuda.is_available():
    BATCH = {"short": 8, "long": 2, "4k": 1, "16k": 1}
CASES = ["-".join(case) for case in product(LENGTHS, ("lora", "qlora", "full"), "12")]


def config_of(model, layers):
    """Of one of the random models."""
    sizes = RANDOM_MODELS[model] | {"num_hidden_layers": layers}
    return AutoConfig.for_model(**sizes, bos_token_id=None, eos_token_id=1)


def model_folder(model, layers, folder):
    """Random weights are made here, with a tokenizer of whole words, so that nothing is downloaded."""
    if model not in RANDOM_MODELS:
        return model
    folder = folder / f"{model}-{layers}"
    if not (folder / "tokenizer.json").exists():  # which comes last, since a time-out may cut this short
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            config = config_of(model, layers)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        save_tokenizer(folder)
        torch.cuda.empty_cache()
    return str(folder)


def save_tokenizer(folder):
    words = ["<unknown>", "<end>", "user", "assistant", *WORDS]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def recipe_of(model, kind, method, steps, data, folder):
    train = {
        "max_steps": steps,
        "global_batch_size": BATCH[kind],
        "max_length": LENGTHS[kind],
        "shuffle": False,
    }
    train |= {"schedule": "constant", "warmup_ratio": 0, "precision": "bf16" if has_fast_bf16() else "fp32"}
    recipe = Recipe(model=model, method=method, data={"train": data or _random_chats(folder)}, train=train)
    if kind != "short":
        recipe = Recipe(model=model, method=method, data={"train": _long_rows(recipe, folder)}, train=train)
    return recipe.with_train({"learning_rate": recipe.learning_rate})  # so that both sides have the same


def steps_of(recipe, folder):
    """Each step's rows, as the trainer tokenizes them."""
    rows, size = (
        _tokenized(recipe, folder).select_columns(["input_ids", "labels"]),
        recipe.train.global_batch_size,
    )
    return [[rows[step * size + row] for row in range(size)] for step in range(recipe.train.max_steps)]


def _tokenized(recipe, folder):
    return prepare(recipe, AutoTokenizer.from_pretrained(recipe.model), folder / "cache").train


def _random_chats(folder):
    draw = random.Random(0)

    def words(mean):
        return " ".join(draw.choices(WORDS, k=1 + min(600, int(draw.expovariate(1 / mean)))))

    return write(
        folder / "short.jsonl", ({"instruction": words(20), "output": words(140)} for _ in range(2000))
    )


def _long_rows(recipe, folder):
    """The answers, run together into texts of the greatest length."""
    tokenizer, length = AutoTokenizer.from_pretrained(recipe.model), recipe.train.max_length
    count = recipe.train.max_steps * recipe.train.global_batch_size
    answers = [label for row in _tokenized(recipe, folder) for label in row["labels"] if label != IGNORED]

    def text(row):
        ids = islice(cycle(answers), row * length, (row + 2) * length)
        written = tokenizer.decode(list(ids), skip_special_tokens=True)
        while len(ids := tokenizer.encode(written)) >= length:  # or its end token would begin another row
            written = tokenizer.decode(ids[: min(length, len(ids)) - 1], skip_special_tokens=True)
        return written

    return write(folder / "long.jsonl", ({"text": text(row)} for row in range(count)))


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)
