"""Which backend a device gets. Pure, and free of torch."""

from collections.abc import Callable
from dataclasses import dataclass

from contracts.errors import StartupError
from contracts.hardware import Device


@dataclass(frozen=True)
class Candidate:
    path: str  # module:Class
    refusal: Callable[[Device], str | None]


def _needs_ampere(device: Device) -> str | None:
    if not device.is_gpu:
        return "needs a GPU"
    if not device.ampere_or_later:
        major, minor = device.capability
        return f"needs compute capability 8.0; this {device.name} has {major}.{minor}"
    return None


# Fastest first.
BACKENDS = {
    "triton": Candidate("attention.triton_backend:TritonAttention", _needs_ampere),
    "torch": Candidate("attention.torch_backend:TorchAttention", lambda device: None),
}


def choose_backend(device: Device, named: str | None) -> str:
    """A name in `BACKENDS`, or the user's own `module:Class`."""
    usable = [name for name, backend in BACKENDS.items() if backend.refusal(device) is None]
    if named is None:
        return usable[0]
    if ":" in named:
        return named
    name = named.lower()
    if name in usable:
        return name
    reason = BACKENDS[name].refusal(device) if name in BACKENDS else "is not an attention backend"
    raise StartupError(
        f"{named} {reason}. Use {' or '.join(usable)}, or module:Class for your own."
    )
