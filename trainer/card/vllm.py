"""Writes the command with which vLLM serves a result as it was scored."""

import json
import re
import shlex

from trainer.card.saved import Adapter, SavedModel
from trainer.location import Location
from trainer.spec.families import Family
from trainer.spec.vllm import DTYPES, GREEDY, RANKS, max_lora_rank

NAME = "tuned"  # the model that a request asks for

SERVE_HERE = "vllm serve ."
MERGE_HERE, SERVE_MERGED = "tunestack merge ..", "vllm serve ../merged"  # from within the run's model/


def commands(saved: SavedModel) -> str:
    """Returns the lines for a shell in the result's folder. They serve it, or merge it and serve that."""
    common = [
        f"--dtype {DTYPES[saved.precision]}",
        *(["--trust-remote-code"] if saved.recipe.trust_remote_code else []),
        f"--override-generation-config {shlex.quote(json.dumps(GREEDY))}",
        *saved.parsers,
    ]
    if arguments := saved.prompting.template_arguments:
        common.append(f"--default-chat-template-kwargs {shlex.quote(json.dumps(arguments))}")
    named = f"--served-model-name {NAME}"
    if not saved.adapter:
        return _continued([SERVE_HERE, named, *common])
    if cause := why_merged(saved, saved.adapter):
        merging = f"# The adapter is merged first, since {cause}.\n{MERGE_HERE}\n"
        return merging + _continued([SERVE_MERGED, named, *common])
    config = saved.adapter.config
    rank = max_lora_rank(config["r"])
    base = _serve_base(config["base_model_name_or_path"], config.get("revision"))
    return _continued([base, f"--enable-lora --max-lora-rank {rank}", _adapter_at("."), *common])


def why_merged(saved: SavedModel, adapter: Adapter) -> str | None:
    """Returns why vLLM would refuse the adapter, or give other answers with it."""
    config, base = adapter.config, adapter.base_config
    targets, family = str(config.get("target_modules")), Family.of(base.get("model_type"))
    causes = {
        "vLLM takes no DoRA": config.get("use_dora"),
        "vLLM takes no modules_to_save": config.get("modules_to_save"),
        "vLLM takes no new tokens": config.get("trainable_token_indices"),
        "it was trained on 4-bit weights": saved.recipe.method == "qlora",
        "it was trained on unpacked weights": base.get("quantization_config"),
        "it adapts the embeddings": "embed" in targets,
        f"vLLM takes no rank above {RANKS[-1]}": config.get("r", 0) > RANKS[-1],
        "it stops at a token that its base doesn't": adapter.stops,
        "its base model is in a bucket": Location.parse(str(config.get("base_model_name_or_path"))).is_remote,
        "vLLM may not adapt all of this family's layers": not family.vllm_adapts,
        "it was scored in fp32, and vLLM applies adapters in 16 bits": saved.precision == "fp32",
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def for_repository(text: str, repository: str, base: str, revision: str | None) -> str:
    """Points the commands in a card's text at the repository, and those for an adapter at `base`."""
    merged = f"{repository}-merged"
    text = text.replace(f"{MERGE_HERE}\n", f"tunestack push RUN {merged} --merged\n")
    text = text.replace(f"{SERVE_MERGED} \\\n", f"vllm serve {merged} \\\n")
    text = text.replace(f"{SERVE_HERE} \\\n", f"vllm serve {repository} \\\n")
    text = text.replace(
        f"{_adapter_at('.')} \\\n", f"{_adapter_at(repository)} --tokenizer-revision main \\\n"
    )
    return re.sub(r"(?m)^vllm serve .*(?= \\\n  --enable-lora)", lambda _: _serve_base(base, revision), text)


def _serve_base(base: str, revision: str | None) -> str:
    return shlex.join(["vllm", "serve", base, *(["--revision", revision] if revision else [])])


def _adapter_at(place: str) -> str:
    """The adapter's own tokenizer has the chat template that was trained, with the system prompt."""
    return f"--lora-modules {NAME}={place} --tokenizer {place}"


def _continued(lines: list[str]) -> str:
    return " \\\n  ".join(lines)
