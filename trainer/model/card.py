"""Writes a model card: the held-out results, a snippet that runs the model, and its settings."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from pydantic import ValidationError

from trainer.model.card_results import results_section
from trainer.recipe import Recipe, Settings
from trainer.run_folder import MODEL, RESULT_JSON, RUN_JSON, TRAINED_BY_US, read_json

FOLDER = 'folder = "."  # this folder, or its id on the Hub'
SNIPPET = """\
```python
{imports}

{folder}
tokenizer = AutoTokenizer.from_pretrained(folder{options})
{load}
prompt = "Hello"
{inputs}
{use}
```"""
GENERATE = """\
tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
RATE = """\
model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
print(model(**inputs).logits.item())  # the higher, the better the answer"""
# The imports and the code that load a result, by whether it is an adapter and has a vision tower.
LOADERS = {
    (False, False): (
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "model = AutoModelForCausalLM.from_pretrained(folder{options})",
    ),
    (False, True): (
        "from transformers import AutoModelForImageTextToText, AutoTokenizer",
        "model = AutoModelForImageTextToText.from_pretrained(folder{options})",
    ),
    (True, False): (
        "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer",
        "model = AutoPeftModelForCausalLM.from_pretrained(folder{options})",
    ),
    (True, True): (
        "from peft import PeftConfig, PeftModel\n"
        "from transformers import AutoModelForImageTextToText, AutoTokenizer",
        "config = PeftConfig.from_pretrained(folder)\n"
        "base = AutoModelForImageTextToText.from_pretrained(\n"
        "    config.base_model_name_or_path, revision=config.revision{options}\n)\n"
        "{resize}model = PeftModel.from_pretrained(base, folder)",
    ),
}
RESIZE = "base.resize_token_embeddings(max(len(tokenizer), base.get_input_embeddings().num_embeddings))\n"
AS_CHAT = """\
messages = [{"role": "user", "content": prompt}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")"""
AS_TEXT = 'inputs = tokenizer(prompt, return_tensors="pt")'

RATED_CHAT = """\
messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "Hi"}]
inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")"""
RATED_TEXT = 'inputs = tokenizer(prompt + " there" + tokenizer.eos_token, return_tensors="pt")'


def model_card(
    recipe: Settings,
    hub_id: str | None,
    steps: int | None,
    result: Mapping[str, Any] | None = None,
    *,
    chat: bool = True,
    merged: bool = False,
    vision: bool = False,
) -> ModelCard:
    """`result` is that of result.json. The model has a template if `chat`, and a tower if `vision`."""
    adapter = recipe.method != "full" and not merged
    imports, load = LOADERS[adapter, vision]
    kind = "image-text-to-text" if vision else "text-generation"
    inputs, use = AS_CHAT if chat else AS_TEXT, GENERATE
    if recipe.task_spec.rates:
        imports, load = (text.replace("CausalLM", "SequenceClassification") for text in (imports, load))
        load = load.replace("{options}", ", num_labels=1{options}")
        kind, inputs, use = "text-classification", RATED_CHAT if chat else RATED_TEXT, RATE
    data = ModelCardData(
        base_model=hub_id,
        library_name="peft" if adapter else "transformers",
        pipeline_tag=kind,
        tags=["tunestack", recipe.task, recipe.method],
    )
    options = ", trust_remote_code=True" if recipe.trust_remote_code else ""
    snippet = SNIPPET.format(
        imports=imports,
        folder=FOLDER,
        load=load.format(options=options, resize=RESIZE if recipe.special_tokens else ""),
        options=options,
        inputs=inputs,
        use=use,
    )
    settings = recipe.model_dump_json(indent=2, exclude_defaults=True)
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# A fine-tuned {'adapter' if adapter else 'model'}",
        f"{TRAINED_BY_US} for {steps} steps." if steps else f"{TRAINED_BY_US}.",
        *results_section(result or {}),
        "## Use",
        snippet,
        "## Settings, apart from the defaults",
        textwrap.indent(settings, "    ", lambda _: True),
    ]
    return ModelCard("\n\n".join(parts) + "\n")


def settings_of(description: Mapping[str, Any]) -> Settings:
    """Returns the settings in a run.json. A script's run may name no model and no data."""
    stated = description.get("recipe", {})
    try:
        return Recipe.model_validate(stated)
    except ValidationError:
        known = "task", "method", "trust_remote_code"
        return Settings.model_validate({key: stated[key] for key in known if key in stated})


def card_of_run(model: Path, hub_id: str | None, chat: bool, merged: bool, vision: bool = False) -> ModelCard:
    """Returns a card for the folder `model`, from what its run records. It may belong to no run."""
    described, result = (
        (read_json(model.with_name(name)) if model.name == MODEL else None) or {}
        for name in (RUN_JSON, RESULT_JSON)
    )
    whole = merged or not (model / "adapter_config.json").is_file()
    steps = result.get("best", {}).get("step") or result.get("steps")
    return model_card(settings_of(described), hub_id, steps, result, chat=chat, merged=whole, vision=vision)


def for_repository(card: ModelCard, repository: str, hub_id: str | None, elsewhere: str | None) -> ModelCard:
    """Points the snippet at the repository. An adapter's base is `hub_id`, or else it is at `elsewhere`."""
    text = card.content.replace(FOLDER, f'folder = "{repository}"')
    if elsewhere:
        text = f"{text.rstrip()}\n\n## Base model\n\nIt isn't on the Hub. The adapter looks for it here:\n\n"
        text += textwrap.indent(elsewhere, "    ") + "\n"
    pushed = ModelCard(text)
    if hub_id or elsewhere:  # The hub refuses a card that names a path.
        pushed.data["base_model"] = hub_id
    return pushed
