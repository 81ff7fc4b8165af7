"""Finding out what a process's device is, and making it ready for use."""

import os
import shutil

import psutil
import torch

from contracts.errors import StartupError
from contracts.hardware import Device


def describe_device(kind: str) -> Device:
    """The CPU, or the first GPU that this process can see."""
    if kind == "cpu":
        memory = psutil.virtual_memory()
        return Device("cpu", total_bytes=memory.total, free_bytes=memory.available)
    if not torch.cuda.is_available():
        raise StartupError(_why_no_cuda())
    gpu = torch.cuda.get_device_properties(0)
    free, total = torch.cuda.mem_get_info()
    number = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    capability = (gpu.major, gpu.minor)
    return Device("cuda", gpu.name, capability, total, free, f"GPU-{gpu.uuid}", f"cuda:{number}")


def adopt_device(device: Device, ranks_on_node: int) -> torch.device:
    """Make a worker's process use its KV manager's device. CUDA must not have started yet."""
    if device.is_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = device.uuid
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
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
