"""What a pass knows about the function that it is rewriting, and where it records its decisions."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tvm

from ..analysis.kernel import Kernel
from ..analysis.reader import read_kernels
from ..arch import Arch, arch_of
from ..choices import Choice
from ..decisions import Decision, Lever, Refusal
from ..errors import MemaccessWarning
from ..ir.requests import PipelineRequest
from ..options import Options


@dataclass
class Context:
    """
    Attributes:
        is_automatic: `ma.compile` chose the schedule, and so must see that every kernel can launch.
        is_by_a_rule: Some kernel is a rule's, and has no barriers until the passes place them.
        stock_barriers: Why the function keeps the barriers that stock TVM gives it, if it does.
        untouched: No barrier may be added either.
        pipeline_requests: By the loop's variable, with its name in the source.
        keeps_tvm_pipelines: Why our pipelines could not replace those that TVM makes through registers.
        views_overlap: `noalias` was turned off, since some kernel's parameters overlap.
        forwarded: Names of the shared buffers that `ma.forward` was asked to remove.
        concurrent: The scope of each buffer, by name, that is written while the kernels run.
        meant_for_registers: Buffers that the source put in warp scope.
        hidden: Allocations that are out of the function while TVM compacts buffers.
    """

    name: str
    target: tvm.target.Target
    options: Options
    noalias: bool
    decisions: list[Decision]
    choice: Choice = field(default_factory=Choice)
    is_automatic: bool = False
    is_by_a_rule: bool = False
    stock_barriers: Refusal | None = None
    untouched: bool = False
    is_pipelined: bool = False
    pipeline_requests: dict[Any, tuple[str, PipelineRequest]] = field(default_factory=dict)
    keeps_tvm_pipelines: Refusal | None = None
    views_overlap: bool = False
    forwarded: set[str] = field(default_factory=set)
    concurrent: dict[str, str] = field(default_factory=dict)
    meant_for_registers: set[tvm.ir.Var] = field(default_factory=set)
    hidden: dict[tvm.ir.Var, tvm.tirx.AllocBuffer] = field(default_factory=dict)
    _read: tuple[tvm.tirx.PrimFunc, list[Kernel]] | None = field(default=None, init=False, repr=False)

    def kernels(self, func: tvm.tirx.PrimFunc) -> list[Kernel]:
        """The function's kernels, read again only if a pass has changed it."""
        if self._read is None or not self._read[0].same_as(func):
            self._read = func, read_kernels(func, self._read[1] if self._read else ())
        return self._read[1]

    @property
    def keeps_stock_barriers(self) -> bool:
        return bool(self.stock_barriers) or not self.options.barriers

    @cached_property
    def arch(self) -> Arch:
        return arch_of(self.target, self.options.device)

    def did(self, lever: Lever, subject: str, code: str, message: str) -> None:
        self.decisions.append(Decision(self.name, lever, subject, True, code, message))

    def declined(self, lever: Lever, subject: str, why: Refusal) -> None:
        self.decisions.append(Decision(self.name, lever, subject, False, why.code, why.message))

    def warn(self, lever: Lever, subject: str, why: Refusal) -> None:
        self.declined(lever, subject, why)
        warnings.warn(f"{self.name}: {subject}: {why.message}", MemaccessWarning, stacklevel=2)
