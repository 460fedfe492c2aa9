from dataclasses import replace

import pytest

from jaxinfer.errors import DoesNotFitError, UsageError
from jaxinfer.hardware.gpus import KNOWN_GPUS
from jaxinfer.planner.problem import Job
from jaxinfer.units import GIB
from tests.planner.shapes import keywords_of, kinds_in, machine, planned, shape

TINYLLAMA = "tinyllama-1.1b-chat"
LONG_8B = shape("qwen3-8b", max_position_embeddings=131072)
TIED = shape(TINYLLAMA, tie_word_embeddings=True)
WINDOWED = shape(TINYLLAMA, model_type="mistral", sliding_window=1024, max_position_embeddings=32768)


@pytest.mark.parametrize(
    ("name", "file_bytes", "token_bytes"),
    [(TINYLLAMA, 2_200_096_768, 22_528), ("qwen2-7b-gptq-int4", 5_575_277_568, 57_344)],
)
def test_weights_and_cache_have_their_published_sizes(name, file_bytes, token_bytes):
    plan = planned(name, machine("h100"))
    [device] = plan.usage.devices
    assert device.weights_bytes == pytest.approx(file_bytes, rel=0.01)
    assert device.kv_cache_bytes == token_bytes * plan.kv_cache_tokens


def test_one_device_is_used_when_it_is_enough_and_nothing_is_given_up():
    plan = planned(TINYLLAMA, machine("2x3090"))
    assert plan.layout.device_groups == ((0,),)
    assert (plan.max_model_len, kinds_in(plan, "host", "disk"), plan.suggestions) == (2048, set(), ())
    assert plan.kv_cache_tokens <= plan.layout.max_num_seqs * 2048


def test_equal_cards_share_each_layer_before_any_context_is_given_up():
    plan = planned(LONG_8B, machine("2x3090"))
    assert (plan.layout.device_groups, plan.max_model_len) == (((0, 1),), 131072)


def test_equal_cards_give_up_the_embedding_sooner_than_form_a_pipeline():
    assert planned("llama-3-70b", machine("2x3090"), quantization="int4").layout.device_groups == ((0, 1),)


def test_unequal_cards_form_a_pipeline_and_are_filled_in_proportion():
    plan = planned("qwen3-8b", machine("3090,3060"))
    large, small = plan.usage.devices
    assert plan.layout.device_groups == ((0,), (1,))
    assert large.weights_bytes > 1.5 * small.weights_bytes
    assert min(each.total_bytes / each.device.budget_bytes for each in (large, small)) > 0.8


@pytest.mark.parametrize(
    ("gib", "on_host", "least_tokens", "most_tokens"),
    [
        (40, set(), 131072, 131072),
        (34, {"embedding"}, 131072, 131072),
        (24, {"embedding"}, 32768, 131071),
        (17, {"embedding"}, 4096, 32767),
        (10, {"embedding", "mlp"}, 4096, 4096),
        (5, {"embedding", "mlp", "head"}, 4096, 4096),
        (3, {"embedding", "mlp", "head", "attention"}, 4096, 4096),
    ],
)
def test_the_cheapest_thing_is_given_up_first(gib, on_host, least_tokens, most_tokens):
    plan = planned(LONG_8B, machine("h100"), device_memory=f"{gib}GiB")
    assert plan.description.checkpoint.quantization is None
    assert plan.layout.cache_type == "bfloat16"
    assert kinds_in(plan, "host") == on_host
    assert least_tokens <= plan.max_model_len <= most_tokens


def batch_of(plan):
    return plan.layout.token_buckets[-1], plan.layout.max_num_seqs


def test_the_step_gives_way_before_weights_are_offloaded_unless_it_was_stated():
    stated = {"max_num_batched_tokens": 2048}
    tokens = planned(LONG_8B, machine("3090"), **stated).max_model_len + 256
    left_open, kept = (planned(LONG_8B, machine("3090"), max_model_len=tokens, **each) for each in ({}, stated))
    assert (left_open.layout.token_buckets[-1], left_open.layout.slow_bytes) == (1024, 0)
    assert kept.layout.token_buckets[-1] == 2048
    assert kept.layout.slow_bytes > 0


def test_recurrent_sequences_give_way_after_the_step_and_leave_a_conversation_its_snapshots():
    def plan(**options):
        return planned("qwen3.8-27b", machine("3090"), quantization="int4", **options)

    longest = plan(max_num_batched_tokens=512, max_num_seqs=1).max_model_len
    lean = plan(max_model_len=longest)
    assert (batch_of(lean), lean.layout.snapshots, lean.layout.slow_bytes) == ((512, 1), 4, 0)
    kept = plan(max_model_len=longest, max_num_seqs=4)
    assert kept.layout.max_num_seqs == 4
    assert kept.layout.slow_bytes > 0


def test_the_step_shrinks_to_offload_much_less_but_not_to_offload_a_little_less():
    tokens = planned(LONG_8B, machine("3090"), max_num_batched_tokens=512).max_model_len
    a_little, a_lot = (planned(LONG_8B, machine("3090"), max_model_len=each) for each in (tokens + 1024, 100_000))
    assert 0 < a_little.layout.slow_bytes < a_lot.layout.slow_bytes
    assert (a_little.layout.token_buckets[-1], a_lot.layout.token_buckets[-1]) == (512, 2048)


@pytest.mark.parametrize(("mib", "gives_way"), [(17000, True), (24000, False), (32000, False)])
def test_by_default_the_step_gives_way_only_for_context_that_is_worth_it(mib, gives_way):
    default, stated = (
        planned(LONG_8B, machine("h100"), device_memory=f"{mib}MiB", **options)
        for options in ({}, {"max_num_batched_tokens": 2048})
    )
    assert default.layout.slow_bytes == 0
    assert (default.layout.token_buckets[-1] < 2048) == (default.max_model_len > stated.max_model_len) == gives_way


def test_offload_leaves_less_than_one_more_mlp_of_the_device_empty():
    plan = planned("qwen3-8b", machine("3060"))
    assert plan.usage.devices[0].spare_bytes < plan.description.parts(1)[2].weight_bytes


def test_what_the_host_cannot_hold_stays_on_disk_with_a_warning():
    plan = planned("qwen3-8b", machine("3050-laptop", ram_gib=8))
    assert plan.fits
    assert plan.usage.disk_bytes > 5 * GIB
    assert "very slow" in plan.warnings[0]


def test_a_disk_that_is_too_small_is_refused_with_both_sizes():
    plan = planned("qwen3-8b", machine(ram_gib=4, disk_gib=1))
    with pytest.raises(DoesNotFitError, match=r"GiB of weights fit neither.* 1\.0 GiB free"):
        plan.require_fit()


def test_a_card_that_is_partly_taken_is_planned_from_what_is_free():
    taken = replace(KNOWN_GPUS["3090"], free_bytes=5 * GIB)
    assert planned(TINYLLAMA, machine([taken]), gpu_memory_utilization=1).usage.devices[0].total_bytes <= 5 * GIB


def test_a_card_that_is_nearly_full_is_left_out():
    full = replace(KNOWN_GPUS["3090"], free_bytes=GIB // 8)
    plan = planned("qwen3-8b", machine([full, KNOWN_GPUS["3060"]]))
    assert (plan.fits, plan.layout.device_groups) == (True, ((1,),))


def test_a_context_that_cannot_fit_is_refused_with_flags_that_do():
    plan = planned(LONG_8B, machine("3060"), max_model_len="128k")
    with pytest.raises(DoesNotFitError, match=r"18\.0 GiB of KV cache for 131072 tokens.*every weight on the host"):
        plan.require_fit()
    assert {each.flags[0] for each in plan.suggestions} == {"--max-model-len", "--kv-cache-dtype"}


def test_a_shortened_context_names_the_flag_that_wins_it_back():
    plan = planned(LONG_8B, machine("3090"))
    longer = planned(LONG_8B, machine("3090"), kv_cache_dtype="int8").max_model_len
    note = next(note for note in plan.notes if note.startswith("Context"))
    assert f"Context is {plan.max_model_len} of the model's 131072 tokens" in note
    assert f"--kv-cache-dtype int8 would give {longer}" in note
    assert planned(LONG_8B, machine("3090"), **keywords_of(plan.context_flags(longer))).max_model_len >= longer


@pytest.mark.parametrize(("gpu", "chosen"), [("3090", None), ("3060", "int8"), ("8GiB", "int4"), ("4GiB", "int4")])
def test_auto_quantization_takes_the_mildest_that_fits(gpu, chosen):
    assert planned("qwen3-8b", machine(gpu), quantization="auto").description.checkpoint.quantization == chosen


def test_auto_quantization_leaves_a_quantized_checkpoint_alone():
    plan = planned("qwen2-7b-gptq-int4", machine("3050-laptop"), quantization="auto")
    assert plan.description.checkpoint.quantization == "gptq"


def test_offload_is_at_least_what_was_asked_and_at_most_the_model():
    assert GIB <= planned(TINYLLAMA, machine("3090"), cpu_offload_gb=1).usage.host.weights_bytes < 1.1 * GIB
    everything = planned(TINYLLAMA, machine(), cpu_offload_gb=1000)
    assert kinds_in(everything, "device") == set()
    assert everything.layout.device_budget_bytes is not None


def test_an_offload_of_zero_forbids_it():
    plan = planned("qwen3-8b", machine("3060"), cpu_offload_gb=0)
    assert not plan.fits
    assert "--cpu-offload-gb" in [each.flags[0] for each in plan.suggestions]


def test_a_tied_head_is_held_once_on_one_device_and_twice_in_a_pipeline():
    def held(**options):
        return sum(each.weights_bytes for each in planned(TIED, machine(), **options).usage.devices)

    assert held(pipeline_parallel_size=2) - held() == 32000 * 2048 * 2


def test_requests_get_a_pool_that_shrinks_before_the_model_gives_anything_up():
    roomy = planned(TINYLLAMA, machine("3090"), swap_space=0)
    host = roomy.to_json()["host"]
    assert host["total_bytes"] == sum(
        size for name, size in host.items() if name not in ("total_bytes", "budget_bytes")
    )
    assert "requests *" in repr(roomy)

    tight_bytes = host["total_bytes"] - host["request_bytes"]
    tight = planned(TINYLLAMA, machine("3090"), swap_space=0, host_memory=tight_bytes)
    assert (tight.fits, tight.max_model_len, tight.layout.template_workers) == (True, roomy.max_model_len, 1)
    assert 0 < tight.usage.host.request_bytes < host["request_bytes"]


def test_request_memory_is_honoured_or_refused_with_a_size_that_fits():
    assert planned(TINYLLAMA, machine("3090"), request_memory="3GiB").usage.host.request_bytes == 3 * GIB
    with pytest.raises(DoesNotFitError, match=r"(?s)999\.0 GiB for requests.*--request-memory \d+MiB"):
        planned(TINYLLAMA, machine("3090"), request_memory="999GiB").require_fit()


def test_too_little_request_memory_is_warned_of_or_refused():
    assert "full context may be refused" in planned(TINYLLAMA, machine("3090"), request_memory="8MiB").warnings[0]
    with pytest.raises(UsageError, match="at least 8MiB"):
        planned(TINYLLAMA, machine("3090"), request_memory="1MiB")


def test_the_host_peak_does_not_grow_with_the_number_of_gpus():
    one, four = (planned("qwen3-8b", machine("4xh100"), tensor_parallel_size=n).usage.host for n in (1, 4))
    assert four.weights_bytes == 0
    assert four.total_bytes - one.total_bytes < GIB


def test_a_cpu_pool_takes_at_most_a_quarter_of_the_ram():
    plan = planned(LONG_8B, machine(ram_gib=48), max_num_seqs=64)
    assert 10 * GIB < plan.usage.devices[0].kv_cache_bytes <= 12 * GIB


def test_jobs_of_like_size_share_their_shapes_and_get_no_more_cache_than_they_use():
    short, longer = (planned(LONG_8B, machine("h100"), Job(1, (tokens,), 128)) for tokens in (5, 300))
    assert short.layout == longer.layout
    assert short.kv_cache_tokens == 512


def test_a_prompt_too_long_for_the_model_does_not_size_the_job():
    assert planned(TINYLLAMA, machine(), Job(2, (10, 5000), 16)).max_model_len == 512


def test_a_little_more_free_memory_changes_no_shape():
    pools = {
        planned("qwen3-8b", machine([replace(KNOWN_GPUS["a40"], free_bytes=30 * GIB + step * 2**20)])).kv_cache_tokens
        for step in (0, 20, 40)
    }
    assert len(pools) == 1


def test_a_windowed_pool_is_far_smaller_than_the_context_and_holds_one_step_past_the_window():
    layout = planned(WINDOWED, machine(), Job()).layout
    assert layout.max_model_len == 32768
    assert 1024 + layout.token_buckets[-1] < layout.page_counts[0] * 16 < 4096


@pytest.mark.parametrize(
    ("gpu", "config", "activations"),
    [
        ("3090", {}, "bfloat16"),
        ("3090", {"torch_dtype": "float16"}, "float16"),
        ("t4", {}, "float16"),
        ("t4", {"model_type": "gemma3_text"}, "float32"),
    ],
)
def test_activations_suit_the_card_and_the_checkpoint(gpu, config, activations):
    assert planned(shape(TINYLLAMA, **config), machine(gpu)).layout.activation_type == activations


def test_only_fast_kernels_get_a_speed_estimate_and_offload_lowers_it():
    assert planned(TINYLLAMA, machine("t4")).tokens_per_second is None
    resident, offloaded = (planned(TINYLLAMA, machine("3090"), cpu_offload_gb=gb).tokens_per_second for gb in (0, 1))
    assert offloaded < resident / 2 < 936 / 2.2 / 2


def test_a_draft_model_takes_its_room_from_the_pool_and_shares_the_page_count():
    draft = shape(TINYLLAMA)
    alone = planned("qwen3-8b", machine("a40"))
    plan = planned("qwen3-8b", machine("a40"), draft=draft, speculative_config={"model": "draft"})
    assert plan.usage.devices[0].weights_bytes - alone.usage.devices[0].weights_bytes == pytest.approx(2.2e9, rel=0.01)
    assert plan.draft.layout.page_counts == plan.layout.page_counts
    with pytest.raises(UsageError, match="sliding-window"):
        planned(WINDOWED, machine("a40"), draft=draft, speculative_config={"model": "draft"})


def test_swap_space_is_what_was_asked():
    assert planned(TINYLLAMA, machine("3090"), swap_space=2).usage.host.swap_bytes == pytest.approx(2 * GIB, rel=0.001)
    assert planned(TINYLLAMA, machine("3090"), swap_space=0).layout.swap_page_counts == (0,)


def test_hosts_form_one_group_and_each_counts_its_own_share():
    plan = planned(TINYLLAMA, machine(), nnodes=2)
    assert plan.layout.device_groups == ((0, 1),)
    assert plan.usage.host.devices_bytes == plan.usage.devices[0].total_bytes


@pytest.mark.parametrize(
    ("gpus", "options", "message"),
    [
        ("2x3090", {"tensor_parallel_size": 4}, "needs 4 devices.* 2"),
        ("", {"tensor_parallel_size": 64}, "64 CPU devices.* 16"),
        ("", {"tensor_parallel_size": 3, "device_memory": "1g,1g"}, "needs 3 devices.* 2"),
        ("", {"pipeline_parallel_size": 23}, "23.* 22 layers"),
        ("3090", {"device_memory": "1g,1g"}, "2 sizes.* 1"),
        ("", {"nnodes": 2, "tensor_parallel_size": 3}, "multiple of 2"),
    ],
)
def test_impossible_arrangements_are_refused_with_both_numbers(gpus, options, message):
    with pytest.raises(UsageError, match=message):
        planned(TINYLLAMA, machine(gpus), **options)


def test_the_table_has_a_bar_per_device_and_labels_its_estimate():
    table = str(planned(LONG_8B, machine("2x3090")))
    assert [line.split()[0] for line in table.splitlines() if line.endswith("]")] == ["GPU", "GPU", "Host"]
    assert "estimate" in table
    assert table.isascii()
