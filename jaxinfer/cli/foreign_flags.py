"""The flags of llama-server and vLLM that are not also ours. Each is mapped, accepted with a note, or refused.

A row lists spellings, and then what follows them: `N` for a value, `N...` for several, or `[on|off]` for one of these
words or none. An `OBJECT` may also be given a key at a time, as in `--flag.key value`. A mapped flag sets our options,
or with `option.part` one part of an option, which `pasted.py` joins to the others.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxinfer import units


@dataclass(frozen=True)
class Meaning:
    settings: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""
    refusal: str = ""


Rule = Callable[[str], Meaning]
"""It is given the flag's value, or the empty string. Its ValueError says what the flag takes."""


def same_as(key: str) -> Rule:
    return lambda value: Meaning({key: value})


def sets(key: str, value: Any) -> Rule:
    return lambda _: Meaning({key: value})


def noted(note: str) -> Rule:
    return lambda _: Meaning(note=note)


def refused(reason: str) -> Rule:
    return lambda _: Meaning(refusal=reason)


def by_value(rules: Mapping[str, Rule], otherwise: Rule) -> Rule:
    """The keys are regular expressions."""

    def rule(value: str) -> Meaning:
        matching = (each for pattern, each in rules.items() if re.fullmatch(pattern, value.strip(), re.IGNORECASE))
        return next(matching, otherwise)(value)

    return rule


def _repository(value: str) -> Meaning:
    return Meaning({"model": value if ":" in value else f"{value}:latest"})


def _guesses(value: str) -> Meaning:
    count = units.whole_number(1)(value)
    note = f"at most {_MOST_GUESSES} tokens are guessed in a step" if count > _MOST_GUESSES else ""
    return Meaning({"speculative_config.num_speculative_tokens": min(count, _MOST_GUESSES)}, note)


def _draft_model(value: str) -> Meaning:
    return Meaning({"speculative_config.method": "draft_model", "speculative_config.model": value})


def _config_overrides(value: str) -> Meaning:
    overrides = units.read_object(value)
    keys = {*overrides, *units.read_object(overrides.get("text_config", {}))} - {"text_config"}
    return (_ROPE if keys <= {"rope_scaling", "rope_parameters", "max_position_embeddings"} else _OWN_CONFIG)(value)


def _speculation(value: str) -> Meaning:
    kept = {key: item for key, item in units.read_object(value).items() if key not in _DRAFT_PLACEMENT}
    return Meaning({"speculative_config": kept}, _DRAFT(value).note)


_MOST_GUESSES = 32
_DRAFT_PLACEMENT = ("moe_backend", "attention_backend", "draft_tensor_parallel_size", "enforce_eager")
_ZERO, _NEGATIVE = r"0*\.?0+", r"-[\d.]+"
_THINKS = "default_chat_template_kwargs.enable_thinking"

_OFF = noted("this is off already")
_PLACED = noted("the planner decides what stays on the GPUs, and offloads only what does not fit")
_SPLIT = noted("the planner divides the model among all visible GPUs; see -tp, -pp and CUDA_VISIBLE_DEVICES")
_ROPE = noted("RoPE is scaled when the context is longer than the model's own, and a warning then names the method")
_LOADED = noted("weights are read into the memory that the plan gives them, and are neither mapped nor locked")
_KERNELS = noted("attention is always fused and paged, and kernels are chosen for the hardware; see --kernels")
_CACHED = noted("all requests share one planned cache, which reuses prefixes; see --swap-space and --prompt-cache-disk")
_DRAFT = noted("the draft is planned together with the model")
_TOWER = noted("the planner places the vision tower and sizes its work; see --image-max-tokens")
_IMAGES_ONLY = noted("a request may have images, and neither video nor audio")
_FORMAT = noted("the model is read from config.json and its safetensors, or from a GGUF, whichever it has")
_TEMPLATE = noted("the model's own chat template is used, and tool calls and reasoning are read as it writes them")
_OWN_CONFIG = refused("a model's settings cannot be overridden. Edit its config.json, or drop the flag")
_NO_SAMPLER = refused("this sampler is not implemented. Drop it; --min-p, --typical-p, XTC and DRY are there")
_LOG = noted("the log has one form, on stderr")
_NEVER_CUT = noted("a prompt is never cut, and a reply ends when the context is full")
_COMPILED = noted("XLA compiles every step; --enforce-eager compiles the fewest shapes")
_OWN_TASK = noted("the checkpoint says whether it embeds, scores or generates. --pooling overrides it")
_OTHER_TASK = refused("only generation, embedding and reranking are supported. Drop the flag")
_NO_TOOLS = refused("the server runs no tools. Drop it, and use a client's")
_USE_A_PROXY = refused("put a reverse proxy in front of the server instead")

LLAMA_SERVER: dict[str, Rule] = {
    # The model
    "-hf -hfr --hf-repo REPO": _repository,
    "-hff --hf-file FILE": same_as("model.file"),
    "-hft --hf-token TOKEN": refused("set HF_TOKEN in the environment instead"),
    "--offline": refused("set HF_HUB_OFFLINE=1 instead. A model that is in the cache never needs the network"),
    "-mu --model-url -dr --docker-repo URL": refused("download the file and name it, or give a hub id with -hf"),
    "--models-dir --models-preset --models-max N": refused("name each model with --add-model NAME=MODEL"),
    "--override-kv --rope-freq-base N": _OWN_CONFIG,
    "--rope-scaling --rope-scale --rope-freq-scale --yarn-orig-ctx N": _ROPE,
    "--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast N": _ROPE,
    "--lora --lora-scaled FILE...": refused("name PEFT's folder of the adapter, as the model or with --lora-modules"),
    "--control-vector --control-vector-scaled --control-vector-layer-range FILE...": refused(
        "control vectors are not supported. Drop the flag"
    ),
    "-mm FILE": same_as("mmproj"),
    "-mmu --mmproj-url URL": refused("download the file and name it with --mmproj"),
    "-mmdev --mmproj-device --image-min-tokens N": _TOWER,
    "--no-mmproj --no-mmproj-auto": sets("language_model_only", True),
    "--mmproj-auto --mmproj-offload --no-mmproj-offload": _TOWER,
    # Context and cache
    "-c --ctx-size --kv-unified-per-slot N": by_value({_ZERO: sets("max_model_len", "auto")}, same_as("max_model_len")),
    "-np --parallel N": by_value({_NEGATIVE: noted("the planner sizes the batch")}, same_as("max_num_seqs")),
    "-b --batch-size -ub --ubatch-size N": noted("the planner sizes each step; see --max-num-batched-tokens"),
    "-ctk --cache-type-k TYPE": same_as("kv_cache_dtype.keys"),
    "-ctv --cache-type-v TYPE": same_as("kv_cache_dtype.values"),
    "--cache-prompt": sets("enable_prefix_caching", True),
    "--no-cache-prompt": sets("enable_prefix_caching", False),
    "-cram --cache-ram --cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step N": _CACHED,
    "-sps --slot-prompt-similarity --slot-save-path -dt --defrag-thold N": _CACHED,
    "-kvu --kv-unified -no-kvu --no-kv-unified --swa-full --cache-idle-slots --no-cache-idle-slots": _CACHED,
    "--context-shift --no-context-shift": _NEVER_CUT,
    "--keep N": _NEVER_CUT,
    "-cb --cont-batching": noted("batching is always continuous"),
    "-nocb --no-cont-batching": refused("batching is always continuous. For one request at a time, give -np 1"),
    # Hardware
    "-ngl --gpu-layers --n-gpu-layers N": by_value({_ZERO: sets("device", "cpu")}, _PLACED),
    "-ot --override-tensor -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn --moe-cache-mib --moe-cache-cpu-share N": _PLACED,
    "-cmoe --cpu-moe -kvo --kv-offload -nkvo --no-kv-offload --op-offload --no-op-offload --no-host": _PLACED,
    "-fit --fit [on|off]": _PLACED,
    "-fitt --fit-target -fitc --fit-ctx N": _PLACED,
    "-dev DEVICES": by_value({"none": sets("device", "cpu")}, _SPLIT),
    "-sm --split-mode -ts --tensor-split -mg --main-gpu N": _SPLIT,
    "--rpc SERVERS": refused("start jaxinfer on each host instead, with --nnodes and --node-rank"),
    "-fa --flash-attn [on|off|auto|true|false|1|0]": _KERNELS,
    "--repack -nr --no-repack -bs --backend-sampling": _KERNELS,
    "--mmap --no-mmap --mlock -dio --direct-io -ndio --no-direct-io": _LOADED,
    "-lm --load-mode -lzm --lazy-mode MODE": _LOADED,
    "-t --threads -tb --threads-batch --threads-http N": noted(
        "every available core is used, unless JAXINFER_NUM_THREADS is set"
    ),
    "-C --cpu-mask -Cr --cpu-range --cpu-strict -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch "
    "--prio --prio-batch --poll --poll-batch --numa N": noted(
        "threads are left to the system; use taskset, numactl or nice"
    ),
    "--warmup --no-warmup": noted("a server compiles everything before it listens; --enforce-eager shortens that"),
    # Sampling
    "--temp N": same_as("temperature"),
    "--typical N": same_as("typical_p"),
    "--repeat-penalty N": same_as("repetition_penalty"),
    "--repeat-last-n N": by_value(
        {_ZERO: sets("repetition_penalty", 1)}, noted("a penalty counts every token, not only the last ones")
    ),
    "--dry-sequence-breaker TEXT": same_as("dry_sequence_breakers.item"),
    "-n --predict --n-predict N": by_value(
        {_NEGATIVE: noted("a chat's reply may fill the context already")}, same_as("max_tokens")
    ),
    "-s N": by_value({"-1": noted("seeds are random already")}, same_as("seed")),
    "-r --reverse-prompt TEXT": same_as("stop"),
    "--samplers --sampler-seq --sampling-seq LIST": noted(
        "the order is always penalties, DRY, temperature, top-k, top-p, min-p, typical-p and XTC"
    ),
    "--mirostat --dynatemp-range --top-nsigma --top-n-sigma --adaptive-target N": by_value(
        {f"{_ZERO}|{_NEGATIVE}": _OFF}, _NO_SAMPLER
    ),
    "--mirostat-lr --mirostat-ent --dynatemp-exp --adaptive-decay N": noted("the sampler that this tunes is off"),
    "-l --logit-bias --grammar --grammar-file -j --json-schema -jf --json-schema-file TEXT": refused(
        "send it with each request instead, as logit_bias, grammar or json_schema"
    ),
    # Speculation
    "--spec-type TYPE": by_value(
        {
            "none": _OFF,
            "(draft-)?mtp": sets("speculative_config.method", "mtp"),
            "draft(-simple)?": sets("speculative_config.method", "draft_model"),
            r"(ngram[\w-]*,?)+": sets("speculative_config.method", "ngram"),
        },
        refused("give one of draft-mtp, draft-simple and ngram-simple"),
    ),
    "--spec-default": sets("speculative_config.method", "ngram"),
    "-md --model-draft --spec-draft-model FILE": _draft_model,
    "-hfd -hfrd --hf-repo-draft --spec-draft-hf REPO": lambda value: _draft_model(_repository(value).settings["model"]),
    "--spec-draft-n-max --draft --draft-n --draft-max N": _guesses,
    "--spec-draft-n-min --draft-min --draft-n-min --spec-draft-p-min --draft-p-min --spec-ngram-size-n "
    "--spec-draft-p-split --draft-p-split --spec-ngram-min-hits --spec-ngram-simple-size-n --spec-ngram-simple-size-m "
    "--spec-ngram-simple-min-hits --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits "
    "--spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits "
    "--spec-ngram-size-m --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match N": noted(
        "the number of guesses follows how many are accepted"
    ),
    "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft --spec-draft-device -cd "
    "--ctx-size-draft -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v "
    "-td --threads-draft --spec-draft-threads -tbd --threads-batch-draft --spec-draft-threads-batch -otd "
    "--override-tensor-draft --spec-draft-override-tensor -ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe "
    "--spec-draft-ncmoe --spec-draft-n-ubatch N": _DRAFT,
    "-cmoed --cpu-moe-draft --spec-draft-cpu-moe --spec-draft-backend-sampling "
    "--no-spec-draft-backend-sampling": _DRAFT,
    # Chat
    "--jinja --prefill-assistant": _TEMPLATE,
    "--no-jinja": refused("there are no built-in templates. Drop it, or name a Jinja file with --chat-template"),
    "--chat-template-file FILE": same_as("chat_template"),
    "--chat-template-kwargs JSON": same_as("default_chat_template_kwargs"),
    "-rea --reasoning [on|off|auto]": by_value({"auto": _TEMPLATE, "off": sets(_THINKS, False)}, sets(_THINKS, True)),
    "--reasoning-effort LEVEL": by_value(
        {"default": _TEMPLATE}, same_as("default_chat_template_kwargs.reasoning_effort")
    ),
    "--reasoning-budget N": by_value(
        {_NEGATIVE: noted("reasoning has no limit already")}, same_as("thinking_token_budget")
    ),
    "--reasoning-budget-message TEXT": noted("a thought that reaches its budget is closed with no message"),
    "--reasoning-format NAME": by_value({"none": sets("reasoning_parser", "none")}, _TEMPLATE),
    "--reasoning-preserve --no-reasoning-preserve": noted(
        "the template decides which earlier thoughts are kept; see --default-chat-template-kwargs"
    ),
    "-sp --special": noted('special tokens are shown to a request that has "skip_special_tokens": false'),
    # Serving
    "-a --alias NAME": same_as("served_model_name"),
    "--cors-origins ORIGINS": same_as("allowed_origins"),
    "--api-key-file FILE": refused("put the key in JAXINFER_API_KEY, or give --api-key"),
    "--ssl-key-file --ssl-cert-file --api-prefix PATH": _USE_A_PROXY,
    "--embedding --embeddings --rerank --reranking": _OWN_TASK,
    "--metrics --slots --no-slots --props --perf --no-perf": noted("/metrics and /plan are always served"),
    "--ui --webui --no-ui --no-webui": noted("the chat page is always served"),
    "--ui-mcp-proxy --webui-mcp-proxy -ag --agent": _NO_TOOLS,
    "--tools --mcp-servers-config --mcp-servers-json N": _NO_TOOLS,
    "-to --timeout --sse-ping-interval N": noted("a reply has no time limit, and a silent stream gets keep-alives"),
    "--sleep-idle-seconds N": by_value({_NEGATIVE: _OFF}, same_as("idle_timeout")),
    "-v --verbose --log-verbose --log-disable --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps": _LOG,
    "-lv --verbosity --log-verbosity --log-file N": _LOG,
    "--log-colors [on|off|auto]": _LOG,
}

VLLM: dict[str, Rule] = {
    # The model
    "--tokenizer-mode --config-format --model-impl NAME": _FORMAT,
    "--safetensors-load-strategy --model-loader-extra-config N": _LOADED,
    "--tokenizer-revision --code-revision NAME": refused("--revision holds for all of a repository. Give that instead"),
    "--hf-overrides JSON": _config_overrides,
    "--task --runner --convert NAME": by_value(
        {"auto|generate|none|pooling|embed(ding)?|score|classify": _OWN_TASK},
        _OTHER_TASK,
    ),
    "--max-cpu-loras --lora-dtype N": noted("adapters are planned with the weights; see --max-loras and --dtype"),
    "--skip-mm-profiling": _TOWER,
    "--mm-processor-kwargs OBJECT": refused("an image's size is set by --image-max-tokens. Give that instead"),
    "--mm-encoder-tp-mode --mm-processor-cache-gb --mm-processor-cache-type --mm-encoder-attn-backend N": _TOWER,
    "--allowed-local-media-path PATH": refused("no request may name a file. Drop it, and send images as data"),
    "--media-io-kwargs OBJECT": _IMAGES_ONLY,
    "--video-pruning-rate N": _IMAGES_ONLY,
    "--omni": _OTHER_TASK,
    # Hardware
    "--tp N": same_as("tensor_parallel_size"),
    "-ep --enable-expert-parallel --enable-eplb": noted("each expert is divided among the GPUs, like any other weight"),
    "--distributed-executor-backend NAME": noted("one process drives all of a host's GPUs; see --nnodes"),
    "--headless": noted("only the host with --node-rank 0 serves requests"),
    "--disable-custom-all-reduce --enable-flashinfer-autotune --no-enable-flashinfer-autotune": _KERNELS,
    "--attention-config --kernel-config OBJECT": _KERNELS,
    "--attention-backend --moe-backend --mamba-backend NAME": _KERNELS,
    "-O0 -O1 -O2 -O3": _COMPILED,
    "-O -cc --compilation-config OBJECT": _COMPILED,
    "--max-cudagraph-capture-size --max-seq-len-to-capture N": _COMPILED,
    "--cuda-graph-sizes --cudagraph-capture-sizes N...": _COMPILED,
    "--async-scheduling --no-async-scheduling": noted("the next step is scheduled during this one wherever that helps"),
    "--block-size --mamba-cache-mode --mamba-block-size --prefix-cache-retention-interval N": _CACHED,
    "--kv-cache-memory-bytes --kv-cache-memory --num-gpu-blocks-override N": noted(
        "the planner sizes the cache; see --max-model-len and --gpu-memory-utilization"
    ),
    "--calculate-kv-scales": noted("a quantized cache always works out its own scales"),
    "--mamba-ssm-cache-dtype --mamba-cache-dtype TYPE": noted("recurrent state is always float32"),
    # Speculation
    "--speculative-model MODEL": by_value({r"\[ngram\]": sets("speculative_config.method", "ngram")}, _draft_model),
    "--num-speculative-tokens N": _guesses,
    # Chat and serving
    "--api-server-count N": noted("one process serves every request"),
    "--max-num-queued-reqs N": noted("requests may wait as long as their memory allows; see --request-memory"),
    "--stream-interval N": noted("tokens are streamed as they come"),
    "--enable-reasoning": _TEMPLATE,
    "--chat-template-content-format NAME": _TEMPLATE,
    "--reasoning-parser-plugin --tool-parser-plugin --logits-processors --middleware FILE": refused(
        "no outside code is loaded. Drop it, and any parser that it defines: the template says how replies are read"
    ),
    "--guided-decoding-backend --structured-outputs-config OBJECT": noted("structured output always uses llguidance"),
    "--ssl-keyfile --ssl-certfile --root-path PATH": _USE_A_PROXY,
    "--enable-prompt-tokens-details": noted("usage always counts the cached tokens"),
    "--disable-log-requests --enable-log-requests --no-enable-log-requests --disable-log-stats "
    "--disable-uvicorn-access-log": _LOG,
    "--uvicorn-log-level --max-log-len N": _LOG,
}

# Values that only the other servers have, for options that we share with them.
FOREIGN_VALUES: dict[str, tuple[str, Rule]] = {
    "device": (r"none|((cuda|vulkan|rocm|sycl|mtl)\d+,?)+", LLAMA_SERVER["-dev DEVICES"]),
    "load_format": ("mistral|hf|fastsafetensors|runai_streamer", _FORMAT),
    "quantization": ("moe_wna16|marlin|inc", noted("the format is detected, and kernels are chosen for it")),
    "speculative_config": (rf'(?s).*"({"|".join(_DRAFT_PLACEMENT)})".*', _speculation),
    "kv_cache_dtype": ("bfloat16|float16", noted("the cache has the type of the activations; see --dtype")),
    "chat_template": (
        r"chatml|gemma|llama[234]|mistral-v\d|phi[34]|deepseek\d?|granite|gpt-oss",
        refused("there are no built-in templates. Drop it to use the model's own, or name a Jinja file"),
    ),
}

# llama.cpp's types for the cache, most precise first. Each gets one of ours that is at least as precise.
CACHE_TYPES = {
    **dict.fromkeys(("f32", "f16", "bf16"), "auto"),
    **dict.fromkeys(("q8_0", "q5_1", "q5_0"), "int8"),
    **dict.fromkeys(("q4_1", "q4_0", "iq4_nl"), "int4"),
}
