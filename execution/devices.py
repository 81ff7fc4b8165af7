"""Finding out what a process's device is, and making it ready for use."""

import os
import shutil

import psutil
import torch

from attention.choice import installed_libraries
from contracts.errors import StartupError
from contracts.hardware import Device


def describe_device(kind: str, index: int = 0) -> Device:
    """The CPU, or a GPU that this process can see."""
    if kind == "cpu":
        memory = psutil.virtual_memory()
        return Device("cpu", total_bytes=memory.total, free_bytes=memory.available)
    if not torch.cuda.is_available():
        raise StartupError(_why_no_cuda())
    gpu = torch.cuda.get_device_properties(index)
    require_kernels_for(gpu.name, (gpu.major, gpu.minor), torch.cuda.get_arch_list())
    free, total = torch.cuda.mem_get_info(index)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    label = f"cuda:{visible.split(',')[index] if visible else index}"
    identity = f"GPU-{gpu.uuid}", label, installed_libraries()
    return Device("cuda", gpu.name, (gpu.major, gpu.minor), total, free, *identity)


def require_kernels_for(name: str, capability: tuple[int, int], built_for: list[str]) -> None:
    """`built_for` has entries such as "sm_75"."""
    oldest = min(int(entry.partition("_")[2].rstrip("af")) for entry in built_for)
    if capability < divmod(oldest, 10):
        raise StartupError(
            f"torch {torch.__version__} has no kernels for this {name} (compute capability "
            f"{capability[0]}.{capability[1]}). Install its CUDA 12.6 build and the cuda12 extra."
        )


def adopt_device(device: Device, ranks_on_node: int) -> torch.device:
    """Make a worker's process use its KV manager's device. CUDA must not have started yet."""
    if device.is_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = device.uuid
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    # Some are left to the other actors, since one interrupted thread stalls all of a product's.
    cores -= min(2, cores // 4)
    torch.set_num_threads(1 if device.is_gpu else max(1, cores // ranks_on_node))
    return torch.device("cuda:0" if device.is_gpu else "cpu")


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        problem = f"torch {torch.__version__} is a build without CUDA. Install a CUDA build"
    elif shutil.which("nvidia-smi"):
        problem = (
            f"torch is built for CUDA {torch.version.cuda}, which this NVIDIA driver can't run. "
            "Update the driver, or install a CUDA 12 build of torch"
        )
    else:
        problem = "This node has no NVIDIA driver. Install one"
    return f"{problem}, or set device to cpu."
