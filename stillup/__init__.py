"""Stillup's public Python names."""

from contracts.errors import RequestError, StartupError
from serve_app import build_app
from serve_app.api.python.outputs import CompletionOutput, Logprob, RequestOutput
from stillup.llm import LLM
from stillup.lora_request import LoRARequest
from stillup.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "LoRARequest",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "build_app",
]
