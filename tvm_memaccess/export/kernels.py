"""Writes one finished kernel as a tree of lines."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace

from tvm import ir, tirx

from ..ir.nodes import (
    NOALIAS,
    REASON,
    STORAGE_SYNC,
    attributes_in,
    buffer_of,
    calls_in,
    constant,
    name_of,
    nodes_in,
)
from .calls import HELPER, arguments, callee, with_plain_calls, without_fast_maths
from .code import Line, Unwritable, Variables, variable, variables_in
from .declarations import sink_declarations
from .expressions import Place, split_constant
from .helpers import Helpers
from .lanes import in_lanes
from .reasons import Reasons
from .rolling import Roller
from .statements import Statements
from .storage import (
    with_scalar_elements,
    without_common_subexpressions,
    without_dead_code,
    without_views_of_registers,
)
from .types import c_type, pointer_type

_USUAL_ALIGNMENT = 64  # TVM gives it to every array. Accesses need at most 16.
_FRAGMENT_AXES = {"wmma.matrix_a": (0, 2), "wmma.matrix_b": (1, 2), "wmma.accumulator": (0, 1)}


@dataclass(frozen=True)
class Parameter:
    """`position` is its place among the parameters of the kernel as TVM has it."""

    position: int
    type: str
    number: int


@dataclass(frozen=True)
class KernelCode:
    name: str
    bounds: str
    parameters: list[Parameter]
    body: list[Line]
    variables: Variables

    @property
    def head(self) -> str:
        parameters = ", ".join(f"{each.type} {variable(each.number)}" for each in self.parameters)
        return f"static __global__ void {self.bounds}{self.name}({parameters})"


def write_kernel(
    kernel: tirx.PrimFunc, names: dict[int | str, str], helpers: Helpers, reasons: Reasons
) -> KernelCode:
    """`names` has one for each parameter's position, in the order wanted, and some for thread axes."""
    body = with_plain_calls(without_fast_maths(kernel.body), helpers.tags)
    body = without_views_of_registers(with_scalar_elements(without_common_subexpressions(body)))
    body = without_dead_code(in_lanes(body))
    writer = _Writer(body, names, helpers, reasons)
    positions = [position for position in names if isinstance(position, int)]
    for position in positions:
        writer.declare(kernel.params[position], names[position])
    lines = writer.lines(body)
    used = set(variables_in(lines))
    lines[:0] = (line for line in writer.indices.values() if line.declares in used)
    sink_declarations(lines, writer.movable)
    Roller(lines, writer.variables).roll(lines)
    parameters = []
    for position in positions:
        var = kernel.params[position]
        if (number := writer.numbers[var]) in used:
            parameters.append(
                Parameter(position, writer.type_of(var, bool(kernel.attrs.get(NOALIAS))), number)
            )
    return KernelCode(
        str(kernel.attrs["global_symbol"]), _bounds(kernel), parameters, lines, writer.variables
    )


def _bounds(kernel: tirx.PrimFunc) -> str:
    if registers := kernel.attrs.get("tirx.max_registers"):
        return f"__maxnreg__({int(registers)}) "
    extents = {str(a.node.thread_tag): constant(a.value) for a in attributes_in(kernel.body, "thread_extent")}
    threads = math.prod(n or 0 for tag, n in extents.items() if tag.startswith("threadIdx"))
    limits = (
        kernel.attrs.get(f"tirx.launch_bounds_{key}")
        for key in ("min_blocks_per_sm", "max_blocks_per_cluster")
    )
    numbers = [threads, *(int(limit) for limit in limits if limit is not None)]
    return f"__launch_bounds__({', '.join(map(str, numbers))}) " if threads > 1 else ""


class _Writer(Statements):
    def __init__(
        self, body: tirx.Stmt, names: dict[int | str, str], helpers: Helpers, reasons: Reasons
    ) -> None:
        super().__init__(helpers)
        self.body, self.names, self.reasons = body, names, reasons
        self.indices: dict[str, Line] = {}
        self.movable: set[int] = set()
        self.types: dict[int, str] = {}  # of the elements of each array
        self.roots: dict[ir.Var, ir.Var] = {}
        self.accessed: dict[ir.Var, list[ir.Expr]] = defaultdict(list)
        for access in nodes_in(body, ir.TensorLoad, tirx.BufferStore):
            self.accessed[buffer_of(access)].append(access.indices[0])
        self.pointed_at = {call.args[0] for call in calls_in(body, "tirx.buffer_data")}
        self.addressed = {
            var for call in calls_in(body, "tirx.address_of") for var in nodes_in(call.args[0], ir.Var)
        }
        self.volatile = {
            s.buffer for s in nodes_in(body, tirx.AllocBuffer) if "tirx.volatile" in s.annotations
        }

    def type_of(self, parameter: ir.Var, is_restricted: bool) -> str:
        if ir.is_prim_expr(parameter):
            return c_type(parameter.ty.dtype)
        if (kind := pointer_type(parameter.ty)).startswith("const CUtensorMap"):
            return "const __grid_constant__ CUtensorMap"
        return (
            ("const " if self._only_reads(parameter) else "")
            + kind
            + (" __restrict__" if is_restricted else "")
        )

    def _only_reads(self, parameter: ir.Var) -> bool:
        views = {view for view, root in self.roots.items() if root.same_as(parameter)}
        if any(store.buffer in views for store in nodes_in(self.body, tirx.BufferStore)):
            return False
        foreign = (call for call in calls_in(self.body, HELPER) if not callee(call).startswith("ma_"))
        by_reference = (arg for call in foreign for arg in arguments(call) if isinstance(arg, ir.TensorLoad))
        if any(arg.source in views for arg in by_reference):
            return False
        readers = [
            call for call in nodes_in(self.body, ir.Call) if self.helpers.takes_constants(callee(call))
        ]

        def pointers(node: object) -> int:
            found = (call.args[0] for call in calls_in(node, "tirx.address_of", "tirx.buffer_data"))
            return sum((x.source if isinstance(x, ir.TensorLoad) else x) in views for x in found)

        is_named = sum(var.same_as(parameter) for var in nodes_in(self.body, ir.Var)) > len(views)
        return not is_named and pointers(self.body) == pointers(readers)

    def lines(self, stmt: tirx.Stmt | None) -> list[Line]:
        if not isinstance(stmt, tirx.AttrStmt):
            return super().lines(stmt)
        if stmt.attr_key == "thread_extent":
            self._thread_index(stmt.node.var, str(stmt.node.thread_tag))
        elif stmt.attr_key.startswith("async_") or stmt.attr_key == "pragma_import_c":
            raise Unwritable(f"it uses {stmt.attr_key}")
        lines = self.lines(stmt.body)
        if stmt.attr_key == REASON:
            lines[0].reasons = (self.reasons.barriers[int(stmt.value)],)
        elif stmt.attr_key in ("disable_unroll", "pragma_unroll") and lines and lines[0].is_loop:
            count = (
                1 if stmt.attr_key == "disable_unroll" else "" if int(stmt.value) == 1 else int(stmt.value)
            )
            lines[0].pragma = f"unroll {count}".strip()
        return lines

    def _thread_index(self, var: ir.Var, tag: str) -> None:
        source = re.sub(r"clusterCtaIdx", "__clusterRelativeBlockIdx()", tag)
        number = self.declare(var, self.names.get(tag) or f"{tag[0]}{tag[-1]}")
        self.indices[f"{tag} {number}"] = Line(
            f"const {c_type(var.ty.dtype)} {variable(number)} = {source};", number
        )

    def simple(self, stmt: tirx.Stmt) -> list[Line]:
        match stmt:
            case tirx.AllocBuffer():
                return [self._allocation(stmt.buffer, stmt.annotations.get("buffer_data_alignment"))]
            case tirx.DeclBuffer():
                return self._view(stmt.buffer, stmt.data)
            case tirx.Return():
                return [Line("return;")]
            case tirx.Evaluate() if name_of(stmt.value) == STORAGE_SYNC:
                scope = stmt.value.args[0].value
                if scope == "global":
                    raise Unwritable("it has a barrier for the whole grid")
                return [] if scope == "warp" else [Line("__syncthreads();")]
        return [replace(line, reasons=self.reasons.for_statement(stmt)) for line in super().simple(stmt)]

    def _allocation(self, buffer: ir.Var, alignment: int | None) -> Line:
        scope, size = buffer.scope(), math.prod(constant(n) or 0 for n in buffer.shape)
        name = variable(number := self.declare(buffer, re.sub(r"^buf_(dyn_)?shmem$", "shared", buffer.name)))
        self.types[number] = kind = ("volatile " if buffer in self.volatile else "") + c_type(buffer.dtype)
        is_in_use = buffer in self.pointed_at or any(isinstance(i, tirx.Ramp) for i in self.accessed[buffer])
        is_scalar = size == 1 and scope != "shared.dyn" and not is_in_use
        self.places[buffer] = Place(number, is_scalar=is_scalar)
        self.roots[buffer] = buffer
        if scope.startswith("wmma."):
            return self._fragments(buffer, size, number)
        alignment = int(alignment or buffer.data_alignment)
        is_wide = is_in_use or (buffer in self.addressed and size > 1) or scope == "shared.dyn"
        aligned = f"__align__({16 if alignment == _USUAL_ALIGNMENT else alignment}) "
        aligned = aligned if is_wide or alignment > _USUAL_ALIGNMENT else ""
        reasons = self.reasons.for_buffer(buffer.name)
        if scope == "shared.dyn":
            self.variables.wishes[number] = "shared"  # All kernels of a file declare it alike.
            self.types[number] = "uint8_t"
            self.places[buffer] = Place(number, cast="" if kind == "uint8_t" else f"({kind}*)")
            return Line(f"extern __shared__ {aligned}uint8_t {name}[];", number, reasons)
        if scope != "shared":
            self.movable.add(number)
        prefix = "__shared__ " if scope == "shared" else ""
        return Line(f"{prefix}{aligned}{kind} {name}{'' if is_scalar else f'[{size}]'};", number, reasons)

    def _fragments(self, buffer: ir.Var, size: int, number: int) -> Line:
        def attribute(key: str) -> list[str]:
            return [
                str(a.value.value)
                for a in attributes_in(self.body, key)
                if buffer in set(nodes_in(a.node, ir.Var))
            ][:1]

        (shape,) = attribute("fragment_shape")
        extents = list(map(int, shape.split(",")))
        layout = [f"wmma::{each}" for each in attribute("fragment_layout") if "matrix" in buffer.scope()]
        parts = [buffer.scope().replace(".", "::"), shape, c_type(buffer.dtype), *layout]
        count = size // math.prod(extents[axis] for axis in _FRAGMENT_AXES[buffer.scope()])
        return Line(f"wmma::fragment<{', '.join(parts)}> {variable(number)}[{count}];", number)

    def _view(self, view: ir.Var, data: ir.Expr) -> list[Line]:
        """A view of shared memory gets a pointer to its own part. Any other goes by its array's name."""
        source = data.args[0] if name_of(data) == "tirx.buffer_data" else data
        kind = c_type(view.dtype)
        if not isinstance(source, ir.Var):
            return [self._pointer_to(view, f"({kind}*)({self.text(data)})")]
        root = self.roots[view] = self.roots.get(source, source)
        number = self.numbers[root]
        kind = f"volatile {kind}" if root in self.volatile else kind
        own = self.types.get(number) or pointer_type(root.ty).removesuffix("*")
        if (
            not view.scope().startswith("shared")
            or not self.accessed[view]
            or (own == kind and tirx.is_buffer_var(root) and root.scope() == "shared")
        ):
            self.places[view] = Place(number, cast="" if own == kind else f"({kind}*)")
            return []
        starts = (index.base if isinstance(index, tirx.Ramp) else index for index in self.accessed[view])
        is_signed = all(index.ty.dtype.startswith("int") for index in self.accessed[view])
        first = (
            max(min(split_constant(start)[1] for start in starts), 0)
            if is_signed and view not in self.pointed_at
            else 0
        )
        first -= first % max(16 // view.dtype.itemsize, 1)
        return [
            self._pointer_to(
                view, f"({kind}*){variable(number)}" + (f" + {first}" if first else ""), first, kind
            )
        ]

    def _pointer_to(self, view: ir.Var, value: str, first: int = 0, kind: str = "") -> Line:
        number = self.declare(view)
        self.roots.setdefault(view, view)
        self.types[number] = kind = kind or c_type(view.dtype)
        self.places[view] = Place(number, first)
        return Line(f"{kind}* {variable(number)} = {value};", number, self.reasons.for_buffer(view.name))
