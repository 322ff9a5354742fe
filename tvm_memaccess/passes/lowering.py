"""Runs the passes of `order.py` over a module."""

import itertools
from typing import NamedTuple

import tvm
from tvm import ir, tirx
from tvm.ir.transform import Pass

from ..core.arch import arch_of
from ..core.choices import Choice, choice_of
from ..core.decisions import BY_A_RULE, SCHEDULE, Decision, Refusal, is_by_a_rule, schedule_notes
from ..core.errors import MemaccessError, MemaccessWarning, describe
from ..core.options import options_of
from ..core.recursion import deep_recursion
from ..ir.nodes import calls_in, is_default_style, prim_funcs
from .cache.aliasing import drop_restrict
from .codegen.launches import CannotLaunch
from .context import Context, Mode, Retry
from .default_style.scopes import AS_WRITTEN
from .needs import Rewrite, Step, contents_of
from .order import steps

PIPELINE = "memaccess"
_APPLIED = (BY_A_RULE, "plain", "unfused", "in-place", "tf32")  # the codes of schedules that were used
ENTRY = "tirx.is_entry_func"


class Lowered(NamedTuple):
    """What `lower` returns.

    Attributes:
        split: The module just after its kernels were split off, if the lowering came that far.
        kernels: What TVM makes of the kernels for its code generator, if the lowering was whole.
        expected: For a decision, how the PTX that it should leave starts.
    """

    lowered: tvm.IRModule
    split: tvm.IRModule | None
    kernels: tvm.IRModule | None
    decisions: list[Decision]
    expected: dict[Decision, str]


def is_on_host(func: tirx.PrimFunc) -> bool:
    return "target" not in func.attrs or func.attrs["target"].kind.name in ("llvm", "c", "cuda_host")


def finished_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    """The device's functions, after the passes that TVM runs on them once a pipeline has returned."""
    kernels = {mod.get_global_var(name): func for name, func in prim_funcs(mod) if not is_on_host(func)}
    return tirx.get_tir_pipeline("s_tir")[2]()(tvm.IRModule(kernels))


@deep_recursion()
def lower(mod: tvm.IRModule, last: Rewrite | None = None) -> Lowered:
    """Lowers a module whose functions have targets, up to and including the pass `last` if one is given.

    If a pass crashes, the function at fault (or, if that is unknown, every function) is lowered once more
    in `Mode.STOCK`. An error that remains is one that stock TVM has too. A rule's kernel counts on our
    passes for its barriers, so its failure is raised, and the caller tries another schedule.
    """
    crashes: dict[str, Retry] = {}
    while True:
        run = _Run(mod, crashes)
        try:
            return run.lower(last)
        except (MemaccessError, MemaccessWarning, CannotLaunch):
            raise
        except Exception as error:
            suspects = [run.current] if run.current else list(run.contexts)
            suspects = [name for name in suspects if not run.contexts[name].by_a_rule]
            if crashes.keys() >= set(suspects):
                raise
            words = f"tvm-memaccess failed, so it is lowered as stock TVM does ({describe(error)})"
            crashes = dict.fromkeys(suspects, Retry(Mode.STOCK, Refusal("stock", words))) | crashes


class _Run:
    def __init__(self, mod: tvm.IRModule, crashes: dict[str, Retry]) -> None:
        self.source = mod
        self.crashes = crashes
        self.split: tvm.IRModule | None = None
        self.steps = steps(tvm.transform.PassContext.current().config)
        self.decisions: list[Decision] = []
        self.expected: dict[Decision, str] = {}
        self.contexts: dict[str, Context] = {}
        self.current: str | None = None
        self.contents: dict[tirx.Stmt, set[str]] = {}  # of the last body that was asked about
        self.is_watched = bool(tvm.transform.PassContext.current().instruments)
        for name, _ in prim_funcs(mod):
            self._begin(name, (crashes[name],) if name in crashes else ())

    def _begin(self, name: str, retries: tuple[Retry, ...]) -> None:
        """Gives the function a fresh context, and forgets what an earlier attempt decided for it."""
        func = self.source[name]
        target = func.attrs.get("target") or tvm.target.Target("llvm")
        if not arch_of(target).is_cuda:
            retries = (Retry(Mode.STOCK, Refusal("stock", "its target is not CUDA")),)
        notes = schedule_notes(func)
        self.decisions[:] = (decision for decision in self.decisions if decision.function != name)
        self.decisions += (Decision(name, "schedule", "kernel", c in _APPLIED, c, why) for c, why in notes)
        context = Context(
            name,
            target,
            options_of(func, self.source),
            choice_of(func),
            is_automatic=SCHEDULE in func.attrs,
            by_a_rule=is_by_a_rule(func),
            is_default_style=is_default_style(func),
            retries=retries,
            decisions=self.decisions,
            expected=self.expected,
        )
        self.contexts[name] = context
        if context.choice != Choice():
            context.did("compile", "kernel", "tuned", f"its tuning record chooses {context.choice}")

    def lower(self, last: Rewrite | None) -> Lowered:
        rewrites = [step.rewrite if isinstance(step, Step) else step for step in self.steps]
        mod = self._through(self.source, rewrites.index(last) + 1 if last else len(rewrites))
        kernels = None if last else finished_kernels(mod)  # If TVM fails there, we can still retry.
        for name, crash in self.crashes.items():
            self.contexts[name].warn("compile", "kernel", Refusal("internal-error", crash.why.message))
        return Lowered(mod, self.split, kernels, self.decisions, self.expected)

    def _through(self, mod: tvm.IRModule, end: int) -> tvm.IRModule:
        for is_tvms, run in itertools.groupby(range(end), lambda i: isinstance(self.steps[i], Pass)):
            if is_tvms:
                passes: list[Pass] = [self.steps[position] for position in run]
                if any(context.is_as_written for context in self.contexts.values()):
                    passes = [each for each in passes if each.info.name in AS_WRITTEN]
                mod = ir.transform.Sequential(passes)(mod)
                self._adopt_kernels(mod)
            else:
                for position in run:
                    mod = self._apply(position, mod)
                    if self.steps[position].rewrite is drop_restrict:
                        self.split = mod
        return mod

    def _apply(self, position: int, mod: tvm.IRModule) -> tvm.IRModule:
        """Runs one of our passes. TVM would change its exceptions, so instruments see only the result."""
        step = self.steps[position]
        rewrite = step.rewrite
        functions = [(name, func) for name, func in prim_funcs(mod) if self._is_for(step, name, func)]
        if not functions:
            return mod
        result = mod.clone()
        outer = self.current
        for name, func in functions:
            self.current = self.contexts[name].name
            try:
                result[name] = rewrite(func, self.contexts[name])
            except Retry as retry:
                result[name] = self._again(name, func, retry, position)
        self.current = outer
        if not self.is_watched:
            return result
        return tvm.transform.module_pass(lambda *_: result, 0, f"{PIPELINE}.{rewrite.__name__}")(mod)

    def _is_for(self, step: Step, name: str, func: tirx.PrimFunc) -> bool:
        context = self.contexts.get(name)
        if context is None or (step.is_for_cuda and not context.arch.is_cuda):
            return False
        if step.needs and func.body not in self.contents:
            self.contents = {func.body: contents_of(func.body, context)}
        return not step.needs or not step.needs.isdisjoint(self.contents[func.body])

    def _again(self, name: str, failed: tirx.PrimFunc, retry: Retry, position: int) -> tirx.PrimFunc:
        """Lowers one function from its source until it has caught up with the others."""
        self._begin(name, (*self.contexts[name].retries, retry))
        alone = tvm.IRModule({self.source.get_global_var(name): self.source[name]}, attrs=self.source.attrs)
        func = self._through(alone, position + 1)[name]
        return func if ENTRY in failed.attrs else func.without_attr(ENTRY)  # TVM marks a lone function.

    def _adopt_kernels(self, mod: tvm.IRModule) -> None:
        """Gives each kernel that was split off the context of the function that launches it."""
        if all(name in self.contexts for name, _ in prim_funcs(mod)):
            return
        for name, func in prim_funcs(mod):
            if name in self.contexts:
                for call in calls_in(func.body, "tirx.call_ffi_kernel"):
                    self.contexts.setdefault(str(call.args[0].value), self.contexts[name])
