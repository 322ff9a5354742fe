"""Gives a schedule to the functions that have none, in TIR and within Relax's own pipeline."""

from typing import Any

import tvm
from tvm import ir, relax, s_tir, tirx
from tvm.relax.backend.cuda import pipeline as parts
from tvm.s_tir import dlight
from tvm.target import Target

from ..compute.computation import HINTS
from ..core.arch import MOST_PARAMETERS, arch_of
from ..core.decisions import DEPENDENT, SCHEDULE, SETTLED, UNCALLED
from ..core.errors import MemaccessError
from ..core.options import module_options, options_of, without_repeated_options
from ..core.records import tuned
from ..ir.depth import require_shallow, with_balanced_choices
from ..ir.nodes import (
    APART,
    IN_PLACE,
    bodies_of,
    calls_in,
    has_kernels,
    is_default_style,
    nodes_in,
    prim_funcs,
    root_annotations,
    stores_on_host,
)
from ..kernels.host_sorts import without_host_sorts
from ..kernels.scan.forms import as_running, needs_rules
from ..passes.codegen.host_memory import require_not_for_a_cpu
from ..tile.stored import is_tile_kernel
from .attention import DECLINED, with_fused_attention
from .dlight_checks import as_reshape, dlight_rules, for_dlight
from .edges import with_exact_edges
from .in_place import safe_pairs
from .kv_cache import with_our_body
from .launches import with_dependent_launches
from .operators import OPAQUE, with_our_operators
from .planning.steps import planned
from .scalars import without_scalars
from .schedules import Scheduler, Trial
from .sorts import with_keyed_sorts
from .tf32 import with_tf32_marked
from .updates import with_updates_in_place
from .workspaces import with_workspaces_allowed

_SCHEDULED = "tirx.is_scheduled"
_FUSING = -3  # The last of TVM's passes that legalise are FuseOps, FuseTIR and dlight.


def is_relax(mod: Any) -> bool:
    functions = mod.functions.values() if isinstance(mod, tvm.IRModule) else ()
    return any(isinstance(func, relax.Function) for func in functions)


def _is_open(func: tirx.PrimFunc) -> bool:
    """Whether the function is for the GPU, and not marked as scheduled."""
    on_host = "gpu" not in func.attrs["target"].keys if "target" in func.attrs else False
    is_marked = func.attrs.get(_SCHEDULED) or func.attrs.get("tirx.is_host_func")
    return not (on_host or is_marked or is_default_style(func))


def needs_schedule(func: tirx.PrimFunc) -> bool:
    return _is_open(func) and isinstance(func.body, s_tir.SBlockRealize) and not has_kernels(func.body)


def protected(mod: tvm.IRModule) -> tvm.IRModule:
    """The module with Relax's fusion turned off for functions that carry requests, which it would lose."""
    mod = mod.clone()
    for name, func in prim_funcs(mod):
        if is_tile_kernel(func) or any(key.startswith("memaccess.") for key in root_annotations(func)):
            mod[name] = func.with_attr("op_pattern", OPAQUE)
    return mod


def with_records(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The module with each function's best tuning record applied."""
    mod = mod.clone()
    for name, func in prim_funcs(mod):
        mod[name] = tuned(func, target, options_of(func, mod).records, needs_schedule(func))
    return mod


def scheduled(mod: tvm.IRModule, target: Target, in_relax: bool, trial: Trial | None = None) -> tvm.IRModule:
    """The module with a kernel for every loop that stores on the host. Relax's operators must be fused."""
    mod = mod.clone()
    called = {var.name_hint for var in nodes_in([func.body for _, func in prim_funcs(mod)], ir.GlobalVar)}
    for name, func in prim_funcs(mod):
        _require_within_limits(name, func)
        options = options_of(func, mod)
        own_target = func.attrs.get("target") or target
        if options.rules and arch_of(own_target).is_cuda:
            func = with_our_body(func, own_target, options)
        func = without_host_sorts(func) if _is_open(func) else func
        # A function that another calls may run inside a kernel.
        if is_tile_kernel(func):
            func = Scheduler(name, own_target, in_relax, True, trial).scheduled(options.attach(func))
        elif _is_open(func) and stores_on_host(func.body) and (name not in called or needs_schedule(func)):
            func = with_balanced_choices(func)
            func = as_running(func, arch_of(own_target)) if options.rules else func
            pairs = [] if APART in func.attrs or IN_PLACE in func.attrs else safe_pairs(func)
            scheduler = Scheduler(name, own_target, in_relax, options.rules or needs_rules(func), trial)
            func = scheduler.scheduled(options.attach(func))
            func = func.with_attr(IN_PLACE, pairs) if pairs else func
        if SCHEDULE in func.attrs and DECLINED in func.attrs:
            func = func.with_attr(SCHEDULE, f"{func.attrs[SCHEDULE]}\n{func.attrs[DECLINED]}")
        if (
            in_relax and SCHEDULE not in func.attrs
        ):  # The user's own kernels are launched as they were written.
            func = func.without_attr(DEPENDENT).without_attr(SETTLED).without_attr(UNCALLED)
        mod[name] = func.without_attr(DECLINED).with_attr(_SCHEDULED, True)
    return mod


def _require_within_limits(name: str, func: tirx.PrimFunc) -> None:
    require_shallow(name, func)
    if needs_schedule(func) and len(func.params) > MOST_PARAMETERS:
        raise MemaccessError(
            f"{name} has {len(func.params)} parameters, and a kernel may have {MOST_PARAMETERS}. "
            "Join or split its tensors in groups."
        )


def scheduled_as_stock(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The module as dlight schedules it, unchecked. Functions that have a schedule keep it."""
    mod = mod.clone()
    for name, func in prim_funcs(mod):
        mod[name] = func if needs_schedule(func) else func.with_attr(_SCHEDULED, True)
    with for_dlight(target):
        return dlight.ApplyDefaultSchedule(*dlight_rules(is_relax(mod)))(mod)


def fused_as_stock(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The passes of Relax's CUDA pipeline that come before dlight."""
    return _fused_by_tvm(_legalized(mod, target), target)


def _legalized(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    passes = [*parts.library_dispatch_passes(target), *parts.legalize_passes(target)[:_FUSING]]
    with target:
        return tvm.transform.Sequential(passes)(protected(mod))


def _fused_by_tvm(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    with target:
        return tvm.transform.Sequential(parts.legalize_passes(target)[_FUSING:-1])(mod)


def fused(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """A Relax module with a PrimFunc for each kernel."""
    options = module_options(mod := without_repeated_options(mod))
    for extern in nodes_in(bodies_of(mod), relax.ExternFunc):
        require_not_for_a_cpu(str(extern.global_symbol), "The module")
    if not options.rules:
        mod = _legalized(with_keyed_sorts(with_exact_edges(mod)), target)
        return with_updates_in_place(without_scalars(mod, lambda mod: _fused_by_tvm(mod, target)))
    arch = arch_of(target, options.device)
    may_use_rings = options.barriers and options.pipelines
    with target:
        mod = with_exact_edges(with_fused_attention(mod, arch, may_use_rings))
        mod = with_tf32_marked(with_keyed_sorts(with_our_operators(mod, arch)))
    mod = _legalized(mod, target)
    if any("Primitive" in func.attrs for func in mod.functions.values()):  # The user has grouped these.
        mod = relax.transform.FuseTIR()(mod)
    return with_updates_in_place(planned(mod, target))


def with_kernel_calls(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """A Relax module, fused, in which tensors are allocated and then passed to a PrimFunc for each kernel.

    Each PrimFunc gets as attributes all that it needs to know of the module, so that it can be built alone.
    """
    mod = fused(mod, target)
    with target:
        launched = with_dependent_launches(_with_views(mod, target), target, needs_schedule)
        explicit = tvm.transform.Sequential(parts.dataflow_lower_passes(target)[1:])(launched)
    views = _called(mod) - _called(explicit)
    declined = mod.get_attr(DECLINED)
    hints = dict(mod.get_attr(HINTS) or {})
    for name, func in prim_funcs(explicit):
        if "global_symbol" not in func.attrs:
            if name in views:
                del explicit[name]
                continue
            func = func.with_attr(APART, True)
        if hints and (sizes := sorted(hints.keys() & {var.name for var in nodes_in(func, ir.Var)})):
            func = func.with_attr(HINTS, {size: hints[size] for size in sizes})
        if declined and needs_schedule(func) and calls_in(func.body, "prim.exp", "tirx.exp"):  # a softmax
            func = func.with_attr(DECLINED, declined)
            declined = None
        explicit[name] = func
    return with_workspaces_allowed(explicit)


def _with_views(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Has Relax turn reshapes into views. It is shown only the bodies that it cannot mistake for one."""
    shown = mod.clone()
    for name, func in prim_funcs(mod):
        if needs_schedule(func):
            reshape = None if is_tile_kernel(func) else as_reshape(func, target)
            shown[name] = reshape or func.with_body(tirx.Evaluate(0))
    result = relax.transform.RewriteDataflowReshape()(shown)
    for name, func in prim_funcs(mod):
        result[name] = func
    return result


def _called(mod: tvm.IRModule) -> set[str]:
    return {var.name_hint for var in nodes_in(bodies_of(mod), ir.GlobalVar)}


def for_the_machine(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """A module whose calls are explicit, lowered for Relax's virtual machine."""
    with target:
        result = tvm.transform.Sequential(parts.finalize_passes(target))(mod)
    given = dict(prim_funcs(mod))
    for name, func in prim_funcs(result):
        if name not in given:
            result[name] = _in_slot_order(func)
    return result


def _in_slot_order(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Relax stores the sizes that it computes in an order that varies from run to run. None reads another."""
    stores = func.body.seq if isinstance(func.body, tirx.SeqStmt) else ()
    if not stores or not all(isinstance(store, tirx.BufferStore) for store in stores):
        return func
    return func.with_body(tirx.SeqStmt(sorted(stores, key=lambda store: int(store.indices[0]))))


def finished_as_stock(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The passes of Relax's CUDA pipeline that come after dlight."""
    with target:
        return for_the_machine(tvm.transform.Sequential(parts.dataflow_lower_passes(target))(mod), target)
