"""What stock TVM builds, which reports, checks and benchmarks compare ours with."""

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ..core.arch import arch_of, as_target
from ..core.errors import MemaccessError
from ..core.options import Options, as_module
from ..graph import automatic
from ..graph.automatic import is_relax
from ..ir.nodes import is_default_style, prim_funcs
from ..passes.codegen.fallbacks import without_hints
from ..tile.stored import is_tile_kernel
from . import nvrtc
from .environment import name_frozen_modules
from .kernel import Built


def as_stock(mod: Any, target: Target, options: Options | None = None) -> tvm.IRModule:
    """The module with the user's schedules, or else dlight's, as stock TVM would hand it to the lowering."""
    name_frozen_modules()
    mod = as_module(mod, options)
    if any(is_tile_kernel(func) for _, func in prim_funcs(mod)):
        raise MemaccessError(
            "Stock TVM cannot compile a kernel of ma.tile. Use ma.compile, with a CUDA target."
        )
    on_gpu = "gpu" in target.keys
    if not is_relax(mod):
        return automatic.scheduled_as_stock(mod, target) if on_gpu else mod
    if not arch_of(target).is_cuda:
        with target:
            return (relax.get_default_pipeline(target) if on_gpu else relax.get_pipeline("default"))(mod)
    return automatic.finished_as_stock(
        automatic.scheduled_as_stock(automatic.fused_as_stock(mod, target), target), target
    )


def stock_pipeline(mod: tvm.IRModule) -> str:
    return "tirx" if any(is_default_style(func) for _, func in prim_funcs(mod)) else "s_tir"


def lowered_as_stock(functions: tvm.IRModule) -> Built:
    """What TVM's own pipeline makes of PrimFuncs that have targets, without their hints."""
    plain = {name: without_hints(func) for name, func in functions.functions_items()}
    split = []

    @tvm.instrument.pass_instrument
    class Keep:
        def run_before_pass(self, mod: tvm.IRModule, info: tvm.transform.PassInfo) -> None:
            if info.name == "tirx.MakePackedAPI":
                split.append(mod.clone())

    outer = tvm.transform.PassContext.current()
    settings = outer.opt_level, outer.required_pass, outer.disabled_pass
    with tvm.transform.PassContext(*settings, [Keep()], dict(outer.config)):
        pipeline = tirx.get_tir_pipeline(stock_pipeline(functions))[0]
        lowered = pipeline(tvm.IRModule(plain, attrs=functions.attrs))
    return Built(functions, lowered, split[0], [], {})


def compile_baseline(mod: Any, target: Any, gpu: Target | None = None) -> Any:
    """The user's schedules without their hints, or else dlight's, lowered by stock TVM."""
    target = as_target(target)
    mod = as_stock(mod, target)
    for name, func in prim_funcs(mod):
        mod[name] = without_hints(func)
    nvrtc.show_tvm_the_headers()
    with assembled_for(gpu or target):  # TVM gives NVRTC the current target's architecture, or GPU 0's.
        return tvm.compile(mod, target, relax_pipeline=None, tir_pipeline=stock_pipeline(mod))


def assembled_for(target: Target) -> Target:
    """Cubins for sm_90a run on the same cards as sm_90's, and may have over 48 KB of static shared memory.

    Stock TVM assembles for sm_90a on those cards, and some of dlight's schedules rely on that.
    """
    is_hopper = target.attrs.get("arch") == "sm_90"
    return Target({**target.export(), "arch": "sm_90a"}) if is_hopper else target
