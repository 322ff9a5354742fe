"""The device that a graph is compiled for."""

from collections import Counter

import torch
import tvm
from torch import fx
from tvm.target import Target

from ..build import nvrtc
from ..core.arch import Device, cuda_target
from ..core.errors import MemaccessError
from .table import tensors_in

SIMULATED = "sm_90a"
_LEAST_DRIVER = 13000  # as CUDA numbers it, for the cubins of NVRTC 13
_COPY_SHARE = 0.88  # of the memory's peak rate


def device_of(graph: fx.Graph, is_simulated: bool) -> torch.device:
    """The GPU that has most of its tensors, or the CPU for the simulator."""
    devices = Counter(x.device for node in graph.nodes for x in tensors_in(node.meta.get("val")))
    if is_simulated or not devices:
        return torch.device("cpu")
    for device, _ in devices.most_common():
        if device.type == "cuda":
            return device
    raise MemaccessError('None of its tensors is on a GPU. For the CPU, pass options={"simulate": True}.')


def driver_version() -> int:
    from cuda.bindings import driver

    return int(driver.cuDriverGetVersion()[1])


def _bandwidth(number: int) -> int:
    from cuda.bindings import driver

    kinds = driver.CUdevice_attribute
    wanted = kinds.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, kinds.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH
    kilohertz, bits = (driver.cuDeviceGetAttribute(kind, number)[1] for kind in wanted)
    return int(2 * kilohertz * bits / 8e6 * _COPY_SHARE) or Device.bandwidth


def card_of(device: torch.device) -> tuple[Target, Device]:
    """Raises if our kernels cannot run on that GPU."""
    if (version := driver_version()) < _LEAST_DRIVER:
        raise MemaccessError(
            f"The driver supports CUDA {version // 1000}.{version % 1000 // 10}, and our kernels need "
            f"CUDA {_LEAST_DRIVER // 1000}. Install NVIDIA's driver 580 or later."
        )
    card = torch.cuda.get_device_properties(device)
    arch = f"sm_{card.major}{card.minor}"
    nvrtc.require_known(arch)
    if not tvm.runtime.enabled("cuda"):
        raise MemaccessError("TVM has not loaded CUDA. Import tvm_memaccess before tvm.")
    sizes = Device(
        sm_count=card.multi_processor_count,
        l2_bytes=card.L2_cache_size,
        shared_bytes_per_sm=card.shared_memory_per_multiprocessor,
        threads_per_sm=card.max_threads_per_multi_processor,
        bandwidth=_bandwidth(device.index),
    )
    return cuda_target("sm_90a" if arch == "sm_90" else arch), sizes
