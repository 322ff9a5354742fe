"""For those who build with Relax's pipelines: `ma.relax_pass`, and `relax.get_pipeline("memaccess")`."""

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ..core.arch import arch_of, as_target
from ..core.decisions import is_by_a_rule
from ..core.errors import MemaccessError
from ..core.options import Options
from ..graph import automatic
from ..ir import ops
from ..ir.build import with_statements
from ..ir.nodes import prim_funcs
from ..passes.lowering import PIPELINE
from . import driver
from .kernel import Goal


def relax_pass(target: Any = None, *, options: Options | None = None) -> Any:
    """A Relax pass that legalises, fuses and schedules a module as `ma.compile` does, for your own pipeline.

    It takes the place of everything from LegalizeOps to CallTIRRewrite, and makes the kernels' workspaces
    Relax's own. Follow it with StaticPlanBlockMemory and the rest, and build with `tir_pipeline="memaccess"`.

    Args:
        target: By default the current one, when the pass runs.
    """

    @tvm.transform.module_pass(opt_level=0, name=PIPELINE)
    def run(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        return _only_for_our_lowering(driver.build(mod, Goal(_cuda_target(target)), options)[0])

    return run


@relax.register_pipeline(PIPELINE)
def _whole_pipeline(target: Any = None, options: Options | None = None) -> Any:
    finish = tvm.transform.module_pass(
        lambda mod, _: automatic.for_the_machine(mod, _cuda_target(target)), 0, "finish"
    )
    return tvm.transform.Sequential([relax_pass(target, options=options), finish])


def _cuda_target(given: Any) -> Target:
    target = Target.current() if given is None else as_target(given)
    if target is None or not arch_of(target).is_cuda:
        raise MemaccessError(
            "The memaccess pipeline needs a CUDA target. Pass target=, or run it inside `with target:`."
        )
    return target


def _only_for_our_lowering(mod: tvm.IRModule) -> tvm.IRModule:
    """A rule's kernel has no barriers yet. TVM's own lowering raises at this marker, and ours drops it."""
    mod = mod.clone()
    for name, func in prim_funcs(mod):
        if is_by_a_rule(func):
            marker = ops.statement(ops.PIN, next(filter(tirx.is_buffer_var, func.params)).data)
            root = func.body.block
            mod[name] = with_statements(func, [marker, root.body], root.alloc_buffers)
    return mod
