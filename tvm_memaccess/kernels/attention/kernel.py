"""Chooses the kernels for an attention. These are heuristics: they never decide whether code is right."""

from tvm import ir, tirx

from ...core.arch import WARP_SIZE, Arch, Feature
from ...ir.build import first_of, sequence, when
from ...ir.nodes import constant
from ..computation import may_be_at_most, power_of_two, unsuited
from ..matmul.match import HALVES
from .hopper import HopperAttention
from .problem import Attention
from .results import MOST_SPLITS, Parts, has_vectors
from .staged import StagedConfig, StagedKernel

MOST_WIDTH = 256
_MOST_TF32_WIDTH = 128  # Wider queries and outputs would not fit in registers.
_FEW_ROWS = 16  # One warp takes them all.
_WARPS_ON_AN_SM, _LEAST_KEYS = 8, 32  # that splitting aims at, and leaves to each block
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
        return StagedKernel(problem, StagedConfig(warps, 16 * warps, 32, 2, by_mma=True)).kernel()
    if problem.dtype not in HALVES or not suits_mma:
        if (WARP_SIZE * (sum(widths) + 2) + 16 * width) * problem.dtype.itemsize > arch.opt_in_shared:
            raise unsuited("its tiles do not fit in shared memory")
        return StagedKernel(problem, StagedConfig(4, 16, WARP_SIZE, 2, by_mma=False)).kernel()
    rows = problem.queries * problem.group
    arms = []
    if not problem.ragged and may_be_at_most(rows, _FEW_ROWS):
        arms.append((constant(rows) is not None or rows <= _FEW_ROWS, _split(problem, arch, width, 1)))
    if problem.ragged or (constant(rows) or _FEW_ROWS + 1) > _FEW_ROWS:
        arms.append((True, _whole(problem, arch, width, may_use_rings)))
    return first_of(arms)


def _whole(problem: Attention, arch: Arch, width: int, may_use_rings: bool) -> tirx.Stmt:
    rows = constant(problem.queries * problem.group)
    operands = problem.q, problem.k, problem.v
    if rows and rows <= 64 and not problem.ragged:
        return _split(problem, arch, width, power_of_two(rows) // 16)
    if (
        may_use_rings
        and arch.has(Feature.WGMMA)
        and all(isinstance(x, ir.TensorLoad) and has_vectors(problem, x, 8) for x in operands)
        and (kernel := HopperAttention(problem, arch)).fits
    ):
        return kernel.kernel()
    depth = 64 if width <= 128 and isinstance(problem.k, ir.TensorLoad) else 32
    return StagedKernel(problem, StagedConfig(4, 64, depth, 2, by_mma=True)).kernel()


def _split(problem: Attention, arch: Arch, width: int, warps: int) -> tirx.Stmt:
    """Blocks split the keys until they fill the GPU, and a second kernel merges their parts."""
    depth = min(max(_WARP_ELEMENTS // width * warps, 16), 32)
    config = StagedConfig(warps, 16 * warps, depth, 3, by_mma=True)
    tiles = problem.sequences * (problem.heads // problem.group)
    wanted = arch.device.sm_count * _WARPS_ON_AN_SM // warps
    most = tirx.min(tirx.ceildiv(problem.usual_keys, _LEAST_KEYS), MOST_SPLITS)
    splits = tirx.max(tirx.min(wanted // tirx.max(tiles, 1), most), 1)
    if constant(splits) == 1:
        return StagedKernel(problem, config).kernel()
    rows = constant(problem.queries * problem.group) or config.rows
    count = splits if constant(splits) else ir.Var("splits", problem.index)
    parts = Parts.of(problem, count, tirx.const(rows * (constant(tiles * splits) or wanted), problem.index))
    stmts = [] if constant(splits) else [tirx.Bind(count, splits)]
    stmts += map(tirx.AllocBuffer, (parts.outputs, parts.sums))
    stmts.append(StagedKernel(problem, config, parts).kernel())
    return sequence([*stmts, when(bool(constant(splits)) or count > 1, parts.merged())])
