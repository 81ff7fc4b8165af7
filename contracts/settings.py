"""Every setting, defined once for flags, Serve YAML and the docs."""

import difflib
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)

from contracts import setting_values as read
from contracts import vllm_flags
from contracts.errors import StartupError
from contracts.shard import Topology
from contracts.speculation import SpeculativeConfig

_MOST_VERIFIED_ROWS = 256  # Beyond this a GPU has no idle arithmetic left for drafts.

File = Annotated[str, Field(min_length=1), AfterValidator(read.full_path)]
Size = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(read.size)]
Seconds = Annotated[float, Field(gt=0)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(read.from_json)]
DType = Literal["auto", "bfloat16", "float16", "float32"]
AnyCase = BeforeValidator(read.lower)


class Settings(BaseModel):
    """What a user can set. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    model: Annotated[str, Field(min_length=1)]
    """A Hugging Face model name, or a folder with safetensors weights."""
    served_model_name: Annotated[list[str], BeforeValidator(read.listed)] = []
    """The names that requests may use. Default: the model's."""
    runner: Annotated[Literal["auto", "generate", "pooling"], AnyCase] = "auto"
    """`pooling` is for embedding models and rerankers. `auto` tells by the model's files."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    download_dir: str | None = None
    """Where hub downloads go. Default: the Hugging Face cache."""
    hf_token: Annotated[SecretStr | None, BeforeValidator(read.hub_token)] = None
    """The hub token for a private or gated model. Default: `HF_TOKEN`, or the saved login."""
    tokenizer: str | None = None
    """A hub name or folder to take the tokenizer from. Default: the model's."""
    chat_template: str | None = None
    """A Jinja chat template, or a file that holds one. Default: the tokenizer's."""
    default_chat_template_kwargs: Annotated[
        JsonObject, AfterValidator(read.template_variables)
    ] = {}
    """JSON with variables for the chat template. A request's `chat_template_kwargs` win."""
    generation_config: str = "auto"
    """Where sampling defaults come from: `auto` for the model's `generation_config.json`, a
    folder that holds one, or `vllm` for neutral defaults."""
    override_generation_config: Annotated[
        JsonObject, AfterValidator(read.generation_overrides)
    ] = {}
    """JSON with sampling defaults that replace those, such as `{"temperature": 0.6}`. Its
    `max_new_tokens` is a limit on every answer."""
    hf_overrides: Annotated[JsonObject, AfterValidator(read.with_exponents_read)] = {}
    """JSON that replaces entries of the model's `config.json`."""
    trust_remote_code: bool = False
    """Let the model's config and tokenizer run their own Python code."""
    load_format: Annotated[Literal["auto", "safetensors", "dummy"], AnyCase] = "auto"
    """`dummy` makes random weights from `config.json` alone."""
    dtype: Annotated[DType, BeforeValidator(read.dtype)] = "auto"
    """`auto` is the checkpoint's 16-bit type, float16 before Ampere, and float32 on a CPU."""
    quantization: (
        Annotated[
            Literal[
                "gptq",
                "gptq_marlin",
                "awq",
                "awq_marlin",
                "fp8",
                "compressed-tensors",
                "mxfp4",
                "modelopt",
                "modelopt_fp4",
                "modelopt_mixed",
            ],
            AnyCase,
        ]
        | None
    ) = None
    """`fp8` quantizes a 16-bit checkpoint as it loads. Default: what the checkpoint is."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Makes the seeds given to requests that bring none repeat from run to run."""

    language_model_only: bool = False
    """Leave out a checkpoint's vision tower, and take no images."""
    limit_mm_per_prompt: Annotated[
        dict[Literal["image", "video", "audio"], Annotated[int, Field(ge=0)]],
        BeforeValidator(read.media_limits),
    ] = {}
    """JSON with the most images in a prompt, such as `{"image": 8}`. Default: 100."""
    mm_processor_kwargs: JsonObject = {}
    """JSON with options for the image processor, such as `{"max_pixels": 2100000}`."""
    allowed_media_domains: Annotated[list[str], BeforeValidator(read.hosts)] = []
    """The hosts that images may be fetched from. Default: none, so only `data:` URLs work."""

    enable_lora: bool = False
    """Serve LoRA adapters beside the base model. A request's `model` picks one."""
    lora_modules: Annotated[list[read.LoraModule], BeforeValidator(read.lora_modules)] = []
    """Adapters to serve, each as `name=path`, where the path is a PEFT folder or a hub name."""
    max_loras: Annotated[int, Field(ge=1, le=1024)] = 1
    """Adapters that the GPUs hold, and so that can share a step. Requests for others wait."""
    max_lora_rank: Annotated[int, Field(ge=1, le=512)] = 16
    """The highest rank of any adapter."""
    max_cpu_loras: Size | None = None
    """Adapters that each GPU's node keeps ready in host memory. Default: 4 times `max_loras`."""
    allow_runtime_lora_updating: bool = False
    """Let whoever has an API key load adapters from the server's disk or the hub, and unload them.
    `VLLM_ALLOW_RUNTIME_LORA_UPDATING=1` sets it too."""

    device: Annotated[Literal["auto", "cuda", "cpu"], AnyCase] = "auto"
    """`auto` is `cuda` if the Ray cluster has a GPU now."""
    tensor_parallel_size: Size = 1
    """GPUs that share each layer. Any count up to the number of attention heads."""
    pipeline_parallel_size: Size = 1
    """Stages that the layers are dealt out to."""
    data_parallel_size: Size = 1
    """Engines, each with GPUs of its own and a whole copy of the model."""
    enable_expert_parallel: bool = False
    """Tensor-parallel GPUs take whole experts each, rather than some columns of every expert."""
    disable_custom_all_reduce: bool = False
    """Leave every all-reduce to NCCL, and use no one-shot kernel for small steps."""
    placement_timeout: Annotated[float, Field(ge=0)] = 0.0
    """Seconds that start-up waits for nodes to join a cluster that has too few GPUs."""
    attention_backend: str | None = None
    """A backend's name, `module:Class` for your own, or several with commas to try in order.
    Default: `VLLM_ATTENTION_BACKEND`, or the best for each GPU."""
    sparse_prefill: bool = True
    """Approximate long prompts' attention, if the checkpoint has `sparse_attention_config.json`."""
    enforce_eager: bool = False
    """Use no CUDA graphs."""

    max_model_len: Annotated[Size | None, BeforeValidator(read.unless_auto)] = None
    """The longest prompt plus answer, in tokens. The default, `auto`, is the model's context, or
    what the pool holds."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.92
    """The share of each GPU's memory that the engine may use, its standby included."""
    kv_cache_memory_bytes: Annotated[int, Field(gt=0), BeforeValidator(read.size)] | None = None
    """The KV pool's size on each device, such as `20G`. `gpu_memory_utilization` and
    `cpu_kv_cache_gib` then have no effect."""
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"], AnyCase] = "auto"
    """`auto` is the model's dtype. FP8 holds twice the tokens, on any device."""
    cpu_kv_cache_gib: Annotated[float, Field(gt=0)] = 2.0
    """The KV pool's size on a CPU."""
    swap_space: Annotated[float, Field(ge=0)] = 0.0
    """GiB of host memory for each GPU, where evicted KV waits in place of being recomputed."""
    num_gpu_blocks_override: Size | None = None
    """The number of KV blocks, in place of what fits."""
    block_size: Annotated[int, Field(ge=1, le=1024)] = 16
    """Tokens in a KV block."""
    enable_prefix_caching: bool = True
    """Reuse the KV of prompts that start alike."""

    max_num_seqs: Annotated[Size, Field(le=16384)] = 256
    """The most requests that run at once."""
    max_num_batched_tokens: Size = 8192
    """The most tokens in a step. Steps are also kept to about half a second."""
    enable_chunked_prefill: bool = True
    """Mix prompts into decode steps. A prompt too large for a step is split either way."""
    num_scheduler_steps: Annotated[int, Field(ge=1, le=64)] | None = None
    """Decode steps in one call to the workers. Unset, the scheduler chooses as it goes."""
    speculative_config: Annotated[SpeculativeConfig | None, BeforeValidator(read.from_json)] = None
    """JSON that names a drafter for speculative decoding, such as `{"method": "ngram"}`."""
    max_queued_requests: Annotated[int, Field(ge=0)] = 4096
    """Requests that may wait beyond `max_num_seqs`. More get a 429."""
    scheduling_policy: Annotated[Literal["fcfs", "priority"], AnyCase] = "fcfs"
    """With `priority`, a request may bring a `priority`, and the lowest goes first."""

    api_server_count: Size | None = None
    """Ingress processes. Default: one for every four cores, up to four and two more for each
    further engine. With `seed`, or behind Serve's proxy, one."""
    api_key: Annotated[
        list[Annotated[SecretStr, Field(min_length=1), BeforeValidator(read.stripped)]],
        BeforeValidator(read.listed),
    ] = []
    """Keys, one of which each request must bring. Default: `STILLUP_API_KEY` or `VLLM_API_KEY`."""
    tenant_keys: Annotated[dict[str, list[SecretStr]], BeforeValidator(read.tenant_keys)] = {}
    """JSON with more API keys, under the names of their tenants, such as `{"search": "KEY"}`.
    Default: `STILLUP_TENANT_KEYS`."""
    ssl_certfile: File | None = None
    """A certificate chain in PEM. With it, the server speaks HTTPS only."""
    ssl_keyfile: File | None = None
    """That certificate's private key."""
    ssl_ca_certs: File | None = None
    """The certificates of the authorities that sign those of clients."""
    ssl_cert_reqs: Annotated[int, Field(ge=0, le=2)] = 0
    """With 2, a client must show a certificate. With 1, it is checked if it shows one."""
    ssl_ciphers: str | None = None
    """The cipher suites for TLS 1.2, in OpenSSL's format."""
    allowed_origins: Annotated[list[str], BeforeValidator(read.origins)] = ["*"]
    """The web origins whose pages may call the server."""
    root_path: Annotated[str, Field(pattern=r"^(/.*)?$")] = ""
    """A path prefix that a reverse proxy puts before the routes."""
    max_body_mib: Annotated[float, Field(gt=0)] = 64.0
    """The largest request body. A larger one gets a 413."""
    max_logprobs: Annotated[int, Field(ge=0, le=1024)] = 20
    """The most alternatives that a request may ask to have scored for each token."""
    tool_call_parser: Annotated[
        Literal[
            "auto",
            "deepseek_v3",
            "deepseek_v31",
            "gemma4",
            "glm45",
            "glm47",
            "granite",
            "hermes",
            "kimi_k2",
            "llama3_json",
            "mistral",
            "openai",
            "qwen3_coder",
            "qwen3_xml",
            "none",
        ],
        AnyCase,
    ] = "auto"
    """The format of the model's tool calls. `auto` reads it from the chat template."""
    enable_auto_tool_choice: bool = True
    """Look for tool calls in answers whose `tool_choice` is `auto`."""
    reasoning_parser: Annotated[
        Literal[
            "auto",
            "deepseek_r1",
            "deepseek_v3",
            "gemma4",
            "glm45",
            "glm47",
            "kimi_k2",
            "mistral",
            "openai_gptoss",
            "qwen3",
            "none",
        ],
        AnyCase,
    ] = "auto"
    """The format of the model's thoughts. `auto` reads it from the chat template."""
    uvicorn_log_level: Annotated[
        Literal["trace", "debug", "info", "warning", "error", "critical"], AnyCase
    ] = "warning"
    """`info` and below log a line for each HTTP request, without its prompt."""
    enable_log_requests: bool = False
    """Log each request as it ends: its id, tenant, token counts and times, but never its text."""
    otlp_traces_endpoint: str | None = None
    """The OpenTelemetry collector that gets a span for each request. It needs the extra `otel`."""

    standby: bool = True
    """Keep a warm group of workers to take over after a fault."""
    step_timeout: Seconds | None = None
    """The least time a step gets before it counts as hung. Default: 0.4 s for one GPU with a
    standby, otherwise 1 s on GPUs and 5 s on CPUs."""
    min_gpus: Annotated[Size | None, AfterValidator(read.at_most_ranks)] = None
    """An engine that lacks GPUs and finds no spare goes on with as few as this, and grows back
    when they return. Default: it waits for all."""
    regrow_delay: Annotated[float, Field(ge=0)] = 30.0
    """Seconds that GPUs must be back before a shrunk engine pauses to grow."""
    recovery_timeout: Seconds = 300.0
    """Seconds that requests wait for a recovery before they get an error."""
    drain_timeout: Seconds = 600.0
    """Seconds that open streams get to finish at shutdown."""

    _is_shrunk: bool = False

    @property
    def ranks(self) -> int:
        return self.topology.gpus

    @property
    def topology(self) -> Topology:
        return Topology(self.tensor_parallel_size, self.pipeline_parallel_size)

    def on(self, topology: Topology) -> "Settings":
        """These settings, for an engine that may have fewer GPUs than they ask for."""
        moved = self.model_copy(
            update={
                "tensor_parallel_size": topology.tp_size,
                "pipeline_parallel_size": topology.stages,
            }
        )
        moved._is_shrunk = topology != self.topology
        return moved

    @property
    def is_shrunk(self) -> bool:
        """If so, the sizes that they ask of the KV pool and the context are only upper limits."""
        return self._is_shrunk

    @property
    def names(self) -> list[str]:
        """Those that requests may use for the model."""
        return self.served_model_name or [self.model]

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.tenant_keys)

    @property
    def logs_each_request(self) -> bool:
        return self.uvicorn_log_level in ("trace", "debug", "info")

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """A pipeline drafts nothing."""
        return self.speculative_config if self.pipeline_parallel_size == 1 else None

    @property
    def max_decodes(self) -> int:
        """The most rows in a step of decodes, each draft being one."""
        if self.speculation is None:
            return self.max_num_seqs
        with_drafts = self.max_num_seqs * (1 + self.speculation.most_drafts)
        return max(self.max_num_seqs, min(with_drafts, _MOST_VERIFIED_ROWS))

    @property
    def max_open_requests(self) -> int:
        """Those that may run or wait, for each engine."""
        return self.max_num_seqs + self.max_queued_requests

    @property
    def max_new_tokens(self) -> int | None:
        return self.override_generation_config.get("max_new_tokens")

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else self.limit_mm_per_prompt.get("image", 100)

    @property
    def step_floor(self) -> float:
        """For settings whose device has been decided."""
        if self.step_timeout:
            return self.step_timeout
        if self.device != "cuda":
            return 5.0
        # A false alarm then costs less than the time that this saves in a hang.
        return 0.4 if self.ranks == 1 and self.standby else 1.0

    @property
    def standby_grace(self) -> float:
        """The seconds that are added to a step's deadline while a standby warms up.

        The two groups then take turns on each GPU. The turns of different GPUs don't line up, so
        each of a call's collectives, of which there may be thousands, can wait milliseconds.
        """
        if self.device != "cuda":
            return 0.0
        return 1.0 if self.ranks == 1 else 10.0

    @property
    def heartbeat_timeout(self) -> float:
        """How late the heartbeat of an actor other than a worker may be."""
        if self.step_timeout:
            return max(5.0, 2 * self.step_timeout)
        return 5.0 if self.device == "cuda" else 8.0


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Validate flags or YAML `args`. Dashes, underscores and letter case are alike in names."""
    given = {setting_name(name): value for name, value in values.items() if value is not None}
    if backend := os.environ.get("VLLM_ATTENTION_BACKEND"):
        given.setdefault("attention_backend", backend)
    if key := key_from_environment():
        given.setdefault("api_key", key)
    if tenant_keys := os.environ.get("STILLUP_TENANT_KEYS"):
        given.setdefault("tenant_keys", tenant_keys)
    if idle := [name for name in given if name in vllm_flags.WITHOUT_EFFECT]:
        message = f"These settings have no effect in Stillup: {', '.join(idle)}."
        logging.getLogger("stillup").warning(message)
    if given.get("enable_lora") and (allowed := os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")):
        given.setdefault("allow_runtime_lora_updating", allowed)
    try:
        settings = Settings.model_validate({k: v for k, v in given.items() if k not in idle})
    except ValidationError as error:
        raise StartupError(" ".join(map(_explain, error.errors()))) from None
    for name in ("lora_modules", "allow_runtime_lora_updating"):
        if getattr(settings, name) and not settings.enable_lora:
            raise StartupError(f"{name} needs enable_lora.")
    return settings


def key_from_environment() -> str | None:
    return os.environ.get("STILLUP_API_KEY") or os.environ.get("VLLM_API_KEY")


def setting_name(written: object) -> str:
    return str(written).lstrip("-").replace("-", "_").lower()


def explain_unknown(written: str, known: Iterable[str]) -> str:
    flag, dot, key = written.partition(".")
    name = setting_name(flag).removeprefix("no_")
    name = vllm_flags.SHORT_FORMS.get(name, name)
    if reason := vllm_flags.refusal(name):
        return f"{written} is not supported. {reason}."
    if name in vllm_flags.UNSUPPORTED:
        return f"{written} is a vLLM setting that Stillup doesn't have."
    if name in Settings.model_fields or name in vllm_flags.WITHOUT_EFFECT:
        if dot:
            return f"""{written} is not supported. Write it as JSON: {flag} '{{"{key}": ...}}'."""
        return f"{written} can't be used here."
    near = difflib.get_close_matches(written, known, n=1)
    return f"Unknown setting {written}." + (f" Did you mean {near[0]}?" if near else "")


def _explain(problem: Mapping[str, Any]) -> str:
    name = problem["loc"][0]
    if name == "speculative_config" and len(problem["loc"]) > 1:
        name = f"In {name}, {problem['loc'][1]}"
    if problem["type"] == "extra_forbidden":
        return explain_unknown(name, Settings.model_fields)
    if problem["type"] == "missing":
        return f"The setting {name} is required."
    if name == "api_key":
        return "api_key must be text that isn't empty."
    if name == "hf_token":
        return "hf_token must be text without spaces or unusual characters."
    reason = problem["msg"].removeprefix("Value error, ")
    if name == "tenant_keys":
        return f"tenant_keys can't be read: {reason}."
    return f"{name} can't be {problem['input']!r}: {reason}."
