"""What the converter is told of a model's tokens."""

from types import SimpleNamespace

from transformers import GenerationConfig

from tests.fixtures.trl_templates import trl_tokenizer
from trainer.local.gguf.vocabulary import stops_of
from trainer.model.trained import set_up_generation


def test_an_exported_model_stops_where_scoring_did_and_not_after_its_reasoning(tmp_path):
    tokenizer = trl_tokenizer("gptoss")
    stored = GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(["<|return|>", "<|end|>", "<s>"]))
    stored.save_pretrained(tmp_path)
    scored = SimpleNamespace(can_generate=lambda: True, generation_config=stored)
    set_up_generation(scored, tokenizer)
    stops = stops_of(tmp_path, tokenizer)
    assert tokenizer.convert_ids_to_tokens(stops) == ["</s>", "<|return|>", "<|call|>", "<s>"]
    assert stops == scored.generation_config.eos_token_id
