"""Gives a model the tokens at which its generation stops."""

from typing import Any

from transformers import GenerationConfig

from trainer.chat import ChatTemplate
from trainer.chat.tokenizer import stop_token_ids


def set_up_generation(model: Any, tokenizer: Any) -> None:
    """Makes generation stop where the trained answers do. A reward model learns where a row ends instead."""
    if not model.can_generate():
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return
    own = model.generation_config.eos_token_id
    inner = ChatTemplate(tokenizer).inner_tokens if tokenizer.chat_template else set()
    own = [own] if isinstance(own, int) else own or []
    stops = [*stop_token_ids(tokenizer), *(t for t in own if tokenizer.convert_ids_to_tokens(t) not in inner)]
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # such as a temperature without sampling: it loads, but would be refused when saved
        model.generation_config = GenerationConfig(bos_token_id=tokenizer.bos_token_id)
    model.generation_config.eos_token_id = list(dict.fromkeys(stops))
