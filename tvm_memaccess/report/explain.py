"""`ma.explain` and the report that it returns."""

import json
import sys
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, overload

import tvm
from tvm import tirx

from ..build import driver, toolchain
from ..build.kernel import Built, Goal, bound, cuda_of
from ..build.linking import joined, kernels_of
from ..build.stock import as_stock, lowered_as_stock
from ..build.units import build_functions
from ..core.arch import Device, arch_of, as_target
from ..core.decisions import Decision, Estimate, estimate_of, refusals_of
from ..core.errors import MemaccessError
from ..core.options import Options, options_of
from ..export.functions import Function, functions_of, kernels_as_text, launches_of
from ..export.text import Text
from ..ir.nodes import calls_in, prim_funcs
from ..runtime.benchmark import Benchmark
from . import page, source, text
from .compiled_model import ModelReport, explain_compiled
from .evidence import Evidence, evidence_for
from .facts import KernelFacts, facts_of

_FORMAT = 1
_LISTS = "decisions", "estimates", "kernels", "evidence"


@dataclass(frozen=True)
class _Assembled:
    ptx: str = ""
    listing: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class _Kernel:
    owner: str  # the function that launches it
    func: tirx.PrimFunc
    device: Device


def _text_of(functions: dict[str, Function], name: str) -> Text:
    return kernels_as_text(functions[name]) if name in functions else Text()


class Report:
    """What compiling a module would do. `str(report)` is the text form, and a notebook shows the page.

    All but these three attributes takes the disassembler, which runs when it is first needed.

    Attributes:
        functions: The name of each PrimFunc.
        decisions: One for each thing done or declined, in the order of the passes.
        estimates: The time of each function that a rule wrote.
    """

    def __init__(self, mod: Any, target: Any, options: Options | None) -> None:
        self._target = target
        self._source = mod
        if arch_of(target).is_cuda:
            planned, self._builts = driver.build_for_the_machine(mod, Goal(target, keeps_split=True), options)
        else:
            planned = tvm.IRModule()
            self._builts = build_functions(
                bound(as_stock(mod, target, options), target), Goal(keeps_split=True)
            )
        self._functions = joined(built.scheduled for built in self._builts)
        self.functions = tuple(sorted(name for name, _ in prim_funcs(self._functions)))
        refusals = ((name, note) for name in self.functions for note in refusals_of(name, planned))
        self.decisions: tuple[Decision, ...] = (
            *(Decision(name, "fusion", "its operand", False, *note) for name, note in refusals),
            *(decision for built in self._builts for decision in built.decisions),
        )
        estimates = (estimate_of(name, self._functions[name]) for name in self.functions)
        self.estimates: tuple[Estimate, ...] = tuple(filter(None, estimates))
        self.architecture = str(target.attrs.get("arch", target.kind.name))
        self._listings: dict[str, Text] = {}

    def __eq__(self, other: object) -> bool:
        own = self.functions, self.decisions
        return isinstance(other, Report) and own == (other.functions, other.decisions)

    def __hash__(self) -> int:
        return hash((self.functions, self.decisions))

    @cached_property
    def _kernels(self) -> dict[str, _Kernel]:
        found = {}
        for built in self._builts:
            split = dict(prim_funcs(built.split))
            for owner, func in prim_funcs(built.scheduled):
                for launch in calls_in(split[owner].body, "tirx.call_ffi_kernel"):
                    kernel = split.get(name := str(launch.args[0].value))
                    arch = kernel and arch_of(
                        kernel.attrs["target"], options_of(func, built.scheduled).device
                    )
                    if arch and arch.is_cuda:
                        found[name] = _Kernel(owner, kernel, arch.device)
        return found

    @cached_property
    def _cuda(self) -> str:
        return cuda_of(kernels_of(self._builts)) if self._kernels else ""

    @cached_property
    def _stock(self) -> list[Built] | None:
        if not arch_of(self._target).is_cuda:
            return []
        try:
            return [lowered_as_stock(bound(as_stock(self._source, self._target), self._target))]
        except Exception:  # dlight raises errors of every kind.
            return None

    @cached_property
    def _stock_cuda(self) -> str | None:
        try:
            return None if self._stock is None else cuda_of(kernels_of(self._stock))
        except Exception:  # Stock TVM lacks our intrinsics.
            return None

    @cached_property
    def _exported(self) -> dict[str, Function]:
        return {each.name: each for each in functions_of(self._builts)} if self._kernels else {}

    @cached_property
    def _stock_exported(self) -> dict[str, Function]:
        builts = self._stock if self._stock and self._stock_cuda is not None else []
        return {each.name: each for each in functions_of(builts)}

    @cached_property
    def _assembled(self) -> _Assembled:
        try:
            if not self._kernels:
                return _Assembled()
            ptx = toolchain.to_ptx(self._cuda, self.architecture, "-lineinfo")
            cubin = toolchain.to_cubin(self._cuda, self.architecture, "-lineinfo")
            return _Assembled(ptx, toolchain.disassembled(cubin, "--print-line-info"))
        except MemaccessError as error:
            return _Assembled(problem=f"The assembler's figures are missing. {error}")

    @property
    def problem(self) -> str | None:
        """Why the assembler's figures are missing, if they are."""
        return self._assembled.problem

    @cached_property
    def kernels(self) -> tuple[KernelFacts, ...]:
        """Each kernel's accesses, bank conflicts and resources, with the same fields as in the JSON."""
        listing = self._assembled.listing
        launches = {name: each for f in self._exported.values() for name, each in launches_of(f).items()}
        return tuple(
            facts_of(k.owner, name, k.func, k.device, listing, launches[name])
            for name, k in sorted(self._kernels.items())
        )

    @cached_property
    def evidence(self) -> tuple[Evidence, ...]:
        """For each hint, pipeline and shuffle, whether the PTX and the SASS have it."""
        found = self._assembled
        owners = {name: kernel.owner for name, kernel in self._kernels.items()}
        expected = [(d, b.expected[d]) for b in self._builts for d in b.decisions if d in b.expected]
        return evidence_for(expected, owners, found.ptx, found.listing) if found.listing else ()

    @cached_property
    def barriers(self) -> dict[str, dict[str, Any]]:
        """For each function, how many of each kind stock TVM's CUDA has "before" and ours "after"."""
        counts = ((name, map(source.barriers_in, builds)) for name, builds in self._lines.items())
        has_stock = self._stock_cuda is not None
        return {name: {"before": old if has_stock else None, "after": new} for name, (old, new) in counts}

    @cached_property
    def _lines(self) -> dict[str, list[list[str]]]:
        builds = [source.kernel_sources(cuda) for cuda in (self._stock_cuda or "", self._cuda)]
        symbols = {name: str(f.attrs.get("global_symbol", name)) for name, f in prim_funcs(self._functions)}
        return {name: [source.lines_of(build, symbols[name]) for build in builds] for name in self.functions}

    def diff(self, function: str) -> list[str]:
        """The lines of a unified diff from stock TVM's kernels to ours, as `ma.export_cuda` writes both."""
        before = _text_of(self._stock_exported, function).lines
        after = self._listing(function).lines
        is_same = before == [line for line in after if not line.lstrip().startswith("//")]
        return [] if is_same else source.diff_of(before, after)

    def _listing(self, function: str) -> Text:
        if function not in self._listings:
            self._listings[function] = _text_of(self._exported, function)
        return self._listings[function]

    def to_json(self) -> str:
        lists = {key: list(map(asdict, getattr(self, key))) for key in _LISTS}
        head = {"version": _FORMAT, "architecture": self.architecture, "functions": self.functions}
        return json.dumps({**head, **lists, "barriers": self.barriers, "problem": self.problem}, indent=2)

    def to_html(self, benchmark: Benchmark | None = None) -> str:
        """One self-contained page. With what `ma.benchmark` returned, it has a bandwidth plot too."""
        return page.page(self._contents, benchmark, self.diff, self._listing)

    def _repr_html_(self) -> str:
        return str(page.fragment(self._contents, None, self.diff, self._listing))

    def __str__(self) -> str:
        return text.in_plain_text(self._contents)

    @property
    def _contents(self) -> text.Contents:
        def section(name: str) -> text.Section:
            parts: Any = self.decisions, self.kernels, self.evidence
            decisions, kernels, evidence = ([x for x in part if x.function == name] for part in parts)
            barriers = text.barrier_words(self.barriers[name])
            estimate = next((each for each in self.estimates if each.function == name), None)
            return text.Section(name, decisions, barriers, kernels, evidence, estimate)

        return text.Contents(self.architecture, list(map(section, self.functions)), self.problem)


@overload
def explain(mod: Any) -> ModelReport: ...
@overload
def explain(mod: Any, target: Any, *, options: Options | None = None) -> Report: ...
def explain(mod: Any, target: Any = None, *, options: Options | None = None) -> Report | ModelReport:
    """What `ma.compile` does to each access, barrier and loop, and why not more. It needs no GPU.

    Given only what `torch.compile(..., backend="memaccess")` returned, once that has run, it lists each graph
    with its compiles, its kernels and the operators that run in PyTorch.
    """
    if (
        target is None
        and callable(mod)
        and "torch" in sys.modules
        and not isinstance(mod, tvm.runtime.Object)
    ):
        return explain_compiled(mod)
    return Report(mod, as_target(target), options)
