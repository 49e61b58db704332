"""The model and the rows that both sides get."""

import json
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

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
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <end> {% endfor %}"
    "{{ 'assistant ' if add_generation_prompt }}"
)
WORDS = "the of and to in is that it for on with as was by at from this not are or".split()  # noqa: SIM905
LONG = 2048
BATCH = {"short": 32, "long": 4} if torch.cuda.is_available() else {"short": 8, "long": 2}


def model_folder(model, layers, folder):
    """Random weights are made here, with a tokenizer of whole words, so that nothing is downloaded."""
    if model != RANDOM:
        return model
    folder = folder / f"{RANDOM}-{layers}"
    if not folder.exists():
        save_tokenizer(folder)
        config = LlamaConfig(**LLAMA_8B | {"num_hidden_layers": layers}, bos_token_id=None, eos_token_id=1)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        torch.cuda.empty_cache()
    return str(folder)


def save_tokenizer(folder):
    words = ["<unknown>", "<end>", "user", "assistant", *WORDS]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def recipe_of(model, kind, method, steps, data, folder):
    train = {"max_steps": steps, "global_batch_size": BATCH[kind], "max_length": LONG, "shuffle": False}
    train |= {"schedule": "constant", "warmup_ratio": 0, "precision": "bf16" if has_fast_bf16() else "fp32"}
    recipe = Recipe(model=model, method=method, data={"train": data or _random_chats(folder)}, train=train)
    if kind == "long":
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
    tokenizer, count = AutoTokenizer.from_pretrained(recipe.model), recipe.train.max_steps * BATCH["long"]
    answers = [label for row in _tokenized(recipe, folder) for label in row["labels"] if label != IGNORED]

    def text(row):
        written = tokenizer.decode(answers[row * LONG :][: 2 * LONG], skip_special_tokens=True)
        while len(ids := tokenizer.encode(written)) >= LONG:  # or its end token would begin another row
            written = tokenizer.decode(ids[: min(LONG, len(ids)) - 1], skip_special_tokens=True)
        return written

    return write(folder / "long.jsonl", ({"text": text(row)} for row in range(count)))


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)
