"""The whole lowering, as one list.

TVM cannot insert a pass into its pipeline, short of running it in pieces under nested pass contexts,
which would restart the user's instruments. So its passes are named here, and a test holds them to
the order of the installed TVM.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tvm import s_tir, tirx
from tvm.backend.cuda.transforms import LowerIket
from tvm.ir.transform import Pass

from ..ir import ops
from ..ir.foreign_calls import ACTIVE_MASK, ALLREDUCE
from ..ir.nodes import ACCESS_PTR, RINGS, STORAGE_SYNC
from .cache.aliasing import drop_restrict, find_aliasing
from .cache.coherence import coherence
from .cache.hints import choose_hints
from .cache.unswitching import unswitch
from .codegen.arguments import check_arguments, distrust_arguments, find_overlaps
from .codegen.contraction import pin_contraction
from .codegen.emit import emit
from .codegen.fallbacks import apply_fallbacks
from .codegen.host_memory import keep_host_buffers
from .codegen.instructions import choose_instructions
from .codegen.launches import fit_launches, require_kernels
from .codegen.mathematics import accurate_functions, exact_narrow_types, widen_arithmetic
from .codegen.workspaces import allocate_on_streams
from .context import OBSTACLE
from .default_style.scopes import lower_scopes
from .eligibility import check_eligibility, drop_obstacles
from .fold.fold import fold_threads
from .needs import NOT_BY_A_RULE, SHARED, WARP, WHILE, WORKSPACE, Rewrite, Step, for_cuda, needing
from .pipeline.pipelines import collect_requests, pipelines
from .pipeline.replace_tvm import take_over
from .pipeline.shared_limit import opt_in, verify_room
from .pipeline.tensor import tensor_pipelines
from .remap.batch import batch_accesses
from .remap.merge import merge_blocks
from .remap.swizzle import swizzle_buffers
from .remap.unroll import unroll_loads
from .remap.widen import widen
from .requests import attach_requests
from .sync.barriers import mark_barriers, place_barriers
from .sync.dependent_launch import launch_dependently
from .sync.extra_warp import add_extra_warps
from .sync.residency import report_waits
from .sync.rings import lower_rings
from .walks.walks import spread_walks
from .warp.broadcasts import broadcasts
from .warp.forward_copies import forward_copies
from .warp.masks import exact_masks
from .warp.reductions import reductions
from .warp.shuffles import shuffles
from .warp.warp_buffers import share_warp_buffers
from .warp.warp_stage import warp_stages
from .workarounds.bfloat16_rounding import round_bfloat16
from .workarounds.bool_vectors import unroll_bool_loops
from .workarounds.bound_loads import enclose_bound_loads, release_bound_loads
from .workarounds.compaction import pin_sizes, unpin_sizes
from .workarounds.early_reuse import release_copy_targets, reserve_copy_targets
from .workarounds.early_uses import spell_out_in_lets
from .workarounds.empty_shared import drop_empty_shared
from .workarounds.float_identities import block_float_identities
from .workarounds.fp8_conversions import convert_fp8
from .workarounds.hoisted_offsets import restore_offsets
from .workarounds.identifiers import identifiers, name_kernels, restore_name
from .workarounds.literals import exact_doubles, fold_literal_bits, widen_infinities
from .workarounds.long_loops import hide_long_extents
from .workarounds.lost_predicates import guard_write_backs
from .workarounds.narrow_binds import bfloat16_in_registers
from .workarounds.pointer_types import retype_pointers
from .workarounds.reversed_indices import hide_reversed, reveal
from .workarounds.stale_reads import reread
from .workarounds.unsigned_binds import inline_unsigned
from .workarounds.workspace_reuse import release_workspaces, reserve_viewed_workspaces
from .workarounds.wrapping_casts import hide_wrapping_casts

_BARRIERS = STORAGE_SYNC, ops.BARRIER, "tirx.cuda.cta_sync", "tirx.cuda.warp_sync"


def steps(config: Mapping[str, Any]) -> list[Pass | Step]:
    """The passes in order, for the `config` of the current PassContext."""
    s = s_tir.transform
    t = tirx.transform

    def when(key: str, make: Callable[[], Pass], setting: bool = True) -> list[Pass]:
        return [make()] if bool(config.get(key, False)) == setting else []

    order: list[Pass | Step | Rewrite] = [
        lower_scopes,
        for_cuda(require_kernels),
        find_overlaps,
        for_cuda(block_float_identities),
        for_cuda(hide_wrapping_casts, NOT_BY_A_RULE),
        s.CanonicalizeLoop(),
        s.LowerCrossThreadReduction(),
        for_cuda(guard_write_backs, NOT_BY_A_RULE),
        s.LowerInitBlock(),
        take_over,
        attach_requests,
        coherence,
        s.PlanAndUpdateBufferAllocationLocation(),
        s.ConvertBlocksToOpaque(),
        s.LiftThreadBinding(),
        s.ManifestSharedMemoryLocalStage(),
        pin_sizes,
        s.CompactBufferAllocation(),
        unpin_sizes,
        apply_fallbacks,
        s.LowerAutoCopy(),
        s.UnifyThreadBinding(),
        s.LowerMatchBuffer(),
        s.StmtSimplify(),
        s.InjectPermutedLayout(),
        s.AnnotateIrregularLoop(),
        s.InjectSoftwarePipeline(),
        s.TransformMmaBufferLayout(),
        s.LowerOpaqueBlock(),
        tensor_pipelines,
        for_cuda(lower_rings, ops.RING, ops.RING_STEP, ops.ROLE, ops.TENSOR_COPY),
        for_cuda(hide_reversed),
        t.FlattenBuffer(),
        for_cuda(reveal),
        for_cuda(bfloat16_in_registers),
        for_cuda(round_bfloat16),
        t.BF16ComputeLegalize(),
        t.NarrowDataType(32),
        s.LoopPartition(),
        for_cuda(unroll_bool_loops),
        t.VectorizeLoop(not config.get("tirx.disable_vectorize", False)),
        s.InjectVirtualThread(),
        s.InjectDoubleBuffer(),
        # Here vectors are formed, loops are not yet unrolled, and no buffers share storage.
        collect_requests,
        forward_copies,
        needing(check_eligibility, NOT_BY_A_RULE, SHARED, WARP, ALLREDUCE, WHILE, *_BARRIERS),
        needing(share_warp_buffers, WARP),
        needing(exact_masks, ops.WHOLE_WARP),
        needing(warp_stages, ops.STAGED),
        needing(broadcasts, ALLREDUCE),
        needing(spread_walks, NOT_BY_A_RULE),
        needing(fold_threads, NOT_BY_A_RULE),
        needing(shuffles, NOT_BY_A_RULE, SHARED),
        needing(reserve_copy_targets, ops.ASYNC_COPY, OBSTACLE),
        needing(pipelines, NOT_BY_A_RULE, SHARED),
        swizzle_buffers,
        widen,
        merge_blocks,
        unroll_loads,
        for_cuda(reserve_viewed_workspaces, WORKSPACE),
        *when("tirx.disable_storage_rewrite", t.StorageRewrite, False),
        needing(release_workspaces, ops.PIN),
        for_cuda(retype_pointers, ACCESS_PTR),
        *when("tirx.use_async_copy", s.LowerAsyncDMA),
        s.HoistIfThenElse(),
        for_cuda(hide_long_extents),
        t.UnrollLoop(),
        for_cuda(reveal),
        s.RenormalizeSplitPattern(),
        t.StmtSimplify(),
        t.RemoveNoOp(),
        s.RewriteUnsafeSelect(),
        batch_accesses,
        *when("tirx.instrument_bound_checkers", s.InstrumentBoundCheckers),
        *when("tirx.s_tir.ldg32", lambda: s.InjectPTXLDG32(True)),
        *when("tirx.disable_cse_tir", t.CommonSubexprElim, False),
        spell_out_in_lets,
        for_cuda(restore_offsets),
        for_cuda(inline_unsigned),
        *when("tirx.instrument_lwp", s.InstrumentProfileIntrinsics),
        convert_fp8,
        t.FP8ComputeLegalize(),
        s.VerifyVTCMLimit(),
        s.LowerVtcmAlloc(),
        t.VerifyMemory(),
        t.AnnotateEntryFunc(),
        mark_barriers,  # in place of ThreadSync for "shared" and "shared.dyn"
        s.ThreadSync("warp"),
        s.InferFragment(),
        needing(reductions, ALLREDUCE),
        s.LowerThreadAllreduce(),  # for those that are left
        *when("tirx.use_async_copy", s.InjectPTXAsyncCopy),
        *when("tirx.s_tir.ldg32", s.InjectPTXLDG32),
        opt_in,
        for_cuda(enclose_bound_loads, SHARED),
        s.MergeSharedMemoryAllocations(),
        for_cuda(drop_empty_shared, SHARED),
        needing(release_bound_loads, "extern_scope"),
        needing(release_copy_targets, ops.PIN),
        verify_room,
        for_cuda(report_waits, WHILE),
        for_cuda(find_aliasing),
        choose_hints,
        needing(place_barriers, SHARED, ACTIVE_MASK, ops.LANDED, *_BARRIERS),
        unswitch,
        launch_dependently,
        needing(add_extra_warps, RINGS),
        needing(drop_obstacles, OBSTACLE, ops.BY_HAND),
        for_cuda(fit_launches),
        for_cuda(keep_host_buffers),
        for_cuda(check_arguments),
        name_kernels,
        t.SplitHostDevice(),
        LowerIket(),  # of the default style's pipeline alone
        restore_name,
        for_cuda(drop_restrict),
        t.MakePackedAPI(),
        for_cuda(distrust_arguments),
        t.FP8StorageLegalize(),
        t.BF16StorageLegalize(),
        choose_instructions,
        for_cuda(allocate_on_streams),
        widen_arithmetic,
        exact_narrow_types,
        *([] if config.get("tirx.enable_fast_math") else [accurate_functions]),
        for_cuda(pin_contraction),
        for_cuda(fold_literal_bits),
        for_cuda(widen_infinities),
        for_cuda(exact_doubles),
        emit,
        for_cuda(reread),
        for_cuda(identifiers),
    ]
    return [step if isinstance(step, Pass | Step) else Step(step) for step in order]
