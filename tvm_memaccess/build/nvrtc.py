"""Compiles TVM's CUDA with NVRTC, with TVM's flags, except that subnormal numbers are kept.

TVM's own call parses CUDA's C++ library for a few integer types, which takes longer than most kernels do.
"""

import functools
import os
import re
import shlex
import threading
from pathlib import Path
from typing import Any, Literal

from tvm.support import nvcc

from ..core.errors import MemaccessError
from .environment import pip_cuda, use_headers_in

_KEEP_SUBNORMALS = "--ftz=false"
# A fork made while another thread is inside NVRTC would inherit its locks, and never get them.
_RUNNING = threading.Lock()
os.register_at_fork(
    before=_RUNNING.acquire, after_in_parent=_RUNNING.release, after_in_child=_RUNNING.release
)

# The lines with which TVM's CUDA starts. They are replaced by as many, so that line numbers stay.
_TVMS_START = re.compile(r"#ifdef __CUDACC_RTC__\n  #include <cuda/std/cstdint>\n.*?\n#endif\n", re.S)
_NEEDS_THE_LIBRARY = re.compile(
    r"#\s*include\s*(?!\s|<(cuda_\w+|math_constants|mma)\.h>)|std::(?!is_same_v<)"
)
_OUR_START = """
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;
typedef struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;
namespace std {
template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
}
#define __asm__ asm
#define __volatile__ volatile
#define INFINITY __int_as_float(0x7f800000)
#define __NV_SILENCE_DEPRECATION_BEGIN
#define __NV_SILENCE_DEPRECATION_END
"""


def _toolkit_headers() -> list[Path]:
    """The folders in which TVM looks for headers. None if they lack some."""
    try:
        root = Path(nvcc.find_cuda_path())
    except RuntimeError:
        return []
    folders = [root / "include", *root.glob("targets/*/include"), *root.glob("targets/*/include/cccl")]
    needed = "cuda_runtime.h", "cuda/std/cstdint"
    return folders if all(any((f / name).exists() for f in folders) for name in needed) else []


@functools.cache
def _headers() -> list[Path]:
    """The toolkit's folders, or else pip's."""
    root = pip_cuda()
    return _toolkit_headers() or ([root / "include", root / "include" / "cccl"] if root else [])


@functools.cache
def show_tvm_the_headers() -> None:
    """Points TVM's own calls of NVRTC at pip's CUDA headers, if they would fail for lack of any."""
    root = pip_cuda()
    if root and (root / "include" / "cccl").exists() and not _toolkit_headers():
        use_headers_in(root)


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise MemaccessError(
            f"NVRTC does not load ({error}). Run: pip install 'nvidia-cuda-nvrtc==13.*'"
        ) from None
    return nvrtc


def version() -> tuple[int, int]:
    return _library().nvrtcVersion()[1:]


def require_known(arch: str) -> None:
    known = [f"sm_{number}" for number in _library().nvrtcGetSupportedArchs()[1]]
    if arch.rstrip("af") not in known:
        raise MemaccessError(f"Unknown architecture {arch!r}: NVRTC compiles for {', '.join(known)}.")


def knows(arch: str) -> bool:
    """Whether NVRTC loads and can compile for the architecture."""
    try:
        require_known(arch)
    except MemaccessError:
        return False
    return True


def compiled(cuda: str, arch: str, form: Literal["ptx", "cubin"], *flags: str) -> bytes:
    """Raises MemaccessError, with NVRTC's last errors, if it rejects the CUDA."""
    start = _TVMS_START.search(cuda)
    try:
        if start is None or _NEEDS_THE_LIBRARY.search(cuda.replace(start[0], "")):
            return bytes(
                nvcc.compile_cuda(cuda, form, arch, ["-no-cache", _KEEP_SUBNORMALS, *flags], compiler="nvrtc")
            )
        padding = "\n" * (start[0].count("\n") - _OUR_START.count("\n"))
        source = cuda.replace(start[0], _OUR_START + padding)
        arch_flags = flags_for(arch if form == "cubin" else arch.replace("sm", "compute"))
        return _run(source, form, [*flags, *arch_flags])
    except RuntimeError as error:
        causes = [line.strip() for line in str(error).splitlines() if "error" in line.lower()]
        raise MemaccessError(f"NVRTC cannot compile for {arch}: {' '.join(causes[-3:]) or error}") from error


def flags_for(arch: str) -> list[str]:
    """NVRTC's flags. Those that the user gives TVM come last, and so win."""
    level = os.environ.get("TVM_CUDA_PTXAS_REG_LEVEL", "10")
    for_ptxas = [f"--register-usage-level={level}", *shlex.split(os.getenv("TVM_CUDA_PTXAS_EXTRA_OPTS", ""))]
    return [
        f"--gpu-architecture={arch}",
        "-no-cache",  # Its own cache would start CUDA's driver, which a forked worker must not use.
        "-default-device",
        "--device-int128",
        "--use_fast_math",
        _KEEP_SUBNORMALS,
        *(f"-I{folder}" for folder in _headers()),
        *(f"--ptxas-options={flag}" for flag in for_ptxas),
        *shlex.split(os.environ.get("TVM_CUDA_NVRTC_EXTRA_OPTS", "")),
    ]


def _run(source: str, form: str, flags: list[str]) -> bytes:
    nvrtc = _library()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"tvm_kernels.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return bytes(data)

    try:
        with _RUNNING:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(fetch("ProgramLog").decode(errors="replace").rstrip("\0") or status.name)
        return fetch(form.upper())
    finally:
        nvrtc.nvrtcDestroyProgram(program)
