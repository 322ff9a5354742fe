"""From CUDA source to PTX and SASS, with a CUDA toolkit or with pip's packages alone."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from ..core.errors import MemaccessError
from .environment import pip_cuda
from .nvrtc import compiled


def to_ptx(cuda: str, arch: str, *flags: str) -> str:
    return compiled(cuda, arch, "ptx", *flags).decode().rstrip("\0")


def to_cubin(cuda: str, arch: str, *flags: str) -> bytes:
    return compiled(cuda, arch, "cubin", *flags)


def to_sass(cuda: str, arch: str) -> str:
    return disassembled(to_cubin(cuda, arch), "--print-code")


def disassembled(cubin: bytes, *flags: str) -> str:
    """What nvdisasm prints. Its data sections give register counts and memory sizes."""
    root = pip_cuda()
    program = (root and shutil.which("nvdisasm", path=root / "bin")) or shutil.which("nvdisasm")
    if not program:
        raise MemaccessError("Cannot show SASS: nvdisasm is missing. Run: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        return subprocess.run([program, *flags, path], capture_output=True, text=True, check=True).stdout
