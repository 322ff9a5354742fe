"""Writes a function's host code as a C++ launcher: its checks, its tensor maps and its launches."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ..core.arch import STATIC_SHARED_BYTES
from ..ir import ops
from ..ir.build import mapped, without_variables
from ..ir.nodes import allocated_in, calls_in, constant, joined_by, name_of, nodes_in
from .code import Line, Unwritable, Variables, variable
from .expressions import Code, Level, Place
from .helpers import Helpers
from .host import WORKSPACE_ALIGNMENT, HostWriter, aligned_bytes, refusal
from .kernels import KernelCode
from .storage import is_generated, without_dead_code
from .types import c_type, element_name, pointer_type

LAUNCH = "tirx.call_ffi_kernel"
_DYNAMIC = "tirx.use_dyn_shared_memory"
_DEPENDENT = "tirx.use_programtic_dependent_launch"
_PORTABLE_CLUSTER = 8
_MAP_TYPES = {
    "int8": "UINT8",
    "bool": "UINT8",
    "int16": "UINT16",
    "float8_e4m3fn": "UINT8",
    "float8_e5m2": "UINT8",
}


@dataclass(frozen=True)
class LauncherCode:
    """`workspace` is the bytes that it needs, in terms of `sizes`."""

    parameters: list[str]
    sizes: list[ir.Var]
    workspace: ir.Expr | None
    body: list[Line]
    variables: Variables
    constants: frozenset[int]  # the positions of the arrays that it only reads


def sizes_of(func: Any) -> list[ir.Var]:
    """The variables in its buffers' shapes and strides that are not parameters themselves."""
    buffers = filter(tirx.is_buffer_var, func.params)
    found = (var for buffer in buffers for var in nodes_in([*buffer.shape, *buffer.strides], ir.Var))
    return [var for var in dict.fromkeys(found) if var not in set(func.params)]


def launch_values(call: ir.Call, count: int) -> dict[str, Any]:
    """The value of each launch parameter of a kernel with `count` arguments. A flag has none."""
    values = iter(list(call.args)[1 + count :])
    tags = map(str, call.attrs.launch_params)
    return {tag: next(values) if tag == _DYNAMIC or not tag.startswith("tirx.") else None for tag in tags}


def roots_in(host: tirx.PrimFunc) -> dict[ir.Var, ir.Var]:
    """The parameter or workspace behind each view."""
    roots: dict[ir.Var, ir.Var] = {}
    for view in nodes_in(host.body, tirx.DeclBuffer):
        if name_of(view.data) == "tirx.buffer_data":
            roots[view.buffer] = roots.get(view.data.args[0], view.data.args[0])
    return roots


def variable_behind(arg: ir.Expr, roots: dict[ir.Var, ir.Var]) -> ir.Var:
    """The array that a kernel's argument points into, or the first variable in a number."""
    var = arg.args[0] if name_of(arg) == "tirx.buffer_data" else nodes_in(arg, ir.Var)[0]
    return roots.get(var, var)


def argument_names(host: tirx.PrimFunc, call: ir.Call, kernel: tirx.PrimFunc) -> dict[int | str, str]:
    """A name for each position of the kernel's parameters, in the order of the user's own."""
    order = {var: i for i, var in enumerate([*host.params, *sizes_of(host)])}
    roots = roots_in(host)
    found = []
    for position, arg in enumerate(list(call.args)[1 : 1 + len(kernel.params)]):
        var = variable_behind(arg, roots) if nodes_in(arg, ir.Var) else kernel.params[position]
        name = var.name
        if is_generated(var):
            name = next((size.name for size in nodes_in(without_variables(var, host.body), ir.Var)), "size")
        found.append((order.get(var, len(order)), position, name))
    return {position: name for _, position, name in sorted(found)}


def write_launcher(
    host: tirx.PrimFunc, kernels: dict[str, tuple[KernelCode, int]], helpers: Helpers
) -> LauncherCode:
    """`kernels` has each one's code, and the number of its parameters as TVM has it."""
    body = without_dead_code(host.body)
    sizes = sizes_of(host)
    writer = _Writer(helpers, sizes, kernels, roots_in(host))
    written = writer.written_in(body)
    parameters = [writer.parameter(var, var in written) for var in [*host.params, *sizes]]
    lines = writer.size_check(sizes)
    for buffer in filter(tirx.is_buffer_var, host.params):
        if isinstance(offset := buffer.elem_offset, ir.Var):  # The caller can move the pointer instead.
            lines += writer.lines(tirx.Bind(offset, tirx.const(0, offset.ty.dtype)))
            writer.analyzer.bind(offset, tirx.const(0, offset.ty.dtype))
    total = None
    if workspaces := allocated_in(body):
        parameters.append(f"void* {variable(number := writer.variables.new('workspace'))}")
        total = tirx.const(0, "int64")
        lines.append(refusal(f"(uintptr_t){variable(number)} % {WORKSPACE_ALIGNMENT}"))
        for buffer in workspaces:
            lines.append(writer.workspace(buffer, number, total))
            count = without_variables(math.prod(n.astype("int64") for n in buffer.shape), body)
            total = writer.analyzer.simplify(total + aligned_bytes(tirx.max(count, 0), buffer.dtype))
    parameters.append(f"cudaStream_t {writer.stream}")
    lines += [*writer.lines(body), Line("return cudaSuccess;")]
    constants = (i for i, var in enumerate(host.params) if tirx.is_buffer_var(var) and var not in written)
    return LauncherCode(parameters, sizes, total, lines, writer.variables, frozenset(constants))


class _Writer(HostWriter):
    def __init__(
        self,
        helpers: Helpers,
        sizes: list[ir.Var],
        kernels: dict[str, tuple[KernelCode, int]],
        roots: dict[ir.Var, ir.Var],
    ) -> None:
        super().__init__(helpers, sizes)
        self.kernels, self.roots = kernels, roots
        self.stream = variable(self.variables.new("stream"))
        self.types: dict[ir.Var, str] = {}

    def written_in(self, body: tirx.Stmt) -> set[ir.Var]:
        """The arrays that a kernel gets as other than constant, or that a user's tensor map may write."""
        given: list[ir.Expr] = calls_in(body, "tirx.tvm_call_packed")
        for call in calls_in(body, LAUNCH):
            parameters = self.kernels[str(call.args[0].value)][0].parameters
            given += (
                call.args[1 + each.position] for each in parameters if not each.type.startswith("const ")
            )
        return {self.roots.get(var, var) for var in nodes_in(given, ir.Var)}

    def parameter(self, var: ir.Var, is_written: bool) -> str:
        number = self.declare(var)
        if tirx.is_buffer_var(var):
            self.places[var] = Place(number)
            self.types[var] = kind = f"{'' if is_written else 'const '}{element_name(var.dtype)}*"
        else:
            kind = c_type(var.ty.dtype) if ir.is_prim_expr(var) else pointer_type(var.ty)
        return f"{kind} {variable(number)}"

    def workspace(self, buffer: ir.Var, memory: int, offset: ir.Expr) -> Line:
        self.places[buffer] = Place(number := self.declare(buffer))
        self.types[buffer] = kind = f"{element_name(buffer.dtype)}*"
        start = self.at_offset(variable(memory), offset)
        return Line(f"{kind} {variable(number)} = ({kind}){start};", number)

    def lines(self, stmt: tirx.Stmt | None) -> list[Line]:
        return self.lines(stmt.body) if isinstance(stmt, tirx.AttrStmt) else super().lines(stmt)

    def simple(self, stmt: tirx.Stmt) -> list[Line]:
        match stmt:
            case tirx.AllocBuffer():
                return []
            case tirx.DeclBuffer() if stmt.buffer in self.roots:
                root = self.roots[stmt.buffer]
                kind = element_name(stmt.buffer.dtype)
                is_alike = self.types[root].removeprefix("const ") == f"{kind}*"
                self.places[stmt.buffer] = Place(self.numbers[root], cast="" if is_alike else f"({kind}*)")
                return []
            case tirx.AssertStmt():
                words = "".join(str(part.value) for part in stmt.message_parts)
                return [refusal(self._failure(stmt.condition), words.partition(". ")[0].rstrip(".") + ".")]
            case tirx.Bind() if name_of(stmt.value) == "tirx.tvm_stack_alloca":
                return [Line(f"CUtensorMap {variable(number := self.declare(stmt.var))} = {{}};", number)]
            case tirx.Bind() if is_generated(stmt.var):
                (line,) = super().simple(stmt)
                names = (self.variables.wishes[self.numbers[var]] for var in nodes_in(stmt.value, ir.Var))
                self.variables.wishes[self.numbers[stmt.var]] = next(names, "size")
                self.analyzer.update(stmt.var, self.analyzer.const_int_bound(stmt.value))
                return [line]
            case tirx.Evaluate() if name_of(stmt.value) == LAUNCH:
                return self._launch(stmt.value)
            case tirx.Evaluate() if name_of(stmt.value) in (
                "tirx.tensormap_encode_tiled",
                "tirx.tvm_call_packed",
            ):
                return [self._tensor_map(stmt.value)]
            case tirx.Evaluate() if name_of(stmt.value) in (ops.PIN, "tirx.assume"):
                return []
            case tirx.Return():
                return [Line("return cudaSuccess;")]
            case tirx.BufferStore() | tirx.DeclBuffer():
                raise Unwritable(f"its host code uses the memory of {stmt.buffer.name}")
        return super().simple(stmt)

    def _failure(self, condition: ir.Expr) -> str:
        """The test that a check fails. That for two arrays that overlap is named."""
        cases = joined_by(tirx.Or, condition)
        apart = [test for test in cases if isinstance(test, tirx.LE) and name_of(test.b) == ops.ADDRESS]
        tests = []
        if len(apart) == 2:
            pairs = zip(reversed(apart), apart, strict=True)
            parts = (f"{self.text(start.b.args[0])}, {self._size(end.a)}" for start, end in pairs)
            tests.append(f"{self.helpers.own('overlap')}({', '.join(parts)})")
            cases = [test for test in cases if not isinstance(test, tirx.LE)]
        return " && ".join([*tests, *(self.code(self._negated(test)).within(Level.AND) for test in cases)])

    def _size(self, end: ir.Expr) -> str:
        """An array's bytes, given the address of its end."""
        at_zero = (ir.Call, lambda call: tirx.const(0, "int64") if name_of(call) == ops.ADDRESS else call)
        return self.simplified(mapped(end, at_zero))

    def _negated(self, test: ir.Expr) -> ir.Expr:
        if not calls_in(test, ops.ADDRESS):
            return self.analyzer.simplify(tirx.Not(test))
        if isinstance(test, tirx.And):
            return self._negated(test.a) if self.analyzer.can_prove(test.b) else tirx.Not(test)
        return tirx.NE(test.a, test.b) if isinstance(test, tirx.EQ) else tirx.Not(test)

    def call(self, call: ir.Call) -> Code:
        name = name_of(call) or ""
        if name == ops.ADDRESS:
            return Code(f"(int64_t){self.code(call.args[0]).within(Level.PREFIX)}", Level.PREFIX)
        word = name.partition(".")[2]
        if ir.is_prim_expr(call) and call.ty.dtype in ("float32", "float64") and hasattr(math, word):
            return self.called(word + ("f" if call.ty.dtype == "float32" else ""), list(call.args))
        return super().call(call)

    def element(self, buffer: ir.Var, index: ir.Expr) -> Code:
        if isinstance(index, tirx.Ramp):
            raise Unwritable(f"its host code uses the memory of {buffer.name}")
        return super().element(buffer, index)

    def _launch(self, call: ir.Call) -> list[Line]:
        kernel, count = self.kernels[str(call.args[0].value)]
        values = launch_values(call, count)
        for tag in (
            tag
            for tag in values
            if tag.startswith(("tirx.", "preferred")) and tag not in (_DYNAMIC, _DEPENDENT)
        ):
            raise Unwritable(f"it is launched with {tag}")
        grid, block, cluster = (
            self._dimensions(values, axis) for axis in ("blockIdx", "threadIdx", "clusterCtaIdx")
        )
        room: ir.Expr = values.get(_DYNAMIC, tirx.const(0))
        arguments = [self._argument(call.args[1 + each.position], each.type) for each in kernel.parameters]
        lines = []
        if constant(room) is None or int(room) >= STATIC_SHARED_BYTES // 2:  # Static memory counts too.
            setting = f"cudaFuncAttributeMaxDynamicSharedMemorySize, {self.simplified(room)}"
            lines.append(Line(f"CHECK(cudaFuncSetAttribute({kernel.name}, {setting}));"))
        sizes = [
            constant(n) or _PORTABLE_CLUSTER + 1 for tag, n in values.items() if tag.startswith("cluster")
        ]
        if math.prod(sizes) > _PORTABLE_CLUSTER:
            setting = "cudaFuncAttributeNonPortableClusterSizeAllowed, 1"
            lines.append(Line(f"CHECK(cudaFuncSetAttribute({kernel.name}, {setting}));"))
        shape = f"{grid}, {block}, {self.simplified(room)}, {self.stream}"
        if not sizes and _DEPENDENT not in values:
            return [
                *lines,
                Line(f"{kernel.name}<<<{shape}>>>({', '.join(arguments)});"),
                Line("CHECK(cudaGetLastError());"),
            ]
        parts = [
            kernel.name,
            shape,
            cluster if sizes else "0",
            "true" if _DEPENDENT in values else "false",
            *arguments,
        ]
        return [*lines, Line(f"CHECK({self.helpers.own('launch')}({', '.join(parts)}));")]

    def _dimensions(self, values: dict[str, Any], axis: str) -> str:
        extents = [self.simplified(values.get(f"{axis}.{name}", tirx.const(1))) for name in "xyz"]
        while len(extents) > 1 and extents[-1] == "⟨=1⟩":
            extents.pop()
        return extents[0] if len(extents) == 1 else f"dim3({', '.join(extents)})"

    def _argument(self, arg: ir.Expr, kind: str) -> str:
        kind = kind.removesuffix(" __restrict__")
        if not kind.endswith("*"):
            return self.text(arg)
        view = arg.args[0] if name_of(arg) == "tirx.buffer_data" else None
        if (root := self.roots.get(view, view)) not in self.types:
            return f"({kind}){self.code(arg).within(Level.PREFIX)}"
        is_alike = self.types[root].removeprefix("const ") == kind.removeprefix("const ")
        return ("" if is_alike else f"({kind})") + variable(self.numbers[root])

    def _tensor_map(self, call: ir.Call) -> Line:
        if name_of(call) == "tirx.tensormap_encode_tiled":
            handle, array, *numbers = call.args
            attrs = call.attrs
            dtype, rank = str(attrs.descriptor_dtype), int(attrs.rank)
            modes = [
                attrs.interleave,
                attrs.swizzle,
                attrs.l2_promotion,
                attrs.oob_fill,
                attrs.force_cu_dtype,
            ]
        elif call.args[0].value == "runtime.cuTensorMapEncodeTiled":
            _, handle, name, count, array, *numbers = call.args
            dtype, rank = str(name.value), int(count)
            modes = [*numbers[4 * rank - 1 :], -1][:5]
        else:
            raise Unwritable(f"its host code calls {call.args[0].value}")
        kind = f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES.get(dtype, dtype.upper())}"
        kind = kind if int(modes[4]) < 0 else f"(CUtensorMapDataType){int(modes[4])}"
        ends = 0, rank, 2 * rank - 1, 3 * rank - 1, 4 * rank - 1
        lists = (f"{{{', '.join(map(self.simplified, numbers[a:b]))}}}" for a, b in itertools.pairwise(ends))
        parts = [
            f"&{self.text(handle)}",
            kind,
            self.text(array),
            *lists,
            *(str(int(mode)) for mode in modes[:4]),
        ]
        return Line(f"CHECK({self.helpers.own('make_tensor_map')}({', '.join(parts)}));")
