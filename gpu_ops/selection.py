"""Which implementation of the operations suits a device."""

from contracts.hardware import Device
from gpu_ops.cpu_ops import CpuOps
from gpu_ops.cuda_ops import CudaOps
from gpu_ops.torch_ops import TorchOps


def ops_for(device: Device) -> TorchOps:
    if not device.ampere_or_later:
        return CudaOps() if device.is_gpu else CpuOps()
    from gpu_ops.triton_ops import TritonOps

    return TritonOps()
