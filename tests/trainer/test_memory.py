import pytest

from trainer.memory import ModelShape, bytes_needed, choose_layout
from trainer.recipe import Settings

GIB = 2**30
LLAMA_8B = ModelShape(8_030_000_000, 1_050_000_000, layers=32, hidden=4096, intermediate=14336)
GEMMA_2B = ModelShape(2_510_000_000, 524_000_000, layers=18, hidden=2048, intermediate=16384)


@pytest.mark.parametrize(
    ("shape", "method", "gib", "ranks", "expected"),
    [
        (LLAMA_8B, "lora", 80, 4, ("ddp", False, False)),
        (LLAMA_8B, "lora", 22, 1, ("ddp", False, True)),
        (LLAMA_8B, "lora", 15, 4, ("zero3", False, True)),
        (LLAMA_8B, "qlora", 15, 1, ("ddp", False, True)),
        (GEMMA_2B, "full", 40, 4, ("zero2", False, False)),
        (LLAMA_8B, "full", 40, 5, ("zero3", False, True)),
        (LLAMA_8B, "full", 40, 1, ("zero2", True, False)),
    ],
)
def test_the_fastest_layout_that_fits_is_chosen(shape, method, gib, ranks, expected):
    settings = Settings(method=method)
    layout = choose_layout(settings, shape, gib * GIB, ranks, "bf16")
    assert (layout.sharding, layout.offload, layout.gradient_checkpointing) == expected
    assert bytes_needed(settings, shape, layout, ranks, "bf16") < gib * GIB


def test_the_micro_batch_grows_with_the_memory_up_to_a_ranks_share():
    sizes = [
        choose_layout(Settings(), LLAMA_8B, gib * GIB, 3, "bf16").micro_batch_size for gib in (32, 60, 500)
    ]
    assert sizes == [1, 4, 6]


def test_what_the_user_set_is_kept_even_if_it_does_not_fit():
    compute = {"sharding": "zero2", "offload": False, "gradient_checkpointing": False, "micro_batch_size": 7}
    assert vars(choose_layout(Settings(method="full", compute=compute), LLAMA_8B, GIB, 2, "bf16")) == compute


def test_qlora_is_never_sharded_by_zero3():
    assert choose_layout(Settings(method="qlora"), LLAMA_8B, GIB, 8, "bf16").sharding != "zero3"
