from dataclasses import replace

import pytest

from tests.fixtures.configs import GEMMA_2B, LLAMA_8B, LLAMA_70B, llama
from trainer.sizing.layout import Device
from trainer.sizing.memory import USABLE_SHARE, Footprint, Layout
from trainer.sizing.model_shape import UnknownShape, shape_of
from trainer.sizing.speed import Throughput, sampling_gathers, step_time
from trainer.spec import Settings
from trainer.spec.families import FAMILIES, Family

GIB = 2**30
PLAIN = Layout("ddp", offload=False, gradient_checkpointing=False, micro_batch_size=1)


def footprint(config=LLAMA_8B, ranks=1, on_gpu=True, **settings):
    return Footprint(Settings(**settings), shape_of(config), ranks, "bf16", on_gpu)


@pytest.mark.parametrize(
    ("config", "method", "gib", "ranks", "expected"),
    [
        (LLAMA_8B, "lora", 80, 4, ("ddp", False, False)),
        (LLAMA_8B, "lora", 22, 1, ("ddp", False, True)),
        (LLAMA_8B, "lora", 12, 4, ("fsdp", False, True)),
        (LLAMA_8B, "qlora", 11, 1, ("ddp", False, True)),
        (GEMMA_2B, "full", 40, 4, ("zero2", False, False)),
        (LLAMA_8B, "full", 40, 6, ("zero3", False, True)),
        (LLAMA_8B, "full", 40, 1, ("zero2", True, True)),
    ],
)
def test_the_fastest_layout_that_fits_is_chosen(config, method, gib, ranks, expected):
    run = footprint(config, ranks, method=method)
    layout = run.choose_layout(gib * GIB)
    assert (layout.sharding, layout.offload, layout.gradient_checkpointing) == expected
    assert run.need(layout).device < gib * GIB


def test_the_micro_batch_grows_with_the_memory_up_to_a_ranks_share():
    sizes = [footprint(ranks=3).choose_layout(gib * GIB).micro_batch_size for gib in (23, 32, 500)]
    assert sizes == [1, 3, 6]


def test_what_the_user_set_is_kept_even_if_it_does_not_fit():
    compute = {"sharding": "zero2", "offload": False, "gradient_checkpointing": False, "micro_batch_size": 7}
    assert footprint(ranks=2, method="full", compute=compute).choose_layout(GIB) == Layout(**compute)


def test_only_as_many_layers_are_checkpointed_as_it_takes():
    run = footprint(train={"max_length": 4096})
    layout, room = run.choose_layout(26 * GIB), 26 * GIB * USABLE_SHARE
    fewer = replace(layout, checkpointed_layers=layout.checkpointed_layers - 1)
    assert 0 < layout.checkpointed_layers < 32 and run.need(layout).device <= room < run.need(fewer).device
    asked = footprint(train={"max_length": 4096}, compute={"gradient_checkpointing": True})
    assert asked.choose_layout(26 * GIB).recomputed(32) == 32


def test_short_rows_need_no_checkpointing_whatever_max_length_is():
    run = footprint(train={"max_length": 8192})
    assert run.choose_layout(22 * GIB).gradient_checkpointing
    assert not replace(run, longest=300, mean=120).choose_layout(22 * GIB).gradient_checkpointing


def test_over_a_slow_network_recomputing_beats_sharding_and_over_a_fast_one_it_does_not():
    run = footprint(ranks=4, train={"max_length": 2048})
    slow, fast = (run.choose_layout(22 * GIB, Throughput(60e12, bandwidth)) for bandwidth in (2e9, 200e9))
    assert (slow.sharding, slow.gradient_checkpointing) == ("ddp", True)
    assert (fast.sharding, fast.gradient_checkpointing) == ("fsdp", False)


@pytest.mark.parametrize(("config", "method", "replicas"), [(LLAMA_8B, "full", 2), (LLAMA_70B, "full", 1)])
def test_fsdp_shards_within_each_node_if_that_fits(config, method, replicas):
    run = replace(footprint(config, 16, method=method, compute={"sharding": "fsdp"}), nodes=2)
    layout = run.choose_layout(100 * GIB)
    assert (layout.replicas, layout.offload) == (replicas, False) and run.fits(layout, 100 * GIB)


def test_with_offload_replicas_keep_their_gradients_on_the_device_and_never_train_in_full():
    lora, full = (
        replace(
            footprint(LLAMA_70B, 16, method=method, compute={"sharding": "fsdp", "offload": True}), nodes=2
        )
        for method in ("lora", "full")
    )
    layout = lora.choose_layout(79 * GIB)
    assert (layout.replicas, full.choose_layout(79 * GIB).replicas) == (2, 1)
    more = lora.need(layout).device - lora.need(replace(layout, replicas=1)).device
    assert more == pytest.approx(4 * lora.trained / 8)


def test_between_nodes_replicas_send_only_a_steps_gradients():
    run, tcp = replace(footprint(LLAMA_70B, 16), nodes=2), Throughput(700e12, 2.5e9, node_bandwidth=1e15)
    layout = run.choose_layout(79 * GIB, tcp)
    assert (layout.sharding, layout.replicas) == ("fsdp", 2)
    assert step_time(run, layout, tcp).sending == pytest.approx(4 * run.trained / 2.5e9, rel=0.01)


def test_activations_are_offloaded_only_if_nothing_else_fits():
    def chosen(length, **compute):
        run = footprint(train={"max_length": length}, compute=compute)
        layout = run.choose_layout(40 * GIB)
        return layout, run.fits(layout, 40 * GIB), run.need(layout).host

    (short, _, usual_host), (long, fits, host) = chosen(16384), chosen(65536)
    assert not short.offload_activations
    assert long.in_words == "ddp, gradient checkpointing, offloaded activations" and fits
    assert host - usual_host == 65536 * 32 * 4096 * 2
    for keys in {"offload": False}, {"fast_path": False}, {"gradient_checkpointing": False}:
        assert not chosen(65536, **keys)[0].offload_activations


def test_weights_are_gathered_for_sampling_into_the_room_that_activations_have_left():
    qwen_14b = llama(5120, 17408, 40, 40, 8, 151936)
    for sharding in "fsdp", "zero3":
        run = footprint(qwen_14b, 8, method="full", task="grpo", compute={"sharding": sharding})
        layout = run.choose_layout(79 * GIB)
        assert run.need(layout).device + 2 * run.shape.parameters > 79 * GIB
        assert sampling_gathers(run, layout, 79 * GIB) == 1


def test_a_layout_that_would_gather_for_each_token_loses_to_a_slower_step():
    sft, grpo = (footprint(ranks=4, method="full", task=task) for task in ("sft", "grpo"))
    layout = sft.choose_layout(46 * GIB)
    assert layout.shards_weights and sampling_gathers(grpo, layout, 46 * GIB) >= grpo.sampled_tokens
    assert not grpo.choose_layout(46 * GIB).shards_weights


def test_a_micro_batch_is_capped_and_on_spot_takes_under_three_seconds():
    run = footprint(train={"global_batch_size": 64})
    budgets = [
        run.token_budget(run.choose_layout(500 * GIB, Throughput(60e12, 1e9, spot))) for spot in (False, True)
    ]
    assert budgets == [8192, 2048]  # with recomputation a token takes 46 GFLOP, at 42 TFLOPS


def test_offload_takes_20_bytes_of_host_memory_for_each_parameter():
    run = footprint(ranks=1, method="full")
    assert run.need(Layout("zero2", True, True, 1)).host / run.trained == pytest.approx(20, abs=0.6)


def test_without_flash_attention_each_head_keeps_its_own_keys_and_values():
    flash, t4 = (replace(footprint(), precision=each).need(PLAIN).parts for each in ("bf16", "fp16"))
    assert t4["activations"] - flash["activations"] == 1024 * 32.5 * 2 * (4096 - 1024) * 2


def test_gemma_3_never_gets_fp16_unasked():
    t4 = Device(is_gpu=True, has_bf16=False, memory=15 * GIB)
    assert [t4.precision_for("auto", Family.of(family)) for family in ("llama", "gemma3", "gemma3_text")] == [
        "fp16",
        "fp32",
        "fp32",
    ]


def test_qlora_is_never_sharded_by_zero3_and_a_cpu_never_offloads():
    assert footprint(ranks=8, method="qlora").choose_layout(GIB).sharding != "zero3"
    assert not footprint(ranks=8, on_gpu=False, method="full").choose_layout(GIB).offload


def test_offload_moves_the_optimizer_to_the_host():
    run = footprint(ranks=2, method="full")
    kept, moved = (run.need(Layout("zero3", offload, True, 1)) for offload in (False, True))
    assert "optimizer" not in moved.parts
    assert moved.host - kept.host >= kept.device - moved.device > 12 * run.trained / 2
    eight_bits = footprint(ranks=2, method="full", train={"optimizer": "adamw-8bit"})
    assert eight_bits.need(Layout("zero3", True, True, 1)).host == moved.host


@pytest.mark.parametrize(
    ("part", "less", "more"),
    [
        ("optimizer", {"method": "full", "train": {"optimizer": "adamw-8bit"}}, {"method": "full"}),
        ("optimizer", {"lora": {"targets": "q_proj,v_proj"}}, {}),
        ("weights", {"method": "qlora"}, {}),
        ("weights", {"method": "full"}, {"method": "full", "task": "dpo"}),
        ("activations", {}, {"task": "dpo"}),
        ("activations", {}, {"compute": {"fast_path": False}}),
        ("activations", {}, {"compute": {"attention": "eager"}}),
        ("activations", {"task": "grpo"}, {"task": "grpo", "trl": {"max_completion_length": 2048}}),
    ],
)
def test_each_setting_shows_in_its_part(part, less, more):
    assert footprint(**less).need(PLAIN).parts[part] * 1.3 < footprint(**more).need(PLAIN).parts[part]


@pytest.mark.slow
@pytest.mark.parametrize("biases", [{}, {"attention_bias": True, "mlp_bias": True}])
@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.built_like])
def test_a_config_gives_the_sizes_of_the_model_that_transformers_builds(family, biases):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, Conv1D

    sizes = llama(1024, 3000, 2, 16, 4, 40_000)
    if family == "gpt2":
        sizes = {"n_embd": 1024, "n_layer": 2, "n_head": 16, "n_positions": 512, "vocab_size": 40_000}
    written = sizes | biases | {"model_type": family, "pad_token_id": 0}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**written))
    linears = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
    shape = shape_of(written)
    assert shape.parameters == model.num_parameters()
    assert footprint(written).trained == 16 * sum(sum(layer.weight.shape) for layer in linears)
    assert shape_of(model.config.to_dict()) == shape  # which is how the pod reads it


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": "many"}, "num_hidden_layers"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_a_size_is_never_guessed(keys, reason):
    with pytest.raises(UnknownShape, match=reason):
        shape_of(LLAMA_8B | keys)


@pytest.mark.models
@pytest.mark.parametrize(
    ("case", "layers"),
    [
        (("Llama 1B", "full", 4, "h100", "zero3", False), 4),
        (("Llama 1B", "full", 4, "h100", "fsdp", True), 4),
        (("Llama 70B", "qlora", 4, "l4", "fsdp", True), 6),
    ],
)
def test_a_sharded_gpus_forecast_is_within_a_tenth_of_the_bytes_allocated_on_fake_tensors(case, layers):
    from benchmarks.gpu.memory import measure

    peak, parts = measure(*case, num_hidden_layers=layers)
    assert sum(parts.values()) == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize(
    ("is_gpu", "has_bf16", "asked", "chosen"),
    [
        (True, True, "auto", "bf16"),
        (True, False, "auto", "fp16"),
        (False, True, "auto", "bf16"),
        (False, False, "auto", "fp32"),
        (False, True, "fp16", "fp32"),
        (False, False, "bf16", "bf16"),
        (True, True, "fp32", "fp32"),
    ],
)
def test_the_precision_follows_the_device(is_gpu, has_bf16, asked, chosen):
    assert Device(is_gpu, has_bf16, memory=0).precision_for(asked, FAMILIES["llama"]) == chosen


def test_sampling_leaves_room_for_the_weights_that_it_gathers_or_prepacks():
    settings, shape, memory = Settings(task="grpo"), shape_of(LLAMA_8B), 200 * GIB
    for on_gpu, sharding, copies in (True, "ddp", 0), (True, "zero3", 1), (False, "ddp", 1):
        footprint = Footprint(settings, shape, 2, "fp32", on_gpu)
        layout = Layout(sharding, offload=False, gradient_checkpointing=True, micro_batch_size=1)
        need, size = footprint.need(layout), footprint.sampling(layout, memory)
        spare = int(memory * USABLE_SHARE) - need.device - copies * 4 * shape.parameters
        spare -= 4 * footprint.trained if sharding == "zero3" else 0
        assert (size.room, size.prepacks) == (need.parts["activations"] + spare // 2, not on_gpu)
