import contextlib
import subprocess
import sys

import torch

import tvm_memaccess as ma
from tvm_memaccess.torch_backend.backend import backend

NAN, INF = float("nan"), float("inf")


def is_simulated():
    return torch.empty(0).is_cpu


def compiled(function, *, strict=False, options=(), **how):
    """Leaving anything to PyTorch gives a warning, which fails a test that does not expect it."""
    return torch.compile(
        function,
        backend=backend,
        options={"simulate": is_simulated(), "strict": strict, **dict(options)},
        **how,
    )


@contextlib.contextmanager
def no_default_device():
    """Under one, Dynamo breaks and repeats more graphs, with any back end."""
    device = None if is_simulated() else "cuda"
    torch.set_default_device(None)
    try:
        yield
    finally:
        torch.set_default_device(device)


def agrees(function, *inputs, **tolerances):
    """Compares the results and what became of the inputs with eager PyTorch. Returns the compiled function."""
    run, copies = compiled(function), [x.clone() for x in inputs]
    torch.testing.assert_close(
        (run(*inputs), inputs), (function(*copies), copies), equal_nan=True, **tolerances
    )
    return run


def compiles_of(run):
    return [each for graph in ma.explain(run).graphs for each in graph.compiles]


def parts_of(run):
    return [part for each in compiles_of(run) for part in each.parts]


def kernel_names(run):
    return [kernel.name for part in parts_of(run) for kernel in part.kernels]


def storages(tensors):
    """For each tensor, the first that shares its memory."""
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    return list(map(addresses.index, addresses))


def finished(tmp_path, program, *args):
    """Runs a program that changes the whole process in a process of its own."""
    (file := tmp_path / "program.py").write_text(program)
    return subprocess.run([sys.executable, file, *args], capture_output=True, text=True, timeout=240)
