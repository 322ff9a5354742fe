"""Runs the stages over a module, and registers them as `tir_pipeline="memaccess"`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import ir, tirx

from .. import toolchain
from ..choices import Choice, choice_of
from ..decisions import Decision, Refusal
from ..errors import MemaccessError, MemaccessWarning, describe
from ..ir.nodes import NOALIAS, calls_in
from ..options import options_of
from ..records import tuned
from .codegen.launches import CannotLaunch
from .context import Context
from .order import Rewrite, stages
from .pipeline.replace_tvm import Retreat

PIPELINE = "memaccess"
# The attribute of a function that `ma.compile` scheduled: lines of a reason code and words, for the report.
SCHEDULE = "memaccess.schedule"
BY_A_RULE = "scheduled"
_APPLIED = (BY_A_RULE, "plain", "unfused", "in-place")

Watch = tuple[Rewrite, Callable[[str, tirx.PrimFunc, Context], None]]  # sees each function after that stage


def lower(
    mod: tvm.IRModule, last: Rewrite | None = None, watch: Watch | None = None
) -> tuple[tvm.IRModule, list[Decision]]:
    """Lower a module whose functions have targets, up to and including the stage `last` if one is given.

    If lowering fails, the function at fault (or, if that is unknown, every function) is lowered once more
    with none of the automatic passes. An error that remains is one that stock TVM has too. A rule's kernel
    counts on those passes for its barriers, so its failure is raised, and the caller tries another schedule.
    """
    abandoned: dict[str, Exception] = {}
    retreats: dict[str, Refusal] = {}
    while True:
        run = _Run(mod, abandoned, watch)
        for name, why in retreats.items():
            run.contexts[name].keeps_tvm_pipelines = why
        try:
            return run.lower(mod, last), run.decisions
        except (MemaccessError, MemaccessWarning, CannotLaunch):
            raise
        except Retreat as retreat:
            retreats[str(run.current)] = retreat
        except Exception as error:
            suspects = [run.current] if run.current else list(run.contexts)
            suspects = [name for name in suspects if not run.contexts[name].is_by_a_rule]
            if abandoned.keys() >= set(suspects):
                raise
            abandoned = dict.fromkeys(suspects, error) | abandoned


class _Run:
    def __init__(self, mod: tvm.IRModule, abandoned: dict[str, Exception], watch: Watch | None) -> None:
        self.abandoned, self.watch = abandoned, watch
        self.decisions: list[Decision] = []
        self.contexts: dict[str, Context] = {}
        self.current: str | None = None
        for name, func in _prim_funcs(mod):
            target = func.attrs.get("target") or tvm.target.Target("llvm")
            func = tuned(func, target, options_of(func, mod).records, may_schedule=False)
            noalias = bool(func.attrs.get(NOALIAS))
            context = Context(name, target, options_of(func, mod), noalias, self.decisions, choice_of(func))
            context.is_automatic = SCHEDULE in func.attrs
            for code, _, words in (n.partition(" ") for n in str(func.attrs.get(SCHEDULE, "")).splitlines()):
                self.decisions.append(Decision(name, "schedule", "kernel", code in _APPLIED, code, words))
                context.is_by_a_rule |= code == BY_A_RULE
            if context.choice != Choice():
                context.did("compile", "kernel", "tuned", f"its tuning record chooses {context.choice}")
            if not context.arch.is_cuda or name in abandoned:
                cause = _failure(abandoned[name]) if name in abandoned else "its target is not CUDA"
                context.stock_barriers, context.untouched = Refusal("stock", cause), True
            self.contexts[name] = context

    def lower(self, mod: tvm.IRModule, last: Rewrite | None) -> tvm.IRModule:
        order = stages(tvm.transform.PassContext.current().config)
        order = order[: next((i + 1 for i, stage in enumerate(order) if stage is last), None)]
        for stock, run in itertools.groupby(order, lambda stage: isinstance(stage, ir.transform.Pass)):
            if stock:
                mod = ir.transform.Sequential(list(run))(mod)
            else:
                for rewrite in run:
                    mod = self._apply(rewrite, mod)
        if last is None and any(decision.applied for decision in self.decisions):
            # TVM finishes device code after the pipeline returns. Try that while we can still retreat.
            on_device = tirx.transform.Filter(lambda func: "gpu" in func.attrs["target"].keys)
            tirx.get_tir_pipeline("s_tir")[2]()(on_device(mod))
        for name, error in self.abandoned.items():
            self.contexts[name].warn("compile", "kernel", Refusal("internal-error", _failure(error)))
        return mod

    def _apply(self, rewrite: Rewrite, mod: tvm.IRModule) -> tvm.IRModule:
        """The rewrite runs outside the pass that instruments see, which would disguise its exceptions."""
        self._adopt_kernels(mod)
        result = mod.clone()
        for name, func in _prim_funcs(mod):
            if context := self.contexts.get(name):
                self.current = context.name
                result[mod.get_global_var(name)] = func = rewrite(func, context)
                if self.watch and self.watch[0] is rewrite:
                    self.watch[1](name, func, context)
        self.current = None
        return tvm.transform.module_pass(
            lambda *_: result, opt_level=0, name=f"{PIPELINE}.{rewrite.__name__}"
        )(mod)

    def _adopt_kernels(self, mod: tvm.IRModule) -> None:
        """A kernel that was split off shares the context of the function that launches it."""
        if all(name in self.contexts for name, _ in _prim_funcs(mod)):
            return
        for name, func in _prim_funcs(mod):
            for call in calls_in(func.body, "tirx.call_ffi_kernel") if name in self.contexts else ():
                self.contexts.setdefault(str(call.args[0].value), self.contexts[name])


def _failure(error: Exception) -> str:
    return f"tvm-memaccess failed, so it is lowered as stock TVM does ({describe(error)})"


def _prim_funcs(mod: tvm.IRModule) -> list[tuple[str, tirx.PrimFunc]]:
    return [(str(v.name_hint), func) for v, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)]


def _factory() -> tuple[Callable[[tvm.IRModule], tvm.IRModule], Callable[[], Any], Callable[[], Any]]:
    toolchain.find_headers()  # With a GPU, TVM calls NVRTC as soon as the pipeline has run.
    _, finish_host, finish_device = tirx.get_tir_pipeline("s_tir")
    return lambda mod: lower(mod)[0], finish_host, finish_device


tirx.register_tir_pipeline(PIPELINE, _factory)
