"""Finding out what a process's device is, and making it ready for use."""

import ctypes
import os
import shutil
from collections.abc import Sequence

import psutil
import torch

from attention.choice import installed_libraries, installed_version
from contracts.errors import StartupError
from contracts.hardware import Device, PeerLink

_COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
_MPS_ENABLED = 133  # CU_DEVICE_ATTRIBUTE_MPS_ENABLED
_PROHIBITED = 2  # CU_COMPUTEMODE_PROHIBITED
_EXCLUSIVE_PROCESS = 3  # CU_COMPUTEMODE_EXCLUSIVE_PROCESS
_PEER_ACCESS = 2  # CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED
_PEER_ATOMICS = 3  # CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED


def describe_device(kind: str, index: int = 0) -> Device:
    """The CPU, or a GPU that this process can see."""
    if kind == "cpu":
        memory = psutil.virtual_memory()
        return Device("cpu", total_bytes=memory.total, free_bytes=memory.available)
    if not torch.cuda.is_available():
        raise StartupError(_why_no_cuda())
    gpu = torch.cuda.get_device_properties(index)
    require_kernels_for(gpu.name, (gpu.major, gpu.minor), torch.cuda.get_arch_list())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    label = f"cuda:{visible.split(',')[index] if visible else index}"
    # Asking for the free memory makes a CUDA context, which an exclusive GPU may refuse.
    _require_whole_shared_gpu(index, gpu.name, label)
    free, total = torch.cuda.mem_get_info(index)
    return Device(
        "cuda",
        gpu.name,
        (gpu.major, gpu.minor),
        total_bytes=total,
        free_bytes=free,
        uuid=f"GPU-{gpu.uuid}",
        label=label,
        libraries=installed_libraries(),
        flashinfer_version=installed_version("flashinfer-python"),
    )


def require_kernels_for(name: str, capability: tuple[int, int], built_for: list[str]) -> None:
    """`built_for` has entries such as "sm_75"."""
    oldest = min(int(entry.partition("_")[2].rstrip("af")) for entry in built_for)
    if capability < divmod(oldest, 10):
        raise StartupError(
            f"torch {torch.__version__} has no kernels for this {name} (compute capability "
            f"{capability[0]}.{capability[1]}). Install its CUDA 12.6 build and the cuda12 extra."
        )


def adopt_device(device: Device, ranks_on_node: int, peer_gpus: Sequence[str] = ()) -> torch.device:
    """Make a worker's process use its KV manager's device. CUDA must not have started yet.

    Its own GPU is always device 0, which every thread and library uses by default. `peer_gpus`
    are visible only so that it can map their memory, and it never runs anything on them.
    """
    if device.is_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys([device.uuid, *peer_gpus]))
    torch.set_num_threads(1 if device.is_gpu else cpu_threads(ranks_on_node))
    return torch.device("cuda:0" if device.is_gpu else "cpu")


def cpu_threads(processes: int) -> int:
    """How many threads each of this node's computing processes gets."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    # Some are left to the other actors, since one interrupted thread stalls all of a product's.
    cores -= min(2, cores // 4)
    # Ray sets OMP_NUM_THREADS for every actor, so only torch's other variable can be the user's.
    return max(1, int(os.environ.get("MKL_NUM_THREADS") or cores // processes))


def link_to(uuid: str) -> PeerLink:
    """How a worker's own GPU reaches the memory of the one with this UUID."""
    torch.cuda.init()  # Until then, torch counts the devices without asking CUDA.
    count = torch.cuda.device_count()
    visible = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]
    if uuid not in visible:  # It is in another container, for example.
        return "none"
    index = visible.index(uuid)
    if index == 0:
        return "same GPU"
    if not _peer_attribute(_PEER_ACCESS, index):
        return "none"
    # CUDA doesn't name the link, but GPUs have atomic operations on each other only over NVLink.
    return "nvlink" if _peer_attribute(_PEER_ATOMICS, index) else "pcie"


def _require_whole_shared_gpu(index: int, name: str, label: str) -> None:
    """A KV manager, a worker and a standby are three processes that open one GPU by its UUID."""
    if "MIG" in name.split():  # as in "NVIDIA H100 80GB HBM3 MIG 3g.40gb"
        raise StartupError(
            f"{label} is a MIG instance ({name}), and Stillup needs a whole GPU. Choose another "
            "with CUDA_VISIBLE_DEVICES, or turn MIG off with `nvidia-smi -i GPU -mig 0`."
        )
    mode = _driver_attribute(_COMPUTE_MODE, index)
    # Under MPS, the one process that an exclusive GPU admits is a server that all others share.
    exclusive = mode == _EXCLUSIVE_PROCESS and not _driver_attribute(_MPS_ENABLED, index)
    if exclusive or mode == _PROHIBITED:
        raise StartupError(
            f"{label} ({name}) is in the compute mode "
            f"{'EXCLUSIVE_PROCESS' if exclusive else 'PROHIBITED'}, but Stillup's KV manager and "
            "workers are separate processes that share a GPU. Choose another with "
            "CUDA_VISIBLE_DEVICES, or change the mode with `nvidia-smi -i GPU -c DEFAULT`."
        )


def _driver_attribute(attribute: int, index: int) -> int:
    """An attribute that torch doesn't show. It is 0 if the driver is too old to know it."""
    driver, device, value = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.pointer(device), index)
    driver.cuDeviceGetAttribute(ctypes.pointer(value), attribute, device)
    return value.value


def _peer_attribute(attribute: int, index: int) -> int:
    """An attribute of the link from device 0 to another."""
    driver, value = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    own, peer = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.pointer(own), 0)
    driver.cuDeviceGet(ctypes.pointer(peer), index)
    driver.cuDeviceGetP2PAttribute(ctypes.pointer(value), attribute, own, peer)
    return value.value


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        problem = f"torch {torch.__version__} is a build without CUDA. Install a CUDA build"
    elif shutil.which("nvidia-smi"):
        problem = (
            f"torch is built for CUDA {torch.version.cuda}, and finds no GPU that it can use. If "
            "`nvidia-smi` shows MIG enabled, turn it off. If it shows an older CUDA, update the "
            "driver, or install a CUDA 12 build of torch"
        )
    else:
        problem = "This node has no NVIDIA driver. Install one"
    return f"{problem}, or set device to cpu."
