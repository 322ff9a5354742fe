"""Shorthand for compiling a kernel and looking at the result."""

import re
import textwrap
from typing import TypeVar

import numpy as np
import tvm
from cuda.bindings import nvjitlink

import tvm_memaccess as ma
from tvm_memaccess.build import driver, toolchain
from tvm_memaccess.build.kernel import Goal, bound, cuda_of
from tvm_memaccess.build.linking import kernels_of
from tvm_memaccess.build.stock import compile_baseline
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.core.options import as_module
from tvm_memaccess.graph import automatic
from tvm_memaccess.ir import ops
from tvm_memaccess.ir.build import new_buffer, substitute
from tvm_memaccess.ir.nodes import nodes_in
from tvm_memaccess.passes.codegen.fallbacks import unmarked, without_hints
from tvm_memaccess.passes.codegen.instructions import choose_instructions
from tvm_memaccess.passes.context import Context
from tvm_memaccess.passes.lowering import lower
from tvm_memaccess.passes.warp.forward_copies import forward_copies
from tvm_memaccess.passes.warp.masks import exact_masks
from tvm_memaccess.passes.warp.warp_buffers import share_warp_buffers
from tvm_memaccess.runtime.program import entry_name
from tvm_memaccess.runtime.simulate import final_form
from tvm_memaccess.simulator.function import Simulator

TARGET = cuda_target("sm_90")
# On so small a device, small arrays get the schedules that large ones would.
TINY = ma.Options(device=ma.Device(sm_count=1, l2_bytes=1 << 20, shared_bytes_per_sm=1 << 17))


def parse(text):
    names = {"I": tvm.script.ir, "R": tvm.script.relax, "T": tvm.script.tirx, "TypeVar": TypeVar, "ma": ma}
    return tvm.script.from_source(text, names)


def cuda(mod, arch="sm_90", **options):
    """What `ma.compile` generates, without its calls of NVRTC and LLVM."""
    return cuda_of(kernels_of(driver.build(mod, Goal(cuda_target(arch)), ma.Options(**options))[1]))


def scheduled(mod, target=TARGET, options=None):
    """The functions that `ma.compile` would first hand to the lowering, with their targets bound."""
    mod = as_module(mod, options)
    in_relax = automatic.is_relax(mod)
    mod = automatic.with_kernel_calls(mod, target) if in_relax else mod
    return bound(automatic.scheduled(automatic.with_records(mod, target), target, in_relax), target)


def simulated(mod, target=TARGET, options=None):
    """What the simulator runs for the module, and the passes' decisions."""
    builts = driver.build(mod, Goal(target, is_simulated=True), options)[1]
    return final_form(builts), [decision for built in builts for decision in built.decisions]


def stock_cuda(mod):
    return driver.cuda_source(compile_baseline(mod, TARGET))


def assemble(text, arch):
    """Much quicker than a second run of NVRTC, most of whose time goes to TVM's headers."""
    linker, data = nvjitlink.create(2, [f"-arch={arch}", "-no-cache"]), text.encode() + b"\0"
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), "kernel.ptx")
        nvjitlink.complete(linker)
    except nvjitlink.nvJitLinkError:
        nvjitlink.get_error_log(linker, log := bytearray(nvjitlink.get_error_log_size(linker)))
        raise AssertionError(log.decode()) from None
    finally:
        nvjitlink.destroy(linker)


def ptx(mod, arch="sm_90", **options):
    """The PTX without comments, once the assembler has accepted it."""
    text = toolchain.to_ptx(cuda(mod, arch, **options), arch)
    assemble(text, arch)
    return re.sub(r"//.*", "", text)


def barriers(source):
    """(block and named barriers, warp barriers) in CUDA source. A named barrier's other arm is part of it."""
    others = len(re.findall(r"  ma_barrier_sync\(.*\n.*else.*\n *__syncwarp", source))
    return source.count("__syncthreads();") + source.count("  ma_barrier_sync("), source.count(
        "__syncwarp("
    ) - others


def codes(mod, lever, arch="sm_90", **options):
    report = ma.explain(mod, cuda_target(arch), options=ma.Options(**options))
    return [decision.code for decision in report.decisions if decision.lever == lever]


def copies(args):
    made = {id(arg): arg.copy() for arg in args if isinstance(arg, np.ndarray)}
    return [made.get(id(arg), arg) for arg in args]


def source_of(mod):
    """The module as written, in a form that the simulator runs: flattened, but not optimised."""
    flat = lower(scheduled(mod, TARGET, ma.Options(shuffles=False)), last=forward_copies).lowered
    for name, func in flat.functions_items():
        context = Context("main", TARGET, ma.Options())
        func = without_hints(exact_masks(share_warp_buffers(func, context), context))
        # A kernel may have only one dynamic allocation.
        dynamic = [a.buffer for a in nodes_in(func.body, tvm.tirx.AllocBuffer) if "dyn" in a.buffer.scope()]
        static = {old: new_buffer(old.name, old.shape[0], old.dtype, "shared") for old in dynamic}
        flat[name] = func.with_body(unmarked(substitute(func.body, static), ops.STAGED))
    split = tvm.tirx.transform.SplitHostDevice()(tvm.s_tir.transform.LowerThreadAllreduce()(flat))
    for name, func in split.functions_items():  # Only ordered accesses are left to choose for.
        split[name] = choose_instructions(func, Context("main", TARGET, ma.Options()))
    return split


def meaning(mod, args):
    """What running the source in lockstep makes of `args`."""
    name = entry_name(as_module(mod, None))
    Simulator(source_of(mod), lockstep=True).run(name, results := copies(args))
    return results


def assert_same(results, wanted):
    for got, value in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, value)


def assert_keeps_meaning(mod, args, **options):
    """Our output is free of faults, and computes what the source means."""
    ma.simulate(mod, TARGET, *(results := copies(args)), options=ma.Options(**options))
    assert_same(results, meaning(mod, args))


def assert_keeps_meaning_on_the_gpu(mod, args, **options):
    import cupy

    arrays = {id(arg): cupy.asarray(arg) for arg in args if not isinstance(arg, int)}
    results = [arrays.get(id(arg), arg) for arg in args]
    ma.compile(mod, TARGET, options=ma.Options(**options))(*results)
    assert_same([arg if isinstance(arg, int) else arg.get() for arg in results], meaning(mod, args))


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
