"""`ma.concurrent`: declares that others may write a buffer while a kernel reads it."""

from typing import Any

from tvm import ir, s_tir, tirx

from ..core.errors import MemaccessError
from ..ir import ops
from ..ir.requests import ConcurrentRequest
from ..script.accesses import require_scope
from .blocks import Subject


def concurrent(subject: Any, buffer: str | None = None, *, scope: str = "gpu") -> Any:
    """Declare that a global buffer may be written while the function's kernels run.

    Its loads are then relaxed, unless they ask for more, and the kernels get no `__restrict__`. In a script
    it is a statement, ``ma.concurrent(Flag)``, which holds for the whole function wherever it stands. For
    a schedule, call ``ma.concurrent(sch, "Flag")``.

    Args:
        scope: "gpu" if the writer is another block, another stream or a dependent launch; "sys" if it is
            another GPU or the host.
    """
    require_scope(scope, "ma.concurrent")
    if isinstance(subject, s_tir.Schedule) and isinstance(buffer, str):
        function = Subject(subject, None, f"concurrent on {buffer}")
        if not (found := function.find(buffer, "load")):
            raise function.lacks("load of a buffer of that name")
        _require_global(found[0])
        return function.record(ConcurrentRequest(buffer, scope))
    if not tirx.is_buffer_var(subject) or buffer is not None:
        raise MemaccessError(
            'ma.concurrent takes a buffer in a script, or a schedule and a name: (sch, "A").'
        )
    _require_global(subject)
    return ops.call(ops.CONCURRENT, subject.data, scope)


def _require_global(buffer: ir.Var) -> None:
    if buffer.scope() != "global":
        raise MemaccessError(
            f"concurrent on {buffer.name}: it is in {buffer.scope()} memory, which only its own block can "
            "write. Give the accesses that poll it a policy with an order."
        )
