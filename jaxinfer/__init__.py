"""LLM inference on JAX. Names load on first use, so that importing this package does not import JAX."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "LLM": "engine.llm",
    "AsyncLLM": "engine.async_llm",
    "SamplingParams": "engine.sampling_params",
    "StructuredOutputsParams": "engine.sampling_params",
    "LoRARequest": "engine.lora_request",
    "RequestOutput": "engine.outputs",
    "CompletionOutput": "engine.outputs",
    "Logprob": "engine.outputs",
    "PoolingParams": "engine.pooling_params",
    "EmbeddingRequestOutput": "engine.pooling_params",
    "ScoringRequestOutput": "engine.pooling_params",
    "plan": "planner.api",
    "load_model": "runtime.standalone",
    "load_tokenizer": "formats.open",
    "JaxinferError": "errors",
    "UsageError": "errors",
    "CheckpointError": "errors",
    "RequestError": "errors",
    "DoesNotFitError": "errors",
    "EngineError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
