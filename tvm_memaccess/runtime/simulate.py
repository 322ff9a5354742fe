"""`ma.simulate`: lowers a module, and runs it in the simulator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

from ..build import driver
from ..core.arch import arch_of
from ..core.decisions import Decision
from ..core.errors import MemaccessError
from ..core.options import Options, as_module
from ..ir import ops
from ..ir.nodes import is_kernel, nodes_in, root_annotations
from ..ir.requests import without_tripwires
from ..passes.codegen.fallbacks import without_hints
from ..passes.codegen.instructions import choose_instructions
from ..passes.lowering import PIPELINE, lower
from ..simulator.function import Blocks, Simulator
from .arrays import map_arrays, overwrite, to_array
from .program import Signature, entry_name, with_entry
from .relax import run_relax

_PACKING, _LAST = "tirx.MakePackedAPI", f"{PIPELINE}.{choose_instructions.__name__}"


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
    target = driver.as_target(target)
    if not arch_of(target).is_cuda:
        raise MemaccessError(f"ma.simulate runs CUDA kernels, and the target is {target.kind.name}.")

    def finish(lowered: tvm.IRModule) -> tuple[tvm.IRModule, tvm.IRModule]:
        return lowered, final_form(driver.bound(lowered, target), stock)[0]

    mod = with_entry(as_module(mod, None), function)
    signature, entry = Signature(mod), entry_name(mod)
    given = map_arrays(lambda array: array if isinstance(array, np.ndarray) else to_array(np, array), args)
    if len(given) != len(signature.params):
        given = signature.completed(np, given)
    build = functools.partial(driver.build, mod, target, options, finish)
    lowered, final = finish(driver.as_stock(mod, target)) if stock else build()
    simulator = Simulator(final, blocks, flushes=stock)
    if signature.returns:
        return run_relax(lowered, entry, simulator, given)
    written = simulator.run(entry, given)
    for array, values in zip(args, given, strict=False):
        if array is not values and any(values is each for each in written):
            overwrite(array, values)
    outputs = given[len(args) :]
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)


def final_form(functions: tvm.IRModule, stock: bool = False) -> tuple[tvm.IRModule, list[Decision]]:
    """Each kernel as it is just before it becomes text, and each host function before its API is packed."""
    decisions: list[Decision] = []
    with watching() as form:
        if stock:
            plain = {name: without_hints(func) for name, func in functions.functions_items()}
            if any(map(_needs_our_passes, plain.values())):
                raise MemaccessError("Stock TVM lacks our orders and warp intrinsics. Drop stock=True.")
            mod = tirx.get_tir_pipeline("s_tir")[0](tvm.IRModule(plain, attrs=functions.attrs))
        else:
            mod, decisions, _ = lower(functions, last=choose_instructions)
    return form(mod), decisions


def _needs_our_passes(func: tirx.PrimFunc) -> bool:
    notes, used = root_annotations(func), map(ops.definition_of, nodes_in(func.body, ir.Call))
    return len(without_tripwires(notes)) < len(notes) or any(op and not op.in_stock_tvm for op in used)


@contextlib.contextmanager
def watching() -> Iterator[Callable[..., tvm.IRModule]]:
    """Records the lowering inside it. It yields a function that returns the IR for the simulator."""
    seen: dict[str, tvm.IRModule] = {}

    @tvm.instrument.pass_instrument
    class Keep:
        def run_after_pass(self, mod: tvm.IRModule, info: Any) -> None:
            if info.name == _LAST:
                seen[info.name] = mod.clone()

        def run_before_pass(self, mod: tvm.IRModule, info: Any) -> None:
            if info.name == _PACKING:
                seen[info.name] = mod.clone()

    def form(mod: tvm.IRModule | None = None) -> tvm.IRModule:
        passes = tirx.transform
        finish = [passes.Filter(is_kernel), passes.LowerWarpMemory(), passes.StmtSimplify()]
        kernels = tvm.transform.Sequential(finish)(seen[_LAST] if mod is None else mod)
        hosts = {name: func for name, func in seen[_PACKING].functions_items() if not is_kernel(func)}
        return tvm.IRModule({**dict(kernels.functions_items()), **hosts})

    outer = tvm.transform.PassContext.current()
    settings = outer.opt_level, outer.required_pass, outer.disabled_pass
    with tvm.transform.PassContext(*settings, [Keep()], dict(outer.config)):
        yield form
