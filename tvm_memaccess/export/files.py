"""`ma.export_cuda`: puts a module's kernels, launchers and helpers together."""

import re
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import ir, relax
from tvm.target import Target

from ..build import driver
from ..build.kernel import Built, Goal, cuda_of
from ..build.linking import kernels_of
from ..build.stock import assembled_for
from ..core.arch import STATIC_SHARED_BYTES, arch_of, as_target
from ..core.decisions import Decision
from ..core.errors import MemaccessError
from ..core.options import Options
from ..ir.nodes import nodes_in, prim_funcs
from ..passes.pipeline.shared_limit import allocated_bytes
from .calls import without_fast_maths
from .code import Line, Unwritable, Variables, variable
from .functions import Function, functions_of, kernel_codes, kernels_as_text
from .graphs import Callee, write_graph
from .helpers import Helpers, is_in_a_library
from .host import HostWriter
from .kernels import KernelCode, Parameter
from .launchers import LauncherCode, write_launcher
from .reasons import Reasons
from .text import Layout, Text, comment, identifier
from .types import c_type

REGISTER_FLAG = "-Xptxas=--register-usage-level=10"  # as `ma.compile` has it. It only affects speed.


def export_cuda(mod: Any, target: Any, *, name: str | None = None, options: Options | None = None) -> str:
    """One CUDA file with the kernels that `ma.compile` would build, and a launcher for each function.

    It builds with `nvcc -c`, and needs neither TVM nor Python. A launcher is `extern "C"`, and takes the
    function's arguments, then its symbolic sizes, a workspace if it needs one, and a stream. That of a Relax
    function takes a pointer for each result after the arguments. `NAME_workspace_size` gives the bytes.

    Args:
        name: The launcher's name for the function `main`, which C keeps for itself. By default `run_main`.
    """
    target = as_target(target)
    if not arch_of(target).is_cuda:
        raise MemaccessError(f"ma.export_cuda writes CUDA, and the target is {target.kind.name}.")
    try:
        return _whole_file(*driver.build(mod, Goal(target, keeps_split=True), options), target, name)
    except Unwritable as why:
        raise MemaccessError(f"Cannot export this module as CUDA: {why}. Use ma.compile for it.") from None


def readable_cuda(mod: Any, target: Target, options: Options | None) -> str:
    """What `export_cuda` writes, or only the kernels if the host code cannot be exported."""
    mod, builts = driver.build(mod, Goal(target, keeps_split=True), options)
    try:
        return _whole_file(mod, builts, target, None)
    except Unwritable:
        return "\n".join(
            line for function in functions_of(builts) for line in kernels_as_text(function).lines
        )


def _whole_file(mod: tvm.IRModule, builts: list[Built], target: Target, name: str | None) -> str:
    arch = str(assembled_for(target).attrs["arch"]) if _needs_more_room(builts) else str(target.attrs["arch"])
    try:
        text = _File(builts, name).text(mod, arch)
    except Unwritable as why:
        words = comment(f"The kernels are as TVM writes them, since one has no shorter form: {why}.")
        text = _File(builts, name, "\n".join([*words, _written_by_tvm(builts)])).text(mod, arch)
    return "\n".join(text.lines) + "\n"


def _needs_more_room(builts: list[Built]) -> bool:
    """Whether a kernel has more static shared memory than any target but sm_90a allows."""
    kernels = (kernel for built in builts for _, kernel in prim_funcs(built.lowered))
    return any(allocated_bytes(kernel.body, "shared") > STATIC_SHARED_BYTES for kernel in kernels)


def _as_tvm_has_it(name: str, source: str) -> KernelCode:
    """Only the signature, for a kernel that TVM has written."""
    declared = re.findall(rf"\b{name}\((.*)\);", source)[0].split(", ")
    parameters = [Parameter(i, text.rpartition(" ")[0], i) for i, text in enumerate(declared) if text]
    return KernelCode(name, "", parameters, [], Variables())


def _written_by_tvm(builts: list[Built]) -> str:
    kernels = kernels_of(builts).functions_items()
    return cuda_of(tvm.IRModule({name: f.with_body(without_fast_maths(f.body)) for name, f in kernels}))


class _File:
    """Writes a file. It leaves the kernels to TVM if it is given their source, `by_tvm`."""

    def __init__(self, builts: list[Built], main: str | None, by_tvm: str = "") -> None:
        self.builts, self.main, self.by_tvm = builts, main or "run_main", by_tvm
        self.helpers = Helpers()
        self.taken: set[str] = set()
        self.parts: list[tuple[str, list[Line], Variables, list[Decision]]] = []

    def text(self, mod: tvm.IRModule, arch: str) -> Text:
        graphs = [(v.name_hint, f) for v, f in mod.functions_items() if isinstance(f, relax.Function)]
        functions = [function for function in functions_of(self.builts) if function.kernels or not graphs]
        self.taken |= {name for function in functions for name in function.kernels}
        names = {
            name: self._name(name) for name in [*dict(graphs), *(function.name for function in functions)]
        }
        callees = {}
        for function in functions:
            launcher = self._function(function, names[function.name], is_public=not graphs)
            callees[function.name] = Callee(names[function.name], function.host, launcher)
        for name, graph in graphs:
            self._launcher(names[name], write_graph(graph, callees, self.helpers), is_public=True)
        spelled = self.helpers.names(self.taken)
        body = Text()
        for head, lines, variables, reasons in self.parts:
            body.lines += ["", *(line for reason in reasons for line in comment(_about_a_kernel(reason)))]
            body.add(Layout(variables, spelled).function(head, lines, self.taken))
        opening = comment(f"Generated by tvm-memaccess. Build it with: nvcc -c -arch={arch} {REGISTER_FLAG}")
        whole = Text([*opening, *self.helpers.preamble("\n".join(body.lines), spelled)])
        if self.by_tvm:
            whole.lines += ["", *self.by_tvm.splitlines()]
        whole.add(body)
        return whole

    def _name(self, wish: str) -> str:
        name = identifier(self.main if wish == "main" else wish, self.taken)
        name = identifier(f"run_{name}", self.taken) if is_in_a_library(name) else name
        self.taken.add(name)
        return name

    def _function(self, function: Function, name: str, is_public: bool) -> LauncherCode:
        if not self.by_tvm:
            codes = kernel_codes(function, self.helpers)
            for i, code in enumerate(codes):
                reasons = [] if i else list(Reasons(function.decisions).for_kernel())
                self.parts.append((code.head, code.body, code.variables, reasons))
        else:
            codes = [_as_tvm_has_it(kernel, self.by_tvm) for kernel in function.kernels]
        kernels = {code.name: (code, len(function.kernels[code.name].params)) for code in codes}
        launcher = write_launcher(function.host, kernels, self.helpers)
        self._launcher(name, launcher, is_public, [p for p in function.host.params if ir.is_prim_expr(p)])
        return launcher

    def _launcher(
        self, name: str, code: LauncherCode, is_public: bool, scalars: Sequence[ir.Var] = ()
    ) -> None:
        if is_public and code.workspace is not None:
            used = set(nodes_in(code.workspace, ir.Var))
            sizes = [*scalars, *code.sizes]
            if not used.issubset(sizes):
                raise Unwritable(f"the size of a workspace of {name} is known only while it runs")
            writer = HostWriter(self.helpers, code.sizes)
            parameters = ", ".join(
                f"{c_type(size.ty.dtype)} {variable(writer.declare(size))}" for size in sizes
            )
            body = [Line(f"return {writer.simplified(code.workspace)};")]
            self.parts.append(
                (f'extern "C" size_t {name}_workspace_size({parameters})', body, writer.variables, [])
            )
        linkage = 'extern "C"' if is_public else "static"
        self.parts.append(
            (f"{linkage} cudaError_t {name}({', '.join(code.parameters)})", code.body, code.variables, [])
        )


def _about_a_kernel(decision: Decision) -> str:
    words = decision.message if decision.lever == "schedule" else f"{decision.subject}: {decision.message}"
    return f"{words[0].upper()}{words[1:]}."
