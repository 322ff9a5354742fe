"""What is installed, and whether it works together."""

import platform
from collections.abc import Iterator
from importlib import metadata

from ..build import driver, nvrtc, toolchain
from ..core.arch import Feature, arch_of, cuda_target
from ..core.errors import MemaccessError
from ..demo.kernels import warp_exchange
from ..runtime import gpu

Finding = tuple[str, str, str]  # "ok", "note" or "problem"; the subject; the words


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed as a package"


def findings() -> Iterator[Finding]:
    """The checks' results. A wrong TVM version is not among them, since it stops the import."""
    yield "ok", "Python", platform.python_version()
    for package in ("tvm-memaccess", "apache-tvm", "apache-tvm-ffi"):
        yield "ok", package, _version(package)
    absent = gpu.why_no_gpu()
    arch = "sm_90" if absent else gpu.architecture()
    yield from _compiler(arch)
    if absent:
        is_fixable = not absent.startswith("there is no")
        yield "problem" if is_fixable else "note", "GPU", f"{absent}. Only bench and tune need one"
    else:
        yield from _card(arch)


def _compiler(arch: str) -> Iterator[Finding]:
    try:
        version = nvrtc.version()
        source = driver.cuda_source(driver.compile(warp_exchange(1, 1).func, cuda_target(arch)))
        toolchain.to_cubin(source, arch)
    except MemaccessError as error:
        yield "problem", "NVRTC", str(error)
        return
    yield "ok", "NVRTC", "{}.{}".format(*version) + f" compiles for {arch}"
    if version < (13, 4):
        words = "it can miscompile cp.async with an L2 hint. Ours avoid that; a T.ptx copy does not"
        yield "note", "ptxas", words
    try:
        toolchain.to_sass(source, arch)
    except MemaccessError as error:
        yield "problem", "nvdisasm", str(error)


def _card(arch: str) -> Iterator[Finding]:
    cupy = gpu.require_cupy("doctor")
    found = cupy.cuda.Device().attributes
    known = arch_of(cuda_target(arch))
    yield "ok", "GPU", f"{gpu.device_name()}, {arch}, with CuPy {cupy.__version__}"
    if (version := cupy.cuda.runtime.driverGetVersion() // 1000) < nvrtc.version()[0]:
        yield "problem", "driver", f"it is for CUDA {version}, too old for this NVRTC. Update it"
    if not known.has(Feature.CP_ASYNC):
        yield "note", "GPU", "before sm_80 there is no cp.async and no L2 policy, so those fall back"
    sms = found["MultiProcessorCount"]
    l2 = found["L2CacheSize"]
    if (sms, l2) != (known.device.sm_count, known.device.l2_bytes):
        shared = found["MaxSharedMemoryPerMultiprocessor"]
        device = f"ma.Device(sm_count={sms}, l2_bytes={l2}, shared_bytes_per_sm={shared})"
        yield "note", "device", f"it differs from {arch}'s default. Pass ma.Options(device={device})"
