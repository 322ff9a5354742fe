"""A built function as the writers take it, and its kernels and launches for the report."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tvm
from tvm import ir, tirx

from ..build.kernel import Built, cuda_of
from ..build.linking import kernels_of
from ..core.decisions import SCHEDULE, Decision
from ..core.recursion import deep_recursion
from ..ir.build import without_variables
from ..ir.nodes import calls_in, nodes_in, prim_funcs
from .code import Unwritable
from .helpers import Helpers
from .host import HostWriter
from .kernels import KernelCode, write_kernel
from .launchers import LAUNCH, argument_names, launch_values, roots_in, sizes_of, variable_behind
from .reasons import Reasons
from .text import Layout, Text

_GENERATED_LOOP = re.compile(r"ax\d.*|.*_fused.*|.*_\d+|(block|thread)Idx.*")


@dataclass(frozen=True)
class Function:
    """A PrimFunc as it was scheduled, its host code, its finished kernels, and what was decided for it."""

    name: str
    source: tirx.PrimFunc
    host: tirx.PrimFunc
    kernels: dict[str, tirx.PrimFunc]
    decisions: Sequence[Decision]


def functions_of(builts: list[Built]) -> Iterator[Function]:
    for built in builts:
        split, kernels = dict(prim_funcs(built.split)), dict(prim_funcs(kernels_of([built])))
        for name, source in prim_funcs(built.scheduled):
            launched = (str(call.args[0].value) for call in calls_in(split[name].body, LAUNCH))
            own = {kernel: kernels[kernel] for kernel in launched if kernel in kernels}
            yield Function(name, source, split[name], own, [d for d in built.decisions if d.function == name])


def kernels_as_text(function: Function) -> Text:
    """The function's kernels alone. They are in TVM's own words if we have none for them."""
    helpers = Helpers()
    try:
        codes = kernel_codes(function, helpers)
    except Unwritable:
        source = cuda_of(tvm.IRModule(function.kernels))
        return Text(source[max(source.find('extern "C" __global__'), 0) :].splitlines())
    text = Text()
    text.explained = {decision: [0] for decision in Reasons(function.decisions).for_kernel()}
    for code in codes:
        text.add(Layout(code.variables, helpers.names(set())).function(code.head, code.body, set()))
    return text


@deep_recursion()
def kernel_codes(function: Function, helpers: Helpers) -> list[KernelCode]:
    calls = {str(call.args[0].value): call for call in calls_in(function.host.body, LAUNCH)}
    reasons = Reasons(function.decisions)
    threads = _thread_names(function, reasons)
    codes = []
    for name, kernel in function.kernels.items():
        names = argument_names(function.host, calls[name], kernel) | threads
        codes.append(write_kernel(kernel, names, helpers, reasons))
    return codes


def _thread_names(function: Function, reasons: Reasons) -> dict[int | str, str]:
    """The user's name for each thread index, if the threads are still those of the script."""
    if SCHEDULE in function.source.attrs or reasons.for_kernel():
        return {}
    loops = (loop for loop in nodes_in(function.source.body, tirx.For) if loop.thread_binding is not None)
    found = [(str(loop.thread_binding.thread_tag), loop.loop_var.name) for loop in loops]
    for bind in nodes_in([kernel.body for kernel in function.kernels.values()], tirx.Bind):
        if isinstance(bind.value, ir.Var) and re.fullmatch(r"(block|thread)Idx.[xyz]", bind.value.name):
            found.append((bind.value.name.replace("_", "."), bind.var.name))
    return {tag: name for tag, name in reversed(found) if not _GENERATED_LOOP.fullmatch(name)}


class Launch(NamedTuple):
    arguments: tuple[str, ...]
    grid: tuple[str, ...]


def launches_of(function: Function) -> dict[str, Launch]:
    """How each kernel is launched, in terms of the function's parameters and sizes."""
    host = function.host
    roots = roots_in(host)

    def spelled(expr: ir.Expr) -> str:
        if not ir.is_prim_expr(expr):
            return str(variable_behind(expr, roots).name)
        expr = without_variables(expr, host.body)
        writer = HostWriter(Helpers(), sizes_of(host))
        layout = Layout(writer.variables, {})
        layout.names = {writer.declare(var): var.name for var in dict.fromkeys(nodes_in(expr, ir.Var))}
        try:
            return layout.filled(writer.simplified(expr))
        except (Unwritable, KeyError):  # It is loaded from a buffer, or computed by a call.
            return str(expr.script()).splitlines()[-1]

    found = {}
    for call in calls_in(host.body, LAUNCH):
        if (kernel := function.kernels.get(name := str(call.args[0].value))) is not None:
            values = launch_values(call, count := len(kernel.params))
            grid = (values.get(f"blockIdx.{axis}", tirx.const(1)) for axis in "xyz")
            found[name] = Launch(
                tuple(map(spelled, list(call.args)[1 : 1 + count])), tuple(map(spelled, grid))
            )
    return found
