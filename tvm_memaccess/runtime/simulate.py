"""`ma.simulate`: lowers a module, and runs it in the simulator."""

from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

from ..build import driver
from ..build.kernel import Built, Goal, bound
from ..build.linking import joined
from ..build.stock import as_stock, lowered_as_stock
from ..core.arch import arch_of, as_target
from ..core.errors import MemaccessError
from ..core.options import Options, as_module
from ..ir import ops
from ..ir.nodes import is_kernel, nodes_in, root_annotations
from ..ir.requests import without_tripwires
from ..passes.codegen.fallbacks import without_hints
from ..simulator.function import Blocks, Simulator
from .arrays import map_arrays, overwrite, to_array
from .program import Signature, entry_name, with_entry
from .relax import run_relax


def simulate(
    mod: Any,
    target: Any,
    *args: Any,
    function: str | None = None,
    blocks: Blocks = None,
    stock: bool = False,
    options: Options | None = None,
) -> Any:
    """Run what `ma.compile` would build, on the CPU, and raise if any order of threads could change it.

    A fault raises `ma.SimulationError`, or its subclass `ma.RaceError`, and leaves the arrays as they were.

    Args:
        args: The leading arguments, as `ma.check` takes them. The arrays are updated in place, and the
            buffers after them are allocated.
        function: The one to run. By default `main`, or the module's only public function.
        blocks: Run only some blocks of each kernel: "corners", which is the first and the last along each
            axis of the grid, or a list of flat indices and (x, y, z) tuples. Negative ones count from the
            end. A whole launch is refused above 2**24 threads or 2**28 statements over all its threads.
        stock: Run stock TVM's lowering instead of ours: of your schedules without their hints, or dlight's.

    Returns:
        For Relax, the function's result. Otherwise the buffer or buffers that were allocated, or None. All
        are NumPy arrays.
    """
    target = as_target(target)
    if not arch_of(target).is_cuda:
        raise MemaccessError(f"ma.simulate runs CUDA kernels, and the target is {target.kind.name}.")

    mod = with_entry(as_module(mod, None), function)
    signature = Signature(mod)
    entry = entry_name(mod)
    given = map_arrays(lambda array: array if isinstance(array, np.ndarray) else to_array(np, array), args)
    if len(given) != len(signature.params):
        given = signature.completed(np, given)
    if stock:
        lowered = as_stock(mod, target)
        final = _stock_form(bound(lowered, target))
    else:
        lowered, builts = driver.build_for_the_machine(mod, Goal(target, is_simulated=True), options)
        final = final_form(builts)
    simulator = Simulator(final, blocks, flushes=stock)
    if signature.returns:
        return run_relax(lowered, entry, simulator, given)
    written = simulator.run(entry, given)
    for array, values in zip(args, given, strict=False):
        if array is not values and any(values is each for each in written):
            overwrite(array, values)
    outputs = given[len(args) :]
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)


def final_form(builts: list[Built]) -> tvm.IRModule:
    return joined(runnable(built.lowered, built.split) for built in builts)


def runnable(lowered: tvm.IRModule, split: tvm.IRModule) -> tvm.IRModule:
    """Each kernel as it is just before it becomes text, and each host function before its API is packed."""
    passes = tirx.transform
    finish = tvm.transform.Sequential(
        [passes.Filter(is_kernel), passes.LowerWarpMemory(), passes.StmtSimplify()]
    )
    return joined([finish(lowered), passes.Filter(lambda func: not is_kernel(func))(split)])


def _stock_form(functions: tvm.IRModule) -> tvm.IRModule:
    if any(_needs_our_passes(without_hints(func)) for func in functions.functions.values()):
        raise MemaccessError("Stock TVM lacks our orders and warp intrinsics. Drop stock=True.")
    built = lowered_as_stock(functions)
    return runnable(built.lowered, built.split)


def _needs_our_passes(func: tirx.PrimFunc) -> bool:
    notes, used = root_annotations(func), map(ops.definition_of, nodes_in(func.body, ir.Call))
    return len(without_tripwires(notes)) < len(notes) or any(op and not op.in_stock_tvm for op in used)
