"""Small kernels, and what stock TVM makes of them. None of our passes runs."""

import textwrap

import tvm

from tests.support.compiled import parse
from tvm_memaccess.build.kernel import bound, cuda_of
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.passes.lowering import finished_kernels


def function(params, body):
    lines = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return parse(f'n = TypeVar("n")\n@T.prim_func(s_tir=True)\ndef main({params}):\n{lines}')


def arrays(dtype="int32", size=128, output=None):
    """The parameters `A` and `B`."""
    return f'A: T.Buffer(({size},), "{dtype}"), B: T.Buffer(({size},), "{output or dtype}")'


def kernel(params, body, threads=32):
    """One block, whose threads are `t`."""
    lines = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return function(params, f'for t in T.thread_binding({threads}, "threadIdx.x"):\n{lines}')


def after(stock_pass, func):
    return stock_pass(tvm.IRModule({"main": func}))["main"]


def cuda(func, arch="sm_90"):
    """Stock TVM's source, which need not compile."""
    mod = bound(tvm.IRModule({"main": func}), cuda_target(arch))
    return cuda_of(finished_kernels(tvm.tirx.get_tir_pipeline("s_tir")[0](mod)))


def lines_of(func, arch="sm_90"):
    """The kernels' lines of `cuda`, with `t` for the thread's index."""
    kernels = cuda(func, arch).partition('extern "C" __global__')[2]
    return [line.strip() for line in kernels.replace("((int)threadIdx.x)", "t").splitlines()]
