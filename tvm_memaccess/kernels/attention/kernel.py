"""Chooses the kernels for an attention. These are heuristics: they never decide whether code is right."""

import contextlib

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
_STAGES = 3  # of a split kernel
_CLUSTER_WARPS, _OTHER_BYTES = 4, 4 << 10  # in a block of a cluster
_SHORT_STEPS = 16  # of a warp, up to which a cluster pays
_LAUNCH_STEPS = 1  # that take as long as a second kernel
_ALLOCATION_STEPS = 4  # likewise, if its workspace is allocated for each call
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
    """A cluster saves a launch and a workspace, but may have fewer warps, each of which takes more steps."""
    if not may_cluster or not arch.has(Feature.CLUSTERS) or _block_bytes(width) > arch.opt_in_shared:
        return _split(problem, arch, width, 1)
    steps = tirx.ceildiv(problem.usual_keys, _depth(width, 1))
    each = tirx.ceildiv(steps, _cluster(problem, arch, width) * _CLUSTER_WARPS)
    more = each - tirx.ceildiv(steps, _splits(problem, arch, 1))
    saved = _ALLOCATION_STEPS if problem.allocates else _LAUNCH_STEPS
    is_short = tirx.all(_tiles(problem) <= arch.device.sm_count, each <= _SHORT_STEPS, more <= saved)
    if constant(is_short) is None:
        return tirx.IfThenElse(is_short, _in_clusters(problem, arch, width), _split(problem, arch, width, 1))
    return _in_clusters(problem, arch, width) if constant(is_short) else _split(problem, arch, width, 1)


def _tiles(problem: Attention) -> ir.Expr:
    return tirx.max(problem.sequences * (problem.heads // problem.group), 1)


def _depth(width: int, warps: int) -> int:
    return min(max(_WARP_ELEMENTS // width * warps, 16), 32)


def _block_bytes(width: int) -> int:
    """About the shared memory of a block in a cluster: each warp's stages of 16-bit keys and values."""
    return _CLUSTER_WARPS * _STAGES * _depth(width, 1) * width * 4 + _OTHER_BYTES


def _splits(problem: Attention, arch: Arch, warps: int) -> ir.Expr:
    """The blocks of that many warps that share a tile's keys through a workspace."""
    most = tirx.min(tirx.ceildiv(problem.usual_keys, _LEAST_KEYS), MOST_SPLITS)
    return tirx.max(tirx.min(arch.device.sm_count * _WARPS_ON_AN_SM // warps // _tiles(problem), most), 1)


def _cluster(problem: Attention, arch: Arch, width: int) -> ir.Expr:
    """The blocks of a cluster. Clusters of over two cannot fill every SM, since each must lie in one GPC."""
    resident = min(_WARPS_ON_AN_SM // _CLUSTER_WARPS, arch.device.shared_bytes_per_sm // _block_bytes(width))
    room = arch.device.sm_count * resident // _tiles(problem)
    most = tirx.max(tirx.min(room, 2), tirx.min(room * 3 // 4, MAX_CLUSTER))
    return tirx.max(tirx.min(most, tirx.ceildiv(problem.usual_keys, _depth(width, 1) * _CLUSTER_WARPS)), 1)


def _in_clusters(problem: Attention, arch: Arch, width: int) -> tirx.Stmt:
    """Warps split the keys until they fill the GPU. Those of a tile form a cluster, and merge their parts."""
    tiling = _by_mma(problem, 1, _depth(width, 1), _STAGES)
    blocks = _cluster(problem, arch, width)
    count = blocks if constant(blocks) else ir.Var("blocks", problem.index)
    parts = InCluster.of(
        problem, count, _CLUSTER_WARPS, constant(problem.queries * problem.group) or _FEW_ROWS
    )
    kernel = parts.with_merging(attention_kernel(problem, tiling, arch, parts))
    return kernel if constant(blocks) else sequence([tirx.Bind(count, blocks), kernel])


def _split(problem: Attention, arch: Arch, width: int, warps: int) -> tirx.Stmt:
    """Blocks split the keys until they fill the GPU, and a second kernel merges their parts."""
    tiling = _by_mma(problem, warps, _depth(width, warps), _STAGES)
    tiles, splits = _tiles(problem), _splits(problem, arch, warps)
    wanted = arch.device.sm_count * _WARPS_ON_AN_SM // warps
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
