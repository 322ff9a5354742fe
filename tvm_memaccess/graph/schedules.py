"""Tries the schedules that an unscheduled function can get, from the fastest to the safest.

They are our rules, then dlight's, then each half or each loop nest by itself, and last the plain schedule.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ..compute.computation import HINTS
from ..compute.plans import with_estimate
from ..core.arch import Feature, arch_of
from ..core.choices import choice_of
from ..core.decisions import BY_A_RULE, ESTIMATE, SCHEDULE, Refusal
from ..core.errors import MemaccessError, MemaccessWarning, describe, warn
from ..core.options import options_of
from ..ir import ops
from ..ir.build import when, with_statements
from ..ir.nodes import calls_in, has_kernels, in_place_pairs, nodes_in
from ..kernels import Rule, rules, uses_tf32, without_barriers
from ..kernels.accumulators import with_wide_sums, without_unit_reductions
from ..kernels.bundles import BUNDLE, bundle
from ..kernels.plain import plain
from ..kernels.reading import names_a_block, read_computation
from ..kernels.scatter import SCATTER, update_kernel, update_nanos
from ..passes.codegen.launches import CannotLaunch
from ..tile.lowering import lowered
from ..tile.program import Walk, mistake, of_kind
from ..tile.stored import is_tile_kernel, walks_of
from .dlight_checks import by_dlight, share_of_the_gpu
from .in_place import pairs_at_risk, same_array, unless_in_place

Trial = Callable[[tirx.PrimFunc], None]  # raises if the function cannot be built
Written = tuple[tirx.PrimFunc, list[str]]  # with its lines for the report: a reason code, and words

_FAILED = "schedule-failed"
_MANY_NESTS = 8  # Above this, a function that no one schedule takes is first cut in two.


@tvm_ffi.register_error
class Unassembled(RuntimeError):
    """The CUDA was generated, and NVRTC rejects it."""


@dataclass(frozen=True)
class Scheduler:
    """Schedules one function.

    Attributes:
        name: The function's, for messages.
        trial: If given, a schedule is used only if it passes this.
    """

    name: str
    target: Any
    in_relax: bool
    use_rules: bool
    trial: Trial | None = None

    def scheduled(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        if is_tile_kernel(func):
            return self._from_tiles(func)
        if SCATTER in func.attrs:
            return _noted(*self._scatter(func))
        if has_kernels(func.body) or not isinstance(func.body, s_tir.SBlockRealize):
            return _noted(*self._plain(func))
        return _noted(*self._first_that_works(without_unit_reductions(func)))

    def _candidates(
        self, func: tirx.PrimFunc, declined: Collection[str]
    ) -> Iterator[tuple[str, Callable[[], Written]]]:
        """`declined` fills with the rules' reasons as they are tried."""
        wide = with_wide_sums(func)
        options = options_of(func, tvm.IRModule())
        arch = arch_of(self.target, options.device)

        def fused(write: Callable[[], Written]) -> Written:
            written, notes = write()
            if pairs := pairs_at_risk(func):
                unfused, others = self._in_pieces(wide, 1)
                names = ", ".join(f"{source.name} is {output.name}" for source, output in pairs)
                note = f"in-place a call in which {names} runs unfused. Set tirx.noalias if there is none"
                return unless_in_place(written, unfused, pairs), [*notes, note, *others]
            return written, notes

        def by_rule(rule: Any) -> Written:
            is_free = arch.has(Feature.CLUSTERS) and options.barriers
            written = rule.rewritten(
                wide, self.target, may_cluster=is_free, may_use_rings=is_free and options.pipelines
            )
            notes = [f"{BY_A_RULE} written by the {rule.plan.__name__} rule"]
            if (
                arch.name == "sm_90"
                and rule.plan.__name__ != "gemv"
                and any("float" in call.ty.dtype for call in calls_in(written.body, ops.MULTIPLY))
            ):
                notes.append(
                    "needs-sm_90a it uses mma. The target sm_90a would bring TMA and wgmma, "
                    "which on large matrices are about 1.6 times as fast"
                )
            if uses_tf32(written):
                notes.append("tf32 its float32 factors are rounded to TF32, for tensor cores")
            return without_barriers(written), notes

        def by_stock() -> Written:
            written = by_dlight(wide if self.use_rules else func, self.target, self.in_relax)
            share = share_of_the_gpu(written, arch.device)
            words = f"no rule of ours takes it, and {share}: {'; '.join(declined)}"
            return written, [f"left-to-dlight {words}"] if declined else []

        if self.use_rules:
            for rule in [Rule(read_computation, bundle)] if BUNDLE in func.attrs else rules():
                yield f"the {rule.plan.__name__} rule", partial(fused, partial(by_rule, rule))
        yield "dlight", partial(fused, by_stock)
        nests = len(tirx.stmt_list(wide.body.block.body))
        if nests > _MANY_NESTS and not names_a_block(func):
            yield (
                "scheduling each half by itself",
                partial(fused, partial(self._in_pieces, wide, (nests + 1) // 2)),
            )
        if len(tirx.stmt_list(func.body.block.body)) > 1 and not names_a_block(func):
            yield "scheduling each nest by itself", partial(self._in_pieces, wide, 1)
        yield "the plain schedule", partial(self._plain, wide)

    def _first_that_works(self, func: tirx.PrimFunc) -> Written:
        failures: list[str] = []
        declined: dict[str, None] = {}
        unassembled = None
        cause: Exception | None = None
        for who, write in self._candidates(func, declined):
            try:
                written, notes = write()
                if self.trial:
                    self.trial(_noted(written, notes))
            except (Refusal, CannotLaunch) as refusal:
                if who.endswith("rule"):
                    declined[str(refusal)] = None
                else:
                    if who == "dlight" and declined:
                        failures.append(f"left-to-dlight no rule of ours takes it: {'; '.join(declined)}")
                    failures.append(f"not-dlight {who} is not used: {refusal}")
                cause = refusal
            except (MemaccessError, MemaccessWarning):
                raise
            except Exception as error:
                failures.append(f"{_FAILED} {who} failed, and is not used ({describe(error)})")
                if isinstance(cause := error, Unassembled):
                    unassembled = unassembled or (written, notes)
            else:
                self._warn(failures)
                return written, [*failures, *notes]
        if unassembled:  # Then the fault is not a schedule's, and the whole build reports it.
            return unassembled
        raise MemaccessError(
            f"Cannot schedule {self.name} for a GPU ({describe(cause)}). Bind its loops to threads yourself."
        ) from cause

    def _warn(self, failures: list[str]) -> None:
        """Warns if one of our own schedules crashed. A crash in dlight is only reported."""
        for code, _, words in (failure.partition(" ") for failure in failures):
            if code == _FAILED and not words.startswith("dlight"):
                warn(f"{self.name}: {words}")

    def _from_tiles(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        options = options_of(func, tvm.IRModule())
        if not (arch := arch_of(self.target, options.device)).is_cuda:
            raise MemaccessError(f"{self.name} is a kernel of ma.tile, which needs a CUDA target. Pass one.")
        line = of_kind(walks_of(func), Walk)[0].line
        try:
            written = _noted(*lowered(func, arch, options, choice_of(func)))
            if self.trial:
                self.trial(written)
        except (CannotLaunch, Refusal) as error:
            raise mistake(
                line, f"{self.name} cannot run: {error}. Use smaller tiles, or fewer stages"
            ) from None
        except ValueError as error:
            if "exceeds range of int" not in str(error):
                raise
            raise mistake(
                line, f"a signed integer in {self.name} overflows. Compute it as uint32 or int64"
            ) from None
        return written

    def _scatter(self, func: tirx.PrimFunc) -> Written:
        """A call in place has nothing to copy, and runs only the updates."""
        first, second = tirx.stmt_list(func.body.block.body)
        filled, notes = self._first_that_works(with_statements(func, [first]))
        fill = filled.body.block.body
        for source, output in in_place_pairs(func):
            fill = when(tirx.Not(same_array(func.params[source], func.params[output])), fill)
        arch = arch_of(self.target, options_of(func, tvm.IRModule()).device)
        updates = update_kernel(second, str(func.attrs[SCATTER]), arch)
        written = with_statements(func, [fill, updates], filled.body.block.alloc_buffers)
        nanos = update_nanos(second, arch, func.attrs.get(HINTS, {}))
        nanos += 0 if in_place_pairs(func) else int(filled.attrs.get(ESTIMATE, [0])[0])
        return with_estimate(written, nanos, nanos), [*notes, f"{BY_A_RULE} written by the scatter rule"]

    def _plain(self, func: tirx.PrimFunc) -> Written:
        note = "plain each loop nest is a kernel, with a thread for each independent iteration"
        return plain(func, arch_of(self.target, options_of(func, tvm.IRModule()).device)), [note]

    def _in_pieces(self, func: tirx.PrimFunc, size: int) -> Written:
        """Each run of that many nests is scheduled as a function. What they pass on is a parameter."""
        root = func.body.block
        nests = tirx.stmt_list(root.body)
        is_row = all(isinstance(nest, tirx.For | s_tir.SBlockRealize) for nest in nests)
        if not is_row or root.match_buffers or any(x.scope() != "global" for x in root.alloc_buffers):
            return self._plain(func)
        pieces = [nests[first : first + size] for first in range(0, len(nests), size)]
        uses = [set(nodes_in(piece, ir.Var)) for piece in pieces]
        users = Counter(var for used in uses for var in used)
        shared = [buffer for buffer in root.alloc_buffers if users[buffer] > 1 or size == 1]
        stmts = list(map(tirx.AllocBuffer, shared))
        own = []
        notes = [f"unfused its loop nests are scheduled {'one by one' if size == 1 else 'in groups'}"]
        for nests, used in zip(pieces, uses, strict=True):
            inner = [buffer for buffer in root.alloc_buffers if buffer in used and users[buffer] == 1 < size]
            body = with_statements(func, nests, inner).body
            piece = tirx.PrimFunc(
                [*func.params, *(x for x in shared if x in used)], body, func.ret_type, func.attrs
            )
            written, lines = self._first_that_works(piece)
            stmts.append(written.body.block.body)
            own += written.body.block.alloc_buffers
            notes += lines
        return with_statements(func, stmts, own), notes


def _noted(func: tirx.PrimFunc, notes: list[str]) -> tirx.PrimFunc:
    return func.with_attr(SCHEDULE, "\n".join(dict.fromkeys(notes)))
