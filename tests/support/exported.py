"""Builds what `ma.export_cuda` writes with nvcc, and compares it with what `ma.compile` builds."""

import ctypes
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import tvm

import tvm_memaccess as ma
from tvm_memaccess.build import driver, toolchain
from tvm_memaccess.export import launchers
from tvm_memaccess.export.files import REGISTER_FLAG
from tvm_memaccess.runtime.program import Program, Signature, sizes_in

# The instructions that touch memory, wait, exchange or round. The rest compute addresses and move registers.
_ESSENTIAL = re.compile(
    r"LD[GSL]|ST[GSL]|LDGSTS|LDSM|STSM|UTMA\w+|UBLK\w+|ATOM\w*|RED\w*|BAR|SYNCS|MEMBAR|SHFL|[HIQ]G?MMA|MUFU"
    r"|[FD](ADD|MUL|FMA)|FCHK"
)
_SCALARS = {"int32": ctypes.c_int32, "int64": ctypes.c_int64, "float32": ctypes.c_float}


def nvcc(source, arch, *flags, folder=None):
    """The file that nvcc builds: its path if a folder is given, and else its bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(folder or scratch, "exported.cu")
        path.write_text(source)
        output = path.with_suffix(".so" if "-shared" in flags else ".out")
        code = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
        done = subprocess.run(["nvcc", code, *flags, path, "-o", output], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-1500:]
        return output if folder else output.read_bytes()


def essential_instructions(cubin):
    """How often each is there, with its width and its cache policy."""
    found = re.findall(
        r"\*/\s+(?:@!?U?P\w+ )?([A-Z]\w*)([\w.]*)", toolchain.disassembled(cubin, "--print-code")
    )
    return Counter(name + suffix for name, suffix in found if _ESSENTIAL.fullmatch(name))


def both_assembled(mod, target, options=None):
    """The essential instructions of the exported file, with no flags, and of `ma.compile`'s CUDA with its own."""
    arch = str(target.attrs["arch"])
    exported = nvcc(ma.export_cuda(mod, target, options=options), arch, "-cubin")
    source = driver.cuda_source(ma.compile(mod, target, options=options))
    compiled = nvcc(source, arch, "-cubin", "--use_fast_math", "--ftz=false")
    return essential_instructions(exported), essential_instructions(compiled)


class Exported:
    """A launcher in a shared library, which takes CuPy arrays and numbers as `ma.compile`'s function does."""

    def __init__(self, mod, target, options=None):
        self.func = Signature(mod).func
        source = ma.export_cuda(mod, target, options=options)
        (name,) = re.findall(r'extern "C" cudaError_t (\w+)\(', source)
        with tempfile.TemporaryDirectory() as folder:
            flags = "-shared", "-Xcompiler=-fPIC", REGISTER_FLAG
            library = ctypes.CDLL(nvcc(source, str(target.attrs["arch"]), *flags, folder=folder))
        self.launcher = getattr(library, name)
        self.workspace_size = getattr(library, f"{name}_workspace_size", None)

    def bind(self, args, sizes=None):
        """A launch on CuPy's current stream. `sizes` is needed only for a Relax function."""
        import cupy

        def scalar(var, value):
            return _SCALARS[str(var.ty.dtype)](value)

        if sizes is None:
            known = sizes_in(self.func.params, args)
            sizes = [scalar(var, int(known.get(var, 0))) for var in launchers.sizes_of(self.func)]
        else:
            sizes = list(map(ctypes.c_int64, sizes))
        params = [*self.func.params, *[None] * len(args)]
        given = [
            ctypes.c_void_p(x.data.ptr) if hasattr(x, "data") else scalar(p, x)
            for p, x in zip(params, args, strict=False)
        ]
        spaces = []
        if self.workspace_size:
            self.workspace_size.restype = ctypes.c_size_t
            numbers = [x for x in given if not isinstance(x, ctypes.c_void_p)]
            spaces.append(cupy.full(max(self.workspace_size(*numbers, *sizes), 1), 0x7B, "uint8"))
        rest = [*sizes, *(ctypes.c_void_p(space.data.ptr) for space in spaces)]

        def launch(kept=(args, spaces)):
            status = self.launcher(*given, *rest, ctypes.c_void_p(cupy.cuda.get_current_stream().ptr))
            assert status == 0, f"CUDA's error {status}"

        return launch


def on_the_gpu(args):
    """CuPy copies of the arrays, as bytes. An array that is given twice stays one."""
    import cupy

    made = {id(x): cupy.asarray(x.view(f"u{x.itemsize}")) for x in args if isinstance(x, np.ndarray)}
    return [made.get(id(arg), arg) for arg in args]


def assert_same_bits_on_the_gpu(mod, target, args, options=None):
    """`args` are NumPy arrays and numbers. Buffers after them are allocated."""
    program = Program(mod, ma.compile(mod, target, options=options))
    args = program.completed(np, args)
    exported = on_the_gpu(args)
    Exported(mod, target, options).bind(exported)()
    tensors = {id(x): tvm.runtime.tensor(x, tvm.cuda()) for x in args if isinstance(x, np.ndarray)}
    program(*(tensors.get(id(arg), arg) for arg in args))
    for arg, got in zip(args, exported, strict=True):
        if isinstance(arg, np.ndarray):
            np.testing.assert_array_equal(got.get(), tensors[id(arg)].numpy().view(got.dtype))
