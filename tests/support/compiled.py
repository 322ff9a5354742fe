"""Shorthand for compiling a kernel and looking at the result."""

import re
import textwrap

import numpy as np
import tvm

import tvm_memaccess as ma
from tvm_memaccess import driver, toolchain
from tvm_memaccess.options import cuda_target
from tvm_memaccess.passes.barriers import place_barriers
from tvm_memaccess.passes.lowering import lower
from tvm_memaccess.passes.triage import triage

from . import interpreter

TARGET = cuda_target("sm_90")


def parse(text):
    return tvm.script.from_source(text, {"T": tvm.script.tirx, "ma": ma})


def cuda(mod, arch="sm_90", **options):
    return driver.cuda_source(ma.compile(mod, cuda_target(arch), options=ma.Options(**options)))


def stock_cuda(mod):
    return driver.cuda_source(driver.compile_baseline(mod, TARGET))


def ptx(mod, arch="sm_90", **options):
    """The PTX without comments, once the assembler has accepted it."""
    source = cuda(mod, arch, **options)
    toolchain.to_cubin(source, arch)
    return re.sub(r"//.*", "", toolchain.to_ptx(source, arch))


def barriers(source):
    """(block barriers, warp barriers) in CUDA source."""
    return source.count("__syncthreads();"), source.count("__syncwarp(")


def codes(mod, lever, arch="sm_90", **options):
    report = ma.explain(mod, cuda_target(arch), options=ma.Options(**options))
    return [decision.code for decision in report.decisions if decision.lever == lever]


def lowered(mod, last=place_barriers, arch="sm_90", **options):
    """The one function of `mod` after the stage `last`, and the decisions so far."""
    result, decisions = lower(driver.tir_of(mod, cuda_target(arch), ma.Options(**options)), last)
    (func,) = result.functions.values()
    return func, decisions


def copies(args):
    made = {id(arg): arg.copy() for arg in args if isinstance(arg, np.ndarray)}
    return [made.get(id(arg), arg) for arg in args]


def assert_as_meant(mod, args, results):
    """`results` are what running the source in lockstep makes of `args`, wherever that is defined."""
    meant = copies(args)
    defined = interpreter.run(lowered(mod, triage)[0], meant, watch=())
    for got, wanted, where in zip(results, meant, defined, strict=True):
        np.testing.assert_array_equal(np.where(where, got, 0), np.where(where, wanted, 0))


def assert_keeps_meaning(mod, args, **options):
    """Our output is free of races, and computes what the source means. Returns the decisions."""
    ours, decisions = lowered(mod, **options)
    interpreter.run(ours, results := copies(args))
    assert_as_meant(mod, args, results)
    return decisions


def assert_keeps_meaning_on_the_gpu(mod, args, **options):
    import cupy

    results = [arg if isinstance(arg, int) else cupy.asarray(arg) for arg in args]
    ma.compile(mod, TARGET, options=ma.Options(**options))(*results)
    assert_as_meant(mod, args, [arg if isinstance(arg, int) else arg.get() for arg in results])


def kernel(body, threads=128, dtype="int32", noalias=True, size=4096, shared=None):
    """A kernel of 2 blocks over `A[2, size]`, `n` and `B[2, size]`, with `b`, `t`, `S` and `acc` defined.

    `threads` may be a shape, whose indices are then also `x`, `y` and `z`.
    """
    x, y, z = threads if isinstance(threads, tuple) else (threads, 1, 1)
    lines = "\n".join(" " * 20 + line for line in textwrap.dedent(body).strip().splitlines())
    return parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((2, {size}), "{dtype}"), n: T.int32, B: T.Buffer((2, {size}), "{dtype}")):
    T.func_attr({{"tirx.noalias": {noalias}}})
    for b in T.thread_binding(2, "blockIdx.x"):
        for z in T.thread_binding({z}, "threadIdx.z"):
            for y in T.thread_binding({y}, "threadIdx.y"):
                for x in T.thread_binding({x}, "threadIdx.x"):
                    t = T.meta_var(x + {x} * (y + {y} * z))
                    S = T.alloc_buffer(({shared or x * y * z},), "{dtype}", scope="shared")
                    acc = T.alloc_buffer((1,), "{dtype}", scope="local")
                    acc[0] = T.Cast("{dtype}", 0)
{lines}
""")


def arguments(func, n=5):
    """Arguments for a `kernel`."""
    shape, dtype = tuple(map(int, func.params[0].shape)), str(func.params[0].dtype)
    return [np.random.default_rng(0).integers(0, 100, shape).astype(dtype), n, np.zeros(shape, dtype)]
