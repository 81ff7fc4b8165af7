"""Which backends suit a device, best first, and why the others don't. Pure, and free of torch."""

import importlib.metadata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from packaging.version import Version

from attention.description import AttentionDescription, plain_only
from contracts.errors import StartupError
from contracts.hardware import Device

GATHERED_KEYS = 2**16  # copied out of the pool at a time, unless one request has more
FLASHINFER_WORKSPACE_BYTES = 256 * 2**20
# The prefill kernel of the releases before it asks for more than Turing's 64 KiB of shared memory.
_FLASHINFER_ON_TURING = Version("0.6.16")

# The distributions that matter to the choice.
LIBRARIES = frozenset(
    {"triton", "vllm", "vllm-flash-attn", "flash-attn", "flash-attn-4", "xformers"}
    | {"flashinfer-python", "flashinfer-jit-cache"}
)
# vLLM's names, in its flag and in VLLM_ATTENTION_BACKEND.
_VLLM_NAMES = {
    "flash_attn": ["vllm-flash-attn", "flash-attn"],
    "flashinfer": ["flashinfer"],
    "triton_attn": ["triton"],
    "torch_sdpa": ["torch"],
}


@dataclass(frozen=True)
class Need:
    """Where a backend is asked to run."""

    device: Device
    dtype: str
    named: bool = False


def _gpu(need: Need, least: tuple[int, int], *libraries: str) -> Iterator[str]:
    device = need.device
    if not device.is_gpu:
        yield "needs a GPU"
    if device.capability < least:
        yield "needs compute capability {}.{}; this {} has {}.{}".format(
            *least, device.name, *device.capability
        )
    if device.libraries.isdisjoint(libraries):
        yield f"needs the package {' or '.join(libraries)}"


def _sixteen_bit(need: Need) -> Iterator[str]:
    if need.dtype == "float32":
        yield "needs a 16-bit dtype"


def _triton(need: Need) -> Iterator[str]:
    yield from _gpu(need, (8, 0), "triton")


def _vllm_flash_attn(need: Need) -> Iterator[str]:
    yield from _gpu(need, (8, 0), "vllm", "vllm-flash-attn")
    yield from _sixteen_bit(need)


def _flash_attn(need: Need) -> Iterator[str]:
    fourth = ["flash-attn-4"] if need.device.capability >= (9, 0) else []
    yield from _gpu(need, (8, 0), *fourth, "flash-attn")
    yield from _sixteen_bit(need)


def _flashinfer(need: Need) -> Iterator[str]:
    yield from _gpu(need, (7, 5), "flashinfer-python")
    version = need.device.flashinfer_version
    if need.device.capability == (7, 5) and version and Version(version) < _FLASHINFER_ON_TURING:
        yield f"needs version {_FLASHINFER_ON_TURING} or later on Turing; this node has {version}"
    yield from _sixteen_bit(need)
    if not need.named and "flashinfer-jit-cache" not in need.device.libraries:
        yield "compiles for a minute or more, so it needs naming, or flashinfer-jit-cache"


def _xformers(need: Need) -> Iterator[str]:
    yield from _gpu(need, (7, 0), "xformers")
    if need.device.capability > (9, 0):
        yield "has no kernel for GPUs after Hopper"


LayerRefusal = Callable[[AttentionDescription], str | None]


def _plain(head_sizes: range | tuple[int, ...], strided: bool = False) -> LayerRefusal:
    def refusal(layer: AttentionDescription) -> str | None:
        if layer.head_size not in head_sizes and not layer.latent:
            return f"has no kernel for head size {layer.head_size}"
        return plain_only(layer, strided)

    return refusal


def _triton_layer(layer: AttentionDescription) -> str | None:
    if layer.value_size > 512 or layer.head_size - layer.value_size > 128:
        return f"has no kernel for {layer}"
    return None


@dataclass(frozen=True)
class Candidate:
    path: str  # module:Class
    objections: Callable[[Need], Iterator[str]] = lambda need: iter(())
    layer_refusal: LayerRefusal = lambda layer: None

    def refusal(self, need: Need, layers: Iterable[AttentionDescription]) -> str | None:
        """Why it can serve none of these kinds of layer."""
        reasons = [self.layer_refusal(layer) for layer in layers]
        return next(self.objections(need), reasons[0] if reasons and all(reasons) else None)


_FLASH_HEADS = range(8, 257, 8)

# Fastest first; docs/attention.md has the measurements.
BACKENDS = {
    "triton": Candidate("attention.triton_backend:TritonAttention", _triton, _triton_layer),
    "vllm-flash-attn": Candidate(
        "attention.vllm_flash_attn_backend:VllmFlashAttention",
        _vllm_flash_attn,
        _plain(_FLASH_HEADS),
    ),
    "flashinfer": Candidate(
        "attention.flashinfer_backend:FlashInferAttention", _flashinfer, _plain((64, 128, 256))
    ),
    "flash-attn": Candidate(
        "attention.flash_attn_backend:FlashAttention", _flash_attn, _plain(_FLASH_HEADS)
    ),
    "xformers": Candidate(
        "attention.xformers_backend:XFormersAttention",
        _xformers,
        _plain(range(8, 2**16, 8), strided=True),
    ),
    "torch": Candidate("attention.torch_backend:TorchAttention"),
}


def refusals(need: Need, layers: list[AttentionDescription]) -> dict[str, str | None]:
    return {name: candidate.refusal(need, layers) for name, candidate in BACKENDS.items()}


def choose_backends(
    device: Device, dtype: str, layers: list[AttentionDescription], named: str | None = None
) -> list[str]:
    """The backends that can serve some of these kinds of layer, in the order in which to try them.

    `named` lists the only ones that the user allows.
    """
    reasons = refusals(Need(device, dtype, named=bool(named)), layers)
    usable = [name for name, reason in reasons.items() if reason is None]
    if not named:
        return usable
    asked = [
        name
        for word in map(str.strip, named.split(","))
        for name in ([word] if ":" in word else _VLLM_NAMES.get(word.lower(), [word.lower()]))
    ]
    unknown = [name for name in asked if ":" not in name and name not in BACKENDS]
    chosen = [name for name in asked if ":" in name or name in usable]
    if unknown or not chosen:
        problems = [f"{name} is not an attention backend" for name in unknown]
        problems = problems or [f"{name} {reasons[name]}" for name in asked]
        raise StartupError(f"{'; '.join(problems)}. Use {' or '.join(usable)}.")
    return chosen


def backends_for_layer(
    device: Device,
    dtype: str,
    layer: AttentionDescription,
    allowed: list[str],
    refusal: Callable[[str, AttentionDescription], str | None],
) -> list[str]:
    """Those of `allowed` that serve this kind of layer. If none does, any that suit the device."""
    able = [name for name in allowed if refusal(name, layer) is None]
    return able or choose_backends(device, dtype, [layer])


def known_refusal(name: str, layer: AttentionDescription) -> str | None:
    """A plug-in can be asked only once it is imported, so planning takes it to serve the layer."""
    return BACKENDS[name].layer_refusal(layer) if name in BACKENDS else None


def installed_libraries() -> frozenset[str]:
    return frozenset(name for name in LIBRARIES if any(importlib.metadata.distributions(name=name)))


def installed_version(library: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=library)), None)
