"""Finds things in TensorIR, and names the operations and attributes of TVM's that many modules need."""

import functools
import math
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

STORAGE_SYNC = "tirx.tvm_storage_sync"
ACCESS_PTR = "tirx.tvm_access_ptr"
NOALIAS = "tirx.noalias"
# A function's attribute: the positions of each input and output that may be one array, if no others may.
IN_PLACE = "memaccess.in_place"
# The attribute of a function that only Relax calls, with results that overlap nothing.
APART = "memaccess.apart"
RESIDENT_BLOCKS = "tirx.launch_bounds_min_blocks_per_sm"  # an attribute in a kernel
HALVES, FP8 = ("float16", "bfloat16"), ("float8_e4m3fn", "float8_e5m2")
BYTES = ("int8", "uint8")
COMPARISONS = tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE
# An attribute around a kernel's work, until barriers are placed: all its dynamic shared memory is in rings.
# Its value is the alignment that they need.
RINGS = "memaccess.rings"
# An attribute around a barrier: the place of its reason among the function's decisions about barriers.
REASON = "memaccess.reason"

_WALK, _INNER_FIRST = tvm_ffi.get_global_func("ffi.StructuralWalk"), int(tvm_ffi.WalkOrder.POSTORDER)


def name_of(node: Any) -> str | None:
    """The operation that `node` calls, if it is a call of one."""
    return op.name if type(node) is ir.Call and type(op := node.op) is ir.Op else None


def nodes_in(node: Any, *kinds: type) -> list[Any]:
    """Every occurrence of a node of these types, inner ones first."""
    found: list[Any] = []
    _WALK(node, [(number, found.append) for number in _type_numbers(kinds)], (), _INNER_FIRST)
    return found


@functools.cache
def _type_numbers(kinds: tuple[type, ...]) -> list[int]:
    """`tvm_ffi.structural_walk` looks them up on each call, which takes longer than a short walk."""
    return [tvm_ffi.core.TypeSchema.from_annotation(kind).origin_type_index for kind in kinds]


def calls_in(node: Any, *names: str) -> list[ir.Call]:
    """Calls of the named operations, inner ones first."""
    return [call for call in nodes_in(node, ir.Call) if name_of(call) in names]


def always_calls(node: Any, *names: str) -> bool:
    """Whether none of its calls of these operations stands under a condition, and it has no `Let`."""
    lazy = [*calls_in(node, "prim.if_then_else"), *nodes_in(node, tirx.Select, tirx.And, tirx.Or)]
    return not calls_in(lazy, *names) and not nodes_in(node, tirx.Let)


def joined_by(kind: type[Any], expr: ir.Expr) -> list[ir.Expr]:
    """The operands of a chain of one operation, such as `tirx.And`, from left to right."""
    return [*joined_by(kind, expr.a), *joined_by(kind, expr.b)] if isinstance(expr, kind) else [expr]


def unnarrowed(value: ir.Expr) -> ir.Expr:
    """The float32 that the value is converted from, or else the value."""
    return value.value if isinstance(value, tirx.Cast) and value.value.ty.dtype == "float32" else value


def constant(expr: Any) -> int | None:
    return expr if isinstance(expr, int) else int(expr) if isinstance(expr, tirx.IntImm) else None


def element_type(expr: ir.Expr) -> str:
    return str(expr.ty.dtype.with_lanes(1))


def loads_in(expr: Any) -> list[ir.TensorLoad]:
    return nodes_in(expr, ir.TensorLoad)


def global_loads_in(expr: Any) -> list[ir.TensorLoad]:
    return [load for load in loads_in(expr) if load.source.scope() == "global"]


def buffer_of(access: ir.TensorLoad | tirx.BufferStore) -> ir.Var:
    return access.source if isinstance(access, ir.TensorLoad) else access.buffer


def views_of(stmt: tirx.Stmt, buffers: set[ir.Var]) -> dict[ir.Var, ir.Var]:
    """Each buffer that is declared over the data of one of those, or of another such view, with that one."""
    views: dict[ir.Var, ir.Var] = {}
    for view in nodes_in(stmt, tirx.DeclBuffer):
        for var in nodes_in(view.data, ir.Var):
            if var in buffers or var in views:
                views[view.buffer] = views.get(var, var)
    return views


def attributes_in(node: Any, key: str) -> list[tirx.AttrStmt]:
    return [stmt for stmt in nodes_in(node, tirx.AttrStmt) if stmt.attr_key == key]


def root_annotations(func: tirx.PrimFunc) -> Any:
    return func.body.block.annotations if isinstance(func.body, s_tir.SBlockRealize) else {}


def in_place_pairs(func: tirx.PrimFunc) -> list[tuple[int, int]]:
    return [(int(source), int(output)) for source, output in func.attrs.get(IN_PLACE, ())]


def prim_funcs(mod: ir.IRModule) -> list[tuple[str, tirx.PrimFunc]]:
    return [(str(v.name_hint), func) for v, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)]


def bodies_of(mod: ir.IRModule) -> list[Any]:
    """Of its Relax functions and its PrimFuncs."""
    return [func.body for func in mod.functions.values() if hasattr(func, "body")]


def is_launch(stmt: Any) -> bool:
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent"


def _starts_kernel(stmt: Any) -> bool:
    return is_launch(stmt) or getattr(stmt, "kind", None) == tirx.ForKind.THREAD_BINDING


def has_kernels(stmt: tirx.Stmt) -> bool:
    return any(map(_starts_kernel, nodes_in(stmt, tirx.For, tirx.AttrStmt)))


def is_default_style(func: tirx.PrimFunc) -> bool:
    """Whether it uses `T.device_entry`, `T.thread_id` or tile primitives, and so is a kernel as it stands."""
    found = nodes_in(func.body, tirx.AttrStmt, tirx.ScopeIdDefStmt, tirx.TilePrimitiveCall)
    return any(not isinstance(x, tirx.AttrStmt) or x.attr_key == "tirx.device_entry" for x in found)


def stores_on_host(stmt: tirx.Stmt) -> list[ir.Var]:
    """The global buffers that the statement stores to outside any kernel."""
    found = []

    def visit(inner: tirx.Stmt) -> tvm_ffi.WalkResult:
        if isinstance(inner, tirx.BufferStore) and inner.buffer.scope() == "global":
            found.append(inner.buffer)
        is_leaf = _starts_kernel(inner) or isinstance(inner, tirx.BufferStore)
        return tvm_ffi.WalkResult.SKIP if is_leaf else tvm_ffi.WalkResult.ADVANCE

    tvm_ffi.structural_walk(stmt, ((tirx.For, tirx.AttrStmt, tirx.BufferStore), visit), order="pre")
    return found


def is_kernel(func: tirx.PrimFunc) -> bool:
    """Whether the function is a kernel that SplitHostDevice has split from its host function."""
    # A host function has launch parameters too, if it asks for a dependent launch.
    return func.attrs.get("calling_conv") == ir.CallingConv.DEVICE_KERNEL_LAUNCH


def kernels_in(stmt: tirx.Stmt) -> list[tirx.Stmt]:
    """Each kernel's outermost thread binding, which is a loop or an attribute."""
    found = []

    def visit(inner: tirx.Stmt) -> tvm_ffi.WalkResult:
        if not _starts_kernel(inner):
            return tvm_ffi.WalkResult.ADVANCE
        found.append(inner)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(stmt, ((tirx.For, tirx.AttrStmt), visit), order="pre")
    return found


def innermost(launch: tirx.AttrStmt) -> tirx.AttrStmt:
    """The thread binding whose body has the kernel's work."""
    return attributes_in(launch, "thread_extent")[0]


def thread_axes(launch: tirx.AttrStmt) -> list[tirx.AttrStmt]:
    """The bindings of threadIdx, from z to x."""
    bindings = (b for b in attributes_in(launch, "thread_extent") if "thread" in str(b.node.thread_tag))
    return sorted(bindings, key=lambda binding: str(binding.node.thread_tag), reverse=True)


def defined_in(node: Any) -> list[ir.Var]:
    """The variables and buffers that its loops, bindings and declarations define."""
    found = nodes_in(node, tirx.For, tirx.Bind, tirx.Let, tirx.AllocBuffer, tirx.DeclBuffer)
    return [getattr(d, next(f for f in ("loop_var", "var", "buffer") if hasattr(d, f))) for d in found]


def allocated_in(stmt: tirx.Stmt) -> list[ir.Var]:
    return [allocation.buffer for allocation in nodes_in(stmt, tirx.AllocBuffer)]


def bytes_of(buffer: Any) -> float:
    """The size of a buffer of constant shape, and infinity for anything else."""
    if not tirx.is_buffer_var(buffer) or not all(isinstance(n, tirx.IntImm) for n in buffer.shape):
        return math.inf
    return int(math.prod(map(int, buffer.shape)) * buffer.dtype.itemsize)
