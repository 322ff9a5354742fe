"""Dependent launch. Until a thread has waited, the kernels before its own may still be running."""

from tvm import ir

from ..compiler import Code, Compiler, operation
from ..threads import Threads


def _wait(threads: Threads) -> None:
    threads.wave.has_waited[threads.ids] = True


@operation(
    "tirx.memaccess.griddepcontrol_wait", "tirx.memaccess.launch_dependents", "tirx.ptx.griddepcontrol"
)
def _griddepcontrol(compiler: Compiler, call: ir.Call) -> Code:
    words = [str(call.op.name), *(arg.value for arg in call.args if isinstance(arg, ir.StringImm))]
    return _wait if any(word.endswith("wait") for word in words) else lambda _: None
