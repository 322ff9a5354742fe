"""Special registers: a thread's place in its warp and block, and the time.

Time has no relation to a GPU's. It passes when it is read, and ever faster in a loop that keeps reading it,
so that a wait with a limit ends soon, but not before the other threads have had their turns.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir

from ..compiler import Code, Compiler, operation
from ..faults import unsupported
from ..threads import Threads
from ..values import Value, numpy_type

_PLACES: dict[str, Callable[[Threads], Any]] = {
    "laneid": lambda threads: threads.lane,
    "lanemask_eq": lambda threads: 1 << threads.lane,
    "lanemask_lt": lambda threads: (1 << threads.lane) - 1,
    "lanemask_le": lambda threads: (2 << threads.lane) - 1,
    "lanemask_ge": lambda threads: -1 << threads.lane,
    "lanemask_gt": lambda threads: -2 << threads.lane,
}
_TIMERS = ("clock", "clock_hi", "clock64", "globaltimer", "globaltimer_lo", "globaltimer_hi")
_FIRST_STEP = 32


def _timer(compiler: Compiler, name: str, dtype: np.dtype[Any]) -> Code:
    number = compiler.site.number
    shift = 32 if name.endswith("_hi") else 0
    longest = 1 << (36 if shift or dtype.itemsize == 8 else 26)  # A short counter must not skip a whole lap.

    def run(threads: Threads) -> Value:
        launch = threads.launch
        reads = threads.wave.state.get("timers", {})
        step, changes = reads.get(number, (_FIRST_STEP, None))
        step = min(2 * step if changes == launch.changes else step + step // _FIRST_STEP, longest)
        earlier = {other: read for other, read in reads.items() if other < number}  # Later waits begin anew.
        threads.wave.state["timers"] = {**earlier, number: (step, launch.changes)}
        launch.time += step
        return Value(np.array([[launch.time >> shift]]).astype(dtype))

    return run


@operation("tirx.cuda.clock64")
def _clock(compiler: Compiler, call: ir.Call) -> Code:
    return _timer(compiler, "clock64", numpy_type(call.ty.dtype))


@operation("tirx.cuda.thread_rank")
def _rank(compiler: Compiler, call: ir.Call) -> Code:
    dtype = numpy_type(call.ty.dtype)
    return lambda threads: Value(threads.index.astype(dtype)[:, None])


@operation("tirx.cuda.mov_sreg")
def _special_register(compiler: Compiler, call: ir.Call) -> Code:
    name, dtype = str(call.args[1].value), numpy_type(call.ty.dtype)
    if name in _TIMERS:
        return _timer(compiler, name, dtype)
    if name not in _PLACES:
        raise unsupported(f"the register %{name}")
    return lambda threads: Value(_PLACES[name](threads).astype(dtype)[:, None])
