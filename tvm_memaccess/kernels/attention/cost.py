"""How long an attention's kernels take."""

from collections.abc import Mapping

from tvm import ir

from ...compute.computation import usual
from ...compute.plans import FMAS, LAUNCH_NANOS, TENSOR_FMAS, Cost, memory_nanos
from ...core.arch import Device
from ...ir.nodes import HALVES, loads_in
from .problem import Attention

_SIDE = 128  # queries and keys of a step
_SOFTMAX_WIDTH = 100  # The softmax takes as long as products of this many more columns.
_TASK_NANOS = 1200


def attention_nanos(problem: Attention, device: Device, hints: Mapping[str, int]) -> tuple[float, float]:
    """The estimate, and what its bytes and its multiply-adds need."""

    def size(n: ir.Expr) -> int:
        return usual(n, hints)

    sequences, queries, keys = map(size, (problem.sequences, problem.queries, problem.usual_keys))
    is_causal = problem.band[1] is not None and queries > 1
    width = sum(problem.widths)
    rate = TENSOR_FMAS if problem.dtype in HALVES else TENSOR_FMAS / 4 if problem.may_use_tf32 else FMAS / 2
    rows = sequences * problem.heads * queries
    moved = (rows + sequences * problem.heads // problem.group * keys) * width * problem.dtype.itemsize
    arrays = {load.source for load in loads_in(problem.score)}
    memory = memory_nanos(moved + sum(size(x.shape[0]) * x.dtype.itemsize for x in arrays), device)
    least = rows * keys * width / (2 if is_causal else 1) / (rate * device.sm_count)
    height = min(queries + -queries % 16, _SIDE)
    tasks = sequences * problem.heads * -(-queries // height)
    seen = (keys + _SIDE) / 2 if is_causal else keys + -keys % min(_SIDE, keys)
    task = height * seen * (width / rate + _SOFTMAX_WIDTH * (1 + len(arrays)) / TENSOR_FMAS)
    waves = max(tasks / device.sm_count, 1) if is_causal or height < _SIDE else -(-tasks // device.sm_count)
    latency = _TASK_NANOS * len(arrays) * -(-keys // _SIDE) + _TASK_NANOS / 2
    cost = Cost(memory=memory, products=waves * (task + _TASK_NANOS * height / _SIDE), latency=latency)
    return cost.nanos, LAUNCH_NANOS + max(memory, least)
