"""Has NVRTC parse TVM's usual headers once in a process. They take two thirds of a small kernel's time."""

import atexit
import functools
import os
import shlex
import shutil
import tempfile
from pathlib import Path

from tvm_memaccess import toolchain

VARIABLE = "TVM_CUDA_NVRTC_EXTRA_OPTS"


@functools.cache
def precompiling():
    """A value for the variable. Processes that compile at the same time must not share one."""
    toolchain.find_headers()
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    options = "--pch", f"--pch-dir={folder}", f"--pre-include={Path(__file__).with_name('preamble.h')}"
    return f"{os.environ.get(VARIABLE, '')} {shlex.join(options)}"
