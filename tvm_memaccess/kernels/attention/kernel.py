"""Chooses the kernels for an attention. These are heuristics: they never decide whether code is right."""

import contextlib

import tvm
from tvm import ir, tirx

from ...compute.computation import has_vectors, may_be_at_most, power_of_two, unsuited
from ...core.arch import MAX_ACCESS_BYTES, MAX_CLUSTER, WARP_SIZE, Arch, Feature
from ...core.decisions import Refusal
from ...ir.build import first_of, sequence, when
from ...ir.nodes import HALVES, constant
from ...tile.parts.panels import WGMMA_ROWS
from ...tile.planning.roles import for_any_work
from ...tile.program import Settings
from .loop import Tiling, attention_kernel
from .parts import MOST_SPLITS, InCluster, InWorkspace
from .problem import Attention
from .scores import route_of

MOST_WIDTH = 256
_MOST_TF32_WIDTH = 128  # Wider queries and outputs would not fit in registers.
_GROUPS = 2  # the warpgroups that attend by wgmma
_FMA_ELEMENTS = 8192  # of a block's output, without tensor cores
_FEW_ROWS = 16  # One warp takes them all.
_WARPS_ON_AN_SM, _LEAST_KEYS = 8, 32  # that splitting aims at, and leaves to each block
_SHORT_STEPS = 64  # for each SM, up to which a cluster pays
_WARP_ELEMENTS = 2048  # of the keys in one step of a split kernel, for each warp


def attention(problem: Attention, arch: Arch, may_use_rings: bool) -> tirx.Stmt:
    """The kernels, without barriers of their own. Raises Refusal if there are none for its type or widths."""
    has_kernel = problem.dtype in (*HALVES, "float32") and not arch.emulates(problem.dtype)
    if max(problem.widths) > MOST_WIDTH or not has_kernel:
        cause = f"its heads are wider than {MOST_WIDTH}, or the target has no kernel for {problem.dtype}"
        raise unsuited(cause)
    widths = [power_of_two(max(n, 32)) for n in problem.widths]
    width = max(widths)
    suits_mma = arch.has(Feature.MMA) and not any(n % 8 for n in problem.widths)
    if problem.dtype == "float32" and problem.may_use_tf32 and suits_mma and width <= _MOST_TF32_WIDTH:
        warps = min(power_of_two(-(-(constant(problem.queries * problem.group) or 64) // 16)), 4)
        return attention_kernel(problem, _by_mma(problem, warps, 32, 2), arch)
    if problem.dtype not in HALVES or not suits_mma:
        return attention_kernel(problem, _by_fma(problem, arch, widths), arch)
    rows = problem.queries * problem.group
    arms = []
    if not problem.ragged and may_be_at_most(rows, _FEW_ROWS):
        arms.append(
            (constant(rows) is not None or rows <= _FEW_ROWS, _few(problem, arch, width, may_use_rings))
        )
    if problem.ragged or (constant(rows) or _FEW_ROWS + 1) > _FEW_ROWS:
        arms.append((True, _whole(problem, arch, width, may_use_rings)))
    return first_of(arms)


def _whole(problem: Attention, arch: Arch, width: int, may_use_rings: bool) -> tirx.Stmt:
    rows = constant(problem.queries * problem.group)
    operands = problem.q, problem.k, problem.v
    if rows and rows <= 64 and not problem.ragged:
        return _split(problem, arch, width, power_of_two(rows) // 16)
    are_loads = all(isinstance(x, ir.TensorLoad) and has_vectors(x, problem.axes.column, 8) for x in operands)
    if may_use_rings and arch.has(Feature.WGMMA) and are_loads:
        with contextlib.suppress(Refusal):
            return attention_kernel(problem, _by_wgmma(problem), arch)
    depth = 64 if width <= 128 and isinstance(problem.k, ir.TensorLoad) else 32
    return attention_kernel(problem, _by_mma(problem, 4, depth, 2), arch)


def _by_mma(problem: Attention, warps: int, depth: int, stages: int) -> Tiling:
    is_tf32 = problem.dtype == "float32"
    settings = Settings((warps, 1), stages, by_tf32=is_tf32)
    return Tiling(16 * warps, depth, problem.group, (8 if is_tf32 else 16, 16), settings)


def _by_wgmma(problem: Attention) -> Tiling:
    axes = problem.axes
    queries, keys = {axes.query: problem.queries}, {axes.key: problem.keys}
    key_columns, value_columns = ({axes.column: tirx.const(n, problem.index)} for n in problem.widths)
    sides = (queries, key_columns), (keys, key_columns), (keys, value_columns)
    routes = tuple(
        route_of(problem, *each) for each in zip((problem.q, problem.k, problem.v), sides, strict=True)
    )
    roles = for_any_work(_GROUPS, all(routes) and problem.index == "int32")
    settings = Settings(4 * _GROUPS, roles=roles, alternates=True)
    depth = 128 if max(problem.widths) <= 128 else 64
    return Tiling(_GROUPS * WGMMA_ROWS, depth, 1 if routes[0] else problem.group, (16, 8), settings, routes)


def _by_fma(problem: Attention, arch: Arch, widths: list[int]) -> Tiling:
    """The most rows that fit and still fill the GPU."""
    size = problem.dtype.itemsize
    for rows in (64, 32, 16):
        padded = widths[0] * size + MAX_ACCESS_BYTES
        room = (
            (rows + WARP_SIZE) * padded
            + WARP_SIZE * widths[1] * size
            + rows * (4 * WARP_SIZE + MAX_ACCESS_BYTES)
        )
        tiles = constant(problem.tiles(rows, problem.group)) or arch.device.sm_count
        is_full = tiles >= arch.device.sm_count and not may_be_at_most(
            problem.queries * problem.group, rows // 2
        )
        if room <= arch.opt_in_shared and (rows == 16 or (is_full and rows * max(widths) <= _FMA_ELEMENTS)):
            settings = Settings((4, 1), 2, by_fma=True)
            return Tiling(rows, WARP_SIZE, problem.group, (4, 32 if problem.widths[1] > 16 else 8), settings)
    raise unsuited("its tiles do not fit in shared memory")


def _few(problem: Attention, arch: Arch, width: int, may_cluster: bool) -> tirx.Stmt:
    """A cluster saves a launch and a workspace. That counts unless there are so many keys that it is long."""
    if not may_cluster or not arch.has(Feature.CLUSTERS):
        return _split(problem, arch, width, 1)
    tiles = problem.sequences * (problem.heads // problem.group)
    steps = tiles.astype("int64") * problem.usual_keys // (_WARP_ELEMENTS // width)
    is_short = tirx.any(
        tiles * MAX_CLUSTER <= arch.device.sm_count,
        tirx.all(tiles <= arch.device.sm_count, steps <= arch.device.sm_count * _SHORT_STEPS),
    )
    if constant(is_short) is not None:
        return _in_clusters(problem, arch, width) if is_short else _split(problem, arch, width, 1)
    return first_of([(is_short, _in_clusters(problem, arch, width)), (True, _split(problem, arch, width, 1))])


def _in_clusters(problem: Attention, arch: Arch, width: int) -> tirx.Stmt:
    """Warps split the keys until they fill the GPU. Those of a tile form a cluster, and merge their parts."""
    import os

    warps, stages, per_sm, each = map(int, os.environ.get("MA_AC", "8,3,16,1024").split(","))
    tiling = _by_mma(problem, 1, min(max(each // width, 16), 32), stages)
    while warps * stages * tiling.depth * 2 * width * 2 > (200 << 10 if per_sm == warps else 100 << 10):
        warps //= 2
    tiles = problem.sequences * (problem.heads // problem.group)
    room = arch.device.sm_count * max(per_sm // int(os.environ.get("MA_AC", "8")[0]), 1) // tirx.max(tiles, 1)
    room = tirx.Select(
        room < 4,
        tirx.min(room, 2),
        tirx.Select(
            room * 3 // 4 < 4, room * 0 + 2, tirx.Select(room * 3 // 4 < 8, room * 0 + 4, room * 0 + 8)
        ),
    )
    blocks = tvm.sym.Analyzer().simplify(
        tirx.max(tirx.min(room, tirx.ceildiv(problem.usual_keys, tiling.depth * warps)), 1)
    )
    count = blocks if constant(blocks) else ir.Var("blocks", problem.index)
    parts = InCluster.of(problem, count, warps, constant(problem.queries * problem.group) or _FEW_ROWS)
    kernel = parts.with_merging(attention_kernel(problem, tiling, arch, parts))
    return kernel if constant(blocks) else sequence([tirx.Bind(count, blocks), kernel])


def _split(problem: Attention, arch: Arch, width: int, warps: int) -> tirx.Stmt:
    """Blocks split the keys until they fill the GPU, and a second kernel merges their parts."""
    depth = min(max(_WARP_ELEMENTS // width * warps, 16), 32)
    tiling = _by_mma(problem, warps, depth, 3)
    tiles = problem.sequences * (problem.heads // problem.group)
    wanted = arch.device.sm_count * _WARPS_ON_AN_SM // warps
    most = tirx.min(tirx.ceildiv(problem.usual_keys, _LEAST_KEYS), MOST_SPLITS)
    splits = tirx.max(tirx.min(wanted // tirx.max(tiles, 1), most), 1)
    if constant(splits) == 1:
        return attention_kernel(problem, tiling, arch)
    rows = constant(problem.queries * problem.group) or tiling.rows
    count = splits if constant(splits) else ir.Var("splits", problem.index)
    parts = InWorkspace.of(
        problem, count, tirx.const(rows * (constant(tiles * splits) or wanted), problem.index)
    )
    stmts = [] if constant(splits) else [tirx.Bind(count, splits)]
    stmts += map(tirx.AllocBuffer, (parts.outputs, parts.sums))
    stmts.append(attention_kernel(problem, tiling, arch, parts))
    return sequence([*stmts, when(bool(constant(splits)) or count > 1, parts.merged())])
