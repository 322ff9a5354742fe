"""Gives each warp intrinsic that has no mask the mask of the lanes that exist."""

from tvm import ir, tirx

from ...analysis.kernel import Branch, Kernel, Node, Scope, Step, walk
from ...analysis.space import agreement
from ...core.arch import WARP_SIZE
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir import ops
from ...ir.build import mapped
from ...ir.nodes import calls_in, name_of, nodes_in
from ..context import Context
from ..rewrite import map_launches, warp_mask

_IN_SCRIPTS = {ops.SHUFFLE: "ma.shuffle", ops.REDUCE: "ma.warp_reduce"}


def exact_masks(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def change(launch: tirx.AttrStmt) -> tirx.Stmt:
        if not calls_in(launch, ops.WHOLE_WARP):
            return launch
        try:
            kernel = context.read(func, launch)
        except Refusal as refusal:
            raise MemaccessError(f"Cannot tell which lanes a warp has: {refusal}. Pass mask=.") from None
        for node in walk([kernel.root]):
            _require_whole_warps(kernel, node)
        exact = (ir.Call, lambda call: warp_mask(kernel.launch) if name_of(call) == ops.WHOLE_WARP else call)
        return mapped(launch, exact)

    return map_launches(func, change)


def _require_whole_warps(kernel: Kernel, node: Node) -> None:
    """Raises if threadIdx keeps some lanes from the intrinsic. The simulator checks other conditions."""
    step = node.header if isinstance(node, Branch) else node
    if not isinstance(step, Step):
        return
    launch = kernel.launch
    code = getattr(step.stmt, "condition", getattr(step.stmt, "extent", step.stmt))
    for call in filter(ops.definition_of, nodes_in(code, ir.Call)):
        if ops.WHOLE_WARP not in map(name_of, call.args):
            continue
        name = _IN_SCRIPTS.get(call.op.name, call.op.name.replace("tirx.", "T."))
        by_index = (guard for guard in step.guards if set(launch.threads).issuperset(guard.symbols))
        if any(agreement(launch, guard) < Scope.WARP for guard in by_index):
            raise MemaccessError(
                f"{name} stands under a condition that only some lanes of a warp meet. "
                "Move it out, or pass a mask of the lanes that do."
            )
        if name_of(call) == ops.REDUCE and launch.size % WARP_SIZE % int(call.args[2]):
            raise MemaccessError(
                f"{name} combines {int(call.args[2])} lanes, and the last warp of a block of {launch.size} "
                f"threads has {launch.size % WARP_SIZE}. Pass a width that divides that."
            )
