"""Every option, declared once. Flags, `LLM(...)` keywords, YAML keys and docs/options.md all come from here."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from jaxinfer import units
from jaxinfer.errors import UsageError
from jaxinfer.units import one_of, whole_number

LOAD_TIME_QUANTIZATIONS = ("int8", "int4", "nf4")
STORED_QUANTIZATIONS = (
    "gptq",
    "awq",
    "auto-round",
    "mlx",
    "gguf",
    "exl2",
    "compressed-tensors",
    "bitsandbytes",
    "mxfp4",
    "fp8",
    "modelopt",
)
GGUF_TYPES = {
    **{"F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q6_K": 18, "Q5_K_M": 17, "Q5_K_S": 16, "Q5_1": 9, "Q5_0": 8},
    **{"Q4_K_M": 15, "Q4_K_S": 14, "Q4_1": 3, "Q4_0": 2, "IQ4_NL": 25, "IQ4_XS": 30, "MXFP4_MOE": 38},
    **{"Q3_K_L": 13, "Q3_K_M": 12, "Q3_K_S": 11, "IQ3_M": 27, "IQ3_S": 26, "IQ3_XS": 22, "IQ3_XXS": 23},
    **{"Q2_K": 10, "Q2_K_S": 21, "Q2_0": 41, "IQ2_M": 29, "IQ2_S": 28, "IQ2_XS": 20, "IQ2_XXS": 19, "TQ2_0": 37},
    **{"IQ1_M": 31, "IQ1_S": 24, "TQ1_0": 36, "Q1_0": 40},
}
"""The types of file that llama.cpp's quantizer makes, each with its `general.file_type`."""
_MOST_ADAPTERS = 64


@dataclass(frozen=True)
class Option:
    read: Callable[[Any], Any]
    metavar: str
    help: str
    short_flag: str | None = None
    stands_for: tuple[str, Any] | None = None
    """For a switch that is only another way to give this option this value."""

    @property
    def is_switch(self) -> bool:
        return self.read is units.read_switch

    @property
    def takes_several(self) -> bool:
        return self.read is units.read_names or self.metavar.endswith(" ...")


def option(default: Any, read: Callable[[Any], Any], metavar: str, help: str, short_flag: str | None = None) -> Any:
    return field(default=default, metadata={"option": Option(read, metavar, help, short_flag)})


def switch(default: bool, help: str) -> Any:
    return option(default, units.read_switch, "", help)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def did_you_mean(name: str, known: Iterable[str], least_likeness: float = 0.6) -> str:
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=least_likeness)
    return f" Did you mean {close[0]}?" if close else ""


class Options:
    """A frozen dataclass whose fields are declared with `option` and `switch`."""

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {item.name: item.metadata["option"] for item in dataclasses.fields(cls)}  # type: ignore[arg-type]

    @classmethod
    def parse(cls, **keywords: Any) -> Self:
        """Takes values as people type them. None asks for the default."""
        return cls(**cls._read(keywords))

    def updated(self, **keywords: Any) -> Self:
        """These options with more typed after them, which win."""
        return dataclasses.replace(self, **self._read(keywords))  # type: ignore[type-var]

    @classmethod
    def _read(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        declared = cls.declared()
        values: dict[str, Any] = {}
        for name, typed in keywords.items():
            if name not in declared:
                raise UsageError(f"There is no option {name!r}.{did_you_mean(name, declared)}")
            if typed is None:
                continue
            try:
                value = declared[name].read(typed)
            except ValueError as expected:
                raise UsageError(f"{flag(name)} takes {expected}, not {str(typed)[:80]!r}.") from None
            if shorthand := declared[name].stands_for:
                if not value:
                    continue
                name, value = shorthand
            if values.setdefault(name, value) != value:
                raise UsageError(f"{flag(name)} is given as both {values[name]} and {value}. Choose one.")
        return values


def _read_method(value: Any) -> str | None:
    """vLLM also names the MTP head by family, as in `qwen3_next_mtp`."""
    return one_of("ngram", "mtp", "draft_model")("mtp" if str(value).lower().endswith("_mtp") else value)


@dataclass(frozen=True)
class SpeculativeConfig(Options):
    method: Literal["ngram", "mtp", "draft_model"] = option(
        "draft_model", _read_method, "NAME", "Look guesses up in the text, or ask the checkpoint's own head or `model`."
    )
    model: str | None = option(None, units.read_path, "MODEL", "A smaller model with the same vocabulary.")
    num_speculative_tokens: int = option(4, whole_number(1, 32), "N", "The most tokens guessed in one step.")
    prompt_lookup_max: int = option(4, whole_number(1, 64), "N", "The longest n-gram looked up.")
    prompt_lookup_min: int = option(2, whole_number(1, 64), "N", "The shortest n-gram looked up.")


def _read_speculation(value: Any) -> SpeculativeConfig:
    if isinstance(value, SpeculativeConfig):
        return value
    keys = {str(key): item for key, item in units.read_object(value).items()}
    try:
        config = SpeculativeConfig.parse(**keys)
    except UsageError as error:
        known = ", ".join(SpeculativeConfig.declared())
        raise ValueError(f"the keys {known} ({str(error).removeprefix('--').replace('-', '_')})") from None
    if (config.method == "draft_model") != (config.model is not None):
        raise ValueError('either {"method": "mtp"}, {"method": "ngram"} or {"model": "DRAFT"}')
    if config.prompt_lookup_min <= config.prompt_lookup_max:
        return config
    moved = "prompt_lookup_max" if "prompt_lookup_min" in keys else "prompt_lookup_min"
    if moved in keys:
        raise ValueError("a prompt_lookup_min that is at most prompt_lookup_max")
    return config.updated(**{moved: keys.get("prompt_lookup_min", config.prompt_lookup_max)})


def _or_gguf_type(read: Callable[[Any], str | None]) -> Callable[[Any], str | None]:
    def read_either(value: Any) -> str | None:
        name = str(value).strip().upper().replace("-", "_")
        name += "_M" * (name in ("Q3_K", "Q4_K", "Q5_K"))
        try:
            return name if name in GGUF_TYPES else read(value)
        except ValueError as expected:
            raise ValueError(f"{expected}, or a type of GGUF ({', '.join(GGUF_TYPES)})") from None

    return read_either


def _read_context(value: Any) -> int | None:
    return None if str(value).strip().lower() in ("auto", "-1") else units.read_tokens(value)


def _read_size_or_zero(value: Any) -> int:
    return 0 if str(value).strip() == "0" else units.read_size(value)


def _read_size_or_none(value: Any) -> int | None:
    return _read_size_or_zero(value) or None


def _read_image_limit(value: Any) -> int | None:
    """vLLM also limits video and audio here, of which no request may have any."""
    try:
        if isinstance(value, str) and "=" in value:
            value = dict(pair.strip().split("=") for pair in value.split(","))
        is_number = str(value).strip().isdigit()
        limits = {"image": value} if is_number else units.read_object(value)
        if limits.keys() - {"image", "video", "audio"}:
            raise ValueError
        limit = limits.get("image")
        limit = limit.get("count") if isinstance(limit, Mapping) else limit
        return None if limit is None else whole_number(0)(limit)
    except ValueError:
        raise ValueError("""a number of images, or '{"image": 4}'""") from None


def _read_domains(value: Any) -> tuple[str, ...]:
    domains = tuple(each.strip().lower() for each in units.read_names(value))
    if any(mark in domain for domain in domains for mark in "/*@") or any(each.count(":") == 1 for each in domains):
        raise ValueError("names of hosts, such as example.com, with no scheme, port or wildcard")
    return domains


def _read_adapters(value: Any) -> tuple[tuple[str, str], ...]:
    """vLLM also takes each as JSON, with a `name` and a `path`."""

    def pair(item: Any) -> tuple[str, str]:
        if isinstance(item, Mapping) or str(item).lstrip().startswith("{"):
            item = [units.read_object(item).get(key) for key in ("name", "path")]
        name, path = item if isinstance(item, list | tuple) else str(item).split("=", 1)
        return units.read_text(name).strip(), units.read_path(path)

    items = value.items() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
    try:
        pairs = tuple(map(pair, items))
    except ValueError:
        raise ValueError("NAME=PATH for each adapter") from None
    if not len(dict(pairs)) == len(pairs) <= _MOST_ADAPTERS:
        raise ValueError(f"up to {_MOST_ADAPTERS} adapters, each with a name of its own")
    return pairs


@dataclass(frozen=True)
class EngineOptions(Options):
    """Already parsed: sizes are in bytes, except those whose help says otherwise. None leaves it to the planner."""

    quantization: str | None = option(
        None,
        _or_gguf_type(
            one_of(
                "auto",
                *LOAD_TIME_QUANTIZATIONS,
                *STORED_QUANTIZATIONS,
                none=None,
                gptq_marlin="gptq",
                awq_marlin="awq",
                mxfp8="fp8",
                modelopt_fp4="modelopt",
                modelopt_mxfp8="modelopt",
                modelopt_mixed="modelopt",
            )
        ),
        "NAME",
        "`int8`, `int4` or `nf4` quantizes a 16-bit checkpoint while loading. `auto` takes the mildest of none, int8 "
        "and int4 that fits. `gptq`, `awq`, `gguf`, `exl2`, `compressed-tensors`, `bitsandbytes`, `mxfp4`, `fp8` and "
        "`modelopt` are checked against what the files hold, which is always detected. A type of GGUF, such as "
        "`Q4_K_M`, picks that file of a repository, or else sizes it from the config, for `plan` and "
        "`--load-format dummy`.",
        "-q",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto",
        one_of(
            *("auto", "bfloat16", "float16", "float32"),
            **{"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"},
        ),
        "TYPE",
        "Activations: `auto`, `bfloat16`, `float16` (`half`) or `float32`. With `float32` no step rounds activations "
        "or the cache lower.",
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8_e4m3", "fp8_e5m2", "int4"] = option(
        "auto",
        one_of("auto", "int8", "fp8_e4m3", "fp8_e5m2", "int4", fp8="fp8_e4m3"),
        "TYPE",
        "`auto`; `int8`, `fp8` (`fp8_e4m3`) or `fp8_e5m2`, which hold twice the tokens; or `int4`, nearly four times.",
    )
    max_model_len: int | None = option(
        None,
        _read_context,
        "TOKENS",
        "The context, such as `4096` or `32k`. Default: the longest that fits, up to the model's own. Above the "
        "model's own, RoPE is scaled.",
    )
    max_num_seqs: int | None = option(
        None,
        whole_number(1, 65536),
        "N",
        "The most sequences that run at once; no more than a step has tokens. Default: planned.",
    )
    max_num_batched_tokens: int | None = option(
        None, units.read_tokens, "TOKENS", "The most tokens in one step. Default: planned."
    )
    tensor_parallel_size: int | None = option(
        None,
        whole_number(1),
        "N",
        "Devices that share each layer. Default: planned. On the CPU it makes virtual devices.",
        "-tp",
    )
    pipeline_parallel_size: int | None = option(
        None, whole_number(1), "N", "Groups of devices that each run some of the layers. Default: planned.", "-pp"
    )
    gpu_memory_utilization: float = option(
        0.9,
        units.read_share,
        "SHARE",
        "The share of each GPU to use, never more than is free. `1.0` leaves only an estimated margin.",
        "-gmu",
    )
    device_memory: tuple[int, ...] | None = option(
        None,
        units.read_sizes,
        "SIZE[,SIZE...]",
        "The budget of each device. On the CPU it makes one virtual device per size, which rehearses a GPU rig.",
    )
    host_memory: int | None = option(
        None,
        units.read_size,
        "SIZE",
        "A cap on the process's peak resident memory. Default: what is available, within the cgroup's limit.",
    )
    request_memory: int | None = option(
        None,
        units.read_size,
        "SIZE",
        "Host memory for the server's open requests and stored responses. Default: planned.",
    )
    cpu_offload_gb: float | None = option(
        None,
        units.read_gibibytes,
        "GIB",
        "Keep at least this many GiB of weights per device on the host. More than the model means all of it, and 0 "
        "forbids offload. Default: planned.",
    )
    expert_cache: int | None = option(
        None,
        _read_size_or_zero,
        "SIZE",
        "Each device's memory for experts that change with use; on a CPU, the RAM for those that are otherwise on "
        "disk. `0` places whole layers. Default: planned.",
    )
    swap_space: float | None = option(
        None,
        units.read_gibibytes,
        "GIB",
        "GiB of host memory for KV pages pushed off the device; 0 for none. Default: planned.",
    )
    gpus: str | None = option(
        None,
        units.read_text,
        "SPEC",
        "For `plan` only: hardware that is not here, such as `4x3090`, `a100-40gb`, `3090,3060` or `2x48GiB`.",
    )
    device: Literal["auto", "cuda", "cpu"] = option(
        "auto", one_of("auto", "cuda", "cpu", gpu="cuda"), "NAME", "`auto`, `cuda` or `cpu`."
    )
    kernels: Literal["auto", "pallas", "native", "reference"] = option(
        "auto",
        one_of("auto", "pallas", "native", "reference"),
        "NAME",
        "`auto`, `pallas` (interpreted where there is no GPU), `native` or `reference`. A named one never falls back.",
    )
    load_format: Literal["auto", "dummy"] = option(
        "auto",
        one_of("auto", "dummy", safetensors="auto", gguf="auto", bitsandbytes="auto"),
        "NAME",
        "`auto`, or `dummy` for random weights in the real shapes and encoding.",
    )
    pooling: Literal["auto", "mean", "cls", "last", "off"] = option(
        "auto",
        one_of("auto", "mean", "cls", "last", "off", lasttoken="last", rank="auto"),
        "NAME",
        "`auto` follows the checkpoint. `mean`, `cls` or `last` makes an embedding model that pools so, and `off` "
        "makes a decoder generate.",
    )
    language_model_only: bool = switch(False, "Leave the vision tower out, and refuse images.")
    mmproj: str | None = option(
        None,
        units.read_path,
        "FILE",
        "The GGUF of the vision tower: a path, or a name in the model's folder or repository. Default: one there "
        "that suits the model.",
    )
    limit_mm_per_prompt: int | None = option(
        None,
        _read_image_limit,
        "JSON",
        'The most images in a prompt, as `{"image": 4}`. Above 0, it makes room for the tower even at a cost in '
        "context. Default: 100.",
    )
    image_max_tokens: int | None = option(
        None,
        units.read_tokens,
        "TOKENS",
        "Shrink an image to this many tokens. Default: the model's own, but 2048 at most for Qwen.",
    )
    allowed_media_domains: tuple[str, ...] = option(
        (), _read_domains, "HOST ...", "Hosts from which an image's URL may be fetched. Default: none."
    )
    enable_lora: bool = switch(False, "Make room for adapters that Python's `lora_request` names while running.")
    lora_modules: tuple[tuple[str, str], ...] = option(
        (), _read_adapters, "NAME=PATH ...", "PEFT adapters to load. A request picks one by giving its name as `model`."
    )
    max_lora_rank: int | None = option(
        None,
        whole_number(1, 1024),
        "N",
        "The highest rank of an adapter. Default: any for `--lora-modules`, and else 16.",
    )
    max_loras: int | None = option(
        None,
        whole_number(1, _MOST_ADAPTERS),
        "N",
        "Without `--lora-modules`, how many adapters are held at once. Default: 4.",
    )
    enforce_eager: bool = switch(False, "Start fastest, by compiling the fewest batch shapes.")
    speculative_config: SpeculativeConfig | None = option(  # noqa: RUF009
        None,
        _read_speculation,
        "JSON",
        'Speculative decoding: `{"method": "mtp"}`, `{"method": "ngram"}` or `{"model": DRAFT}`, with '
        "`num_speculative_tokens`.",
    )
    nnodes: int = option(1, whole_number(1, 1024), "N", "Hosts that run the model together.")
    node_rank: int = option(0, whole_number(0), "N", "This host's number, from 0. Rank 0 serves.")
    master_addr: str = option("127.0.0.1", units.read_text, "ADDRESS", "Where the other hosts reach rank 0.")
    master_port: int = option(29501, whole_number(1, 65535), "PORT", "The port on which rank 0 meets the other hosts.")
    tokenizer: str | None = option(None, units.read_path, "MODEL", "Take the tokenizer from this folder or hub id.")
    chat_template: str | None = option(
        None, units.read_text, "TEMPLATE", "A Jinja file, or a template's text, in place of the model's own."
    )
    revision: str | None = option(None, units.read_text, "NAME", "The branch, tag or commit of a hub id.")
    download_dir: str | None = option(
        None, units.read_path, "FOLDER", "Where hub models are kept. Default: the Hugging Face cache."
    )
    seed: int | None = option(
        None, whole_number(-(2**63), 2**64 - 1), "N", "Seeds dummy weights, and requests that bring no seed."
    )
    enable_prefix_caching: bool = switch(
        True, "Reuse the cache of a prompt's start that was seen before. `--no-enable-prefix-caching` turns it off."
    )
    prompt_cache_disk: int | None = option(
        None,
        _read_size_or_none,
        "SIZE",
        "Keep up to this much of the prefix cache in the cache folder, across restarts. Off by default.",
    )
    enable_chunked_prefill: bool = switch(True, "Accepted for vLLM's sake: long prompts are always read in chunks.")
    enable_auto_tool_choice: bool = switch(
        True, "Accepted for vLLM's sake: a model that has tools may always call one."
    )
    trust_remote_code: bool = switch(False, "Accepted for vLLM's sake: no checkpoint's code is ever run.")
    cpu_cores: int | None = option(
        None,
        whole_number(1, 1024),
        "N",
        "For `plan` only: the cores of another machine. Default: this one's, or 8 with `--gpus`.",
    )
    host_bandwidth: float | None = option(
        None,
        units.read_bandwidth,
        "GB/s",
        "For `plan` only: how fast another machine's RAM is read. Default: measured here, or 60 with `--gpus` or "
        "`--cpu-cores`.",
    )

    @classmethod
    def declared(cls) -> dict[str, Option]:
        shorthands = {
            f"load_in_{bits}bit": Option(
                units.read_switch, "", f"The same as `-q int{bits}`.", stands_for=("quantization", f"int{bits}")
            )
            for bits in (4, 8)
        }
        return super().declared() | shorthands

    def __post_init__(self) -> None:
        if self.node_rank >= self.nnodes:
            raise UsageError(f"--node-rank {self.node_rank} must be below --nnodes, which is {self.nnodes}.")
        if self.prompt_cache_disk and not self.enable_prefix_caching:
            raise UsageError(
                "--prompt-cache-disk keeps the prefix cache, which --no-enable-prefix-caching turns off. Drop one."
            )
        if self.prompt_cache_disk and self.nnodes > 1:
            raise UsageError("--prompt-cache-disk works on one host only. Drop it, or --nnodes.")
        if self.expert_cache and (self.nnodes > 1 or self.cpu_offload_gb == 0):
            other = "--nnodes" if self.nnodes > 1 else "--cpu-offload-gb 0"
            raise UsageError(f"--expert-cache offloads the other experts, which {other} does not allow. Drop one.")
        if self.insists_on_images and (self.language_model_only or self.limit_mm_per_prompt == 0):
            raise UsageError("One option asks for images, and another for the language model alone. Drop one.")
        if (self.max_lora_rank or self.max_loras) and not self.wants_lora:
            raise UsageError("--max-lora-rank and --max-loras need --enable-lora or --lora-modules.")
        if not self.enable_chunked_prefill:
            raise UsageError(
                "Chunked prefill cannot be turned off: it bounds a step's memory. "
                "Raise --max-num-batched-tokens for larger chunks."
            )
        if not self.enable_auto_tool_choice:
            raise UsageError('Automatic tool choice cannot be turned off. Send "tool_choice": "none" in a request.')

    @property
    def other_machine_flags(self) -> list[str]:
        """Those given that describe hardware which is not here."""
        return [flag(name) for name in ("gpus", "cpu_cores", "host_bandwidth") if getattr(self, name)]

    @property
    def insists_on_images(self) -> bool:
        return bool(self.mmproj or self.limit_mm_per_prompt or self.image_max_tokens)

    @property
    def wants_lora(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @property
    def wants_mtp(self) -> bool:
        return self.speculative_config is not None and self.speculative_config.method == "mtp"


@dataclass(frozen=True)
class ServerOptions(Options):
    host: str = option("127.0.0.1", units.read_text, "ADDRESS", "The address to listen on; `0.0.0.0` for all.")
    port: int = option(8000, whole_number(0, 65535), "PORT", "The port to listen on; 0 for any free one.")
    api_key: str | None = option(
        None,
        units.read_text,
        "KEY",
        "Require this key of clients. Default: `JAXINFER_API_KEY` or `VLLM_API_KEY`, if set.",
    )
    served_model_name: tuple[str, ...] = option(
        (), units.read_names, "NAME", "The model's names in the API. Default: the model as it was given."
    )
    allowed_origins: tuple[str, ...] = option(
        (), units.read_names, "ORIGINS", "Web origins that may call the API, as a JSON list or separated by commas."
    )
    shutdown_timeout: float = option(
        25.0, units.read_seconds, "SECONDS", "How long SIGTERM lets running requests finish."
    )
    tool_call_parser: str | None = option(
        None, units.read_text, "NAME", "How the model writes tool calls. Default: found from its chat template."
    )
    reasoning_parser: str | None = option(
        None, units.read_text, "NAME", "How the model marks its reasoning. Default: found from its chat template."
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(  # noqa: RUF009
        None,
        units.read_object,
        "JSON",
        'Template variables for requests that do not set them, such as `{"enable_thinking": false}`.',
    )
    thinking_token_budget: int | None = option(
        None, whole_number(0), "TOKENS", "Close the reasoning after this many tokens, unless a request says otherwise."
    )
    override_generation_config: dict[str, Any] | None = option(  # noqa: RUF009
        None, units.read_object, "JSON", 'Sampling defaults for requests, such as `{"temperature": 0.6}`.'
    )
    generation_config: Literal["auto", "vllm"] = option(
        "auto", one_of("auto", "vllm"), "NAME", "`auto` takes sampling defaults from the checkpoint; `vllm` takes none."
    )

    @classmethod
    def parse(cls, **keywords: Any) -> Self:
        if keywords.get("api_key") is None:
            keywords["api_key"] = os.environ.get("JAXINFER_API_KEY") or os.environ.get("VLLM_API_KEY") or None
        return super().parse(**keywords)
