"""Keeps host code away from the GPU's memory.

TVM puts every buffer of a host function on the GPU, even a loop's counter, and the host then crashes on it.
"""

import math
import re
from typing import Any

from tvm import ir, tirx

from ...core.errors import MemaccessError
from ...ir.build import mapped, mutated
from ...ir.nodes import allocated_in, buffer_of, bytes_of, calls_in, kernels_in, name_of, nodes_in
from ..context import Context
from ..rewrite import map_launches
from .arguments import is_entry, roots_of

ON_THE_STACK = "disable_lower_builtin"  # TVM's annotation of an allocation
_FOR_A_CPU = re.compile(
    r"tvm\.contrib\.(sort|cblas|mkl|dnnl)\..*|tvm\.contrib\.random\.(randint|uniform|normal)"
)


def require_not_for_a_cpu(function: str, caller: str) -> None:
    """Raises for those of TVM's packed functions that take any tensor for the host's."""
    if _FOR_A_CPU.fullmatch(function):
        raise MemaccessError(
            f"{caller} calls {function}, which runs on the CPU and would be given the GPU's memory. "
            "Use Relax's operator for it, or a library for the GPU."
        )


def keep_host_buffers(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Puts the buffers that only the host uses on its stack. Raises if it uses one that is on the GPU."""
    if "global_symbol" not in func.attrs or func.attrs["target"].host is None:
        return func
    host = map_launches(func, lambda _: tirx.Evaluate(0)).body
    for call in calls_in(host, "tirx.tvm_call_packed"):
        require_not_for_a_cpu(str(call.args[0].value), context.name)
    own = allocated_in(host)
    if not own or not is_entry(func):
        return func
    roots = roots_of(func, own)
    on_host = {roots[buffer] for buffer in _accessed(host) if buffer in roots}
    in_kernels = {roots.get(var) for var in nodes_in(kernels_in(func.body), ir.Var)}
    for buffer in (buffer for buffer in own if buffer in on_host):
        if buffer in in_kernels or bytes_of(buffer) == math.inf:
            raise MemaccessError(
                f"{context.name} accesses {buffer.name} outside any kernel, so it must have a constant size, "
                "and no kernel may use it. Bind its value with T.let before the kernel, or access it in one."
            )

    def annotated(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        if stmt.buffer not in on_host:
            return stmt
        return tirx.AllocBuffer(stmt.buffer, annotations={**stmt.annotations, ON_THE_STACK: tirx.const(True)})

    return mapped(func, (tirx.AllocBuffer, annotated)) if on_host else func


def _accessed(stmt: tirx.Stmt) -> list[ir.Var]:
    def without_addresses(call: ir.Call, mutator: Any) -> ir.Expr:
        if name_of(call) == "tirx.address_of" and isinstance(call.args[0], ir.TensorLoad):
            return call.args[0].source.data
        return mutator.default_mutate(call)

    return list(
        map(buffer_of, nodes_in(mutated(stmt, (ir.Call, without_addresses)), ir.TensorLoad, tirx.BufferStore))
    )
