"""From CUDA source to PTX and SASS, with a CUDA toolkit or with pip's packages alone."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tvm.support import nvcc

from ._environment import nvrtc_option, pip_cuda, use_headers_in
from .errors import MemaccessError

_JOBS = "TVM_MEMACCESS_JOBS"


def jobs() -> int:
    """How many cores a build may use."""
    given = os.environ.get(_JOBS, "").strip() or str(len(os.sched_getaffinity(0)))
    if not given.isdecimal() or not int(given):
        raise MemaccessError(f"{_JOBS}={given!r} must be a number of cores, such as 1 or 8.")
    return int(given)


@contextlib.contextmanager
def on_several_cores() -> Iterator[None]:
    """For a while, NVRTC shares out a module's kernels among threads."""
    find_headers()
    with nvrtc_option(f"--split-compile={jobs()}") if jobs() > 1 else contextlib.nullcontext():
        yield


def _tvm_finds_headers() -> bool:
    try:
        root = Path(nvcc.find_cuda_path())
    except RuntimeError:
        return False
    folders = [root / "include", *root.glob("targets/*/include"), *root.glob("targets/*/include/cccl")]
    return all(any((f / name).exists() for f in folders) for name in ("cuda_runtime.h", "cuda/std/cstdint"))


@functools.cache
def find_headers() -> None:
    """Point TVM at pip's CUDA headers, but only where it would otherwise fail for lack of any."""
    root = pip_cuda()
    if root and (root / "include" / "cccl").exists() and not _tvm_finds_headers():
        use_headers_in(root)


def _nvrtc(cuda: str, arch: str, form: str) -> bytes:
    find_headers()
    try:
        return bytes(nvcc.compile_cuda(cuda, form, arch, compiler="nvrtc"))
    except RuntimeError as error:
        causes = [line.strip() for line in str(error).splitlines() if "error" in line.lower()]
        raise MemaccessError(f"NVRTC cannot compile for {arch}: {' '.join(causes[-3:]) or error}") from error


def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        return nvrtc.nvrtcVersion()[1:]
    except (ImportError, RuntimeError, OSError) as error:
        raise MemaccessError(
            f"NVRTC does not load ({error}). Run: pip install 'nvidia-cuda-nvrtc==13.*'"
        ) from None


def require_known(arch: str) -> None:
    nvrtc_version()
    from cuda.bindings import nvrtc

    known = [f"sm_{number}" for number in nvrtc.nvrtcGetSupportedArchs()[1]]
    if arch.rstrip("af") not in known:
        raise MemaccessError(f"Unknown architecture {arch!r}: NVRTC compiles for {', '.join(known)}.")


def knows(arch: str) -> bool:
    """Whether NVRTC loads and can compile for the architecture."""
    try:
        require_known(arch)
    except MemaccessError:
        return False
    return True


def to_ptx(cuda: str, arch: str) -> str:
    return _nvrtc(cuda, arch, "ptx").decode().rstrip("\0")


@functools.lru_cache(1)  # The report asks for what was just assembled to try it.
def to_cubin(cuda: str, arch: str) -> bytes:
    return _nvrtc(cuda, arch, "cubin")


def to_sass(cuda: str, arch: str, whole: bool = False) -> str:
    """The disassembly. `whole` adds the data sections, which give register counts and memory sizes."""
    root = pip_cuda()
    program = (root and shutil.which("nvdisasm", path=root / "bin")) or shutil.which("nvdisasm")
    if not program:
        raise MemaccessError("Cannot show SASS: nvdisasm is missing. Run: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(to_cubin(cuda, arch))
        command = [program, *["-c"] * (not whole), str(cubin)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
