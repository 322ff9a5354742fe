"""`ma.simulate`."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import ir, tirx

from .. import driver
from ..decisions import Decision
from ..errors import MemaccessError
from ..intrinsics import ops
from ..options import Options, sm_of
from ..passes.instructions import choose_instructions
from ..passes.lowering import lower
from ..passes.portability import without_hints
from ..simulator.function import Blocks, Simulator
from .program import entry_name
from .relax import run_relax


def simulate(
    mod: Any,
    target: Any,
    *args: Any,
    blocks: Blocks = None,
    stock: bool = False,
    options: Options | None = None,
) -> Any:
    """Run what `ma.compile` would build, on the CPU, and raise if any order of threads could change it.

    A fault raises `ma.SimulationError`, or its subclass `ma.RaceError`, and leaves the arrays as they were.

    Args:
        args: All the arguments, as NumPy arrays and numbers. The arrays are updated in place.
        blocks: Run only some blocks of each kernel: "corners", which is the first and the last along each
            axis of the grid, or a list of flat indices and (x, y, z) tuples. Negative ones count from the
            end. A whole launch is refused above 2**24 threads or 2**28 statements over all its threads.
        stock: Run stock TVM's lowering instead of ours: of your schedules without their hints, or dlight's.

    Returns:
        For Relax, what `main` returns, as NumPy arrays. Otherwise None.
    """
    target = driver.as_target(target)
    if not sm_of(target):
        raise MemaccessError(f"ma.simulate runs CUDA kernels, and the target is {target.kind.name}.")
    options = driver.STOCK if stock else options
    if driver.is_relax(mod):
        lowered = driver.through_relax(driver.prepare(mod, target, options), target)
        simulator = Simulator(final_form(driver.bound(lowered, target), stock)[0], blocks)
        return run_relax(lowered, entry_name(mod), simulator, args)
    functions = driver.tir_of(mod, target, options)
    Simulator(final_form(functions, stock)[0], blocks).run(entry_name(functions), args)
    return None


def final_form(functions: tvm.IRModule, stock: bool = False) -> tuple[tvm.IRModule, list[Decision]]:
    """Each kernel as it is just before it becomes text, and each host function before its API is packed."""
    hosts = {}
    decisions: list[Decision] = []

    @tvm.instrument.pass_instrument
    class KeepHosts:
        def run_before_pass(self, mod: tvm.IRModule, info: Any) -> None:
            if info.name == "tirx.MakePackedAPI":
                hosts.update({name: f for name, f in mod.functions_items() if not _is_kernel(f)})

    outer = tvm.transform.PassContext.current()
    settings = outer.opt_level, outer.required_pass, outer.disabled_pass, [KeepHosts()], dict(outer.config)
    with tvm.transform.PassContext(*settings):
        if stock:
            plain = {name: without_hints(func) for name, func in functions.functions_items()}
            for call in ops.nodes_in([func.body for func in plain.values()], ir.Call):
                name = ops.name_of(call) or ""
                if name.startswith("tirx.memaccess.") and name not in (ops.LOAD_MATRICES, ops.MULTIPLY):
                    raise MemaccessError(
                        "Stock TVM cannot lower our orders or warp intrinsics. Drop stock=True."
                    )
            mod = tirx.get_tir_pipeline("s_tir")[0](tvm.IRModule(plain, attrs=functions.attrs))
        else:
            mod, decisions = lower(functions, last=choose_instructions)
    finish = [
        tirx.transform.Filter(_is_kernel),
        tirx.transform.LowerWarpMemory(),
        tirx.transform.StmtSimplify(),
    ]
    return tvm.IRModule({**dict(tvm.transform.Sequential(finish)(mod).functions_items()), **hosts}), decisions


def _is_kernel(func: tirx.PrimFunc) -> bool:
    return "tirx.kernel_launch_params" in func.attrs
