"""Thread-block clusters: their barrier, and loads from another block's shared memory."""

from tvm import ir

from ...core.arch import Feature
from ..ptx import bare, helper
from .definition import Operands, Touch, define, expression, nothing


def _arrive(_: Operands) -> ir.Expr:
    steps = "fence.release.sync_restrict::shared::cta.cluster", "barrier.cluster.arrive.relaxed"
    return helper("cluster_arrive", [], "void {}()", [f'asm volatile("{s};" ::: "memory");' for s in steps])()


def _remote_load(o: Operands) -> ir.Expr:
    lines = [
        "const T* remote;",
        'asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(own), "r"(rank));',
        "return *remote;",
    ]
    signature = "template <class T>\nT {}(const T* own, int rank)"
    return helper("load_remote", [], signature, lines)(o.pointer, o.rank, dtype=o.dtype)


# Every thread of the cluster arrives, and then waits. That orders shared memory alone, since a whole release
# would wait for global memory too. A value that was loaded from another block must have been stored by then.
CLUSTER_ARRIVE = define("cluster_arrive", needs=Feature.CLUSTERS, operands={}, touches=nothing, ptx=_arrive)
# Its operands point into the buffers that other blocks may read until then, so TVM does not reuse them.
CLUSTER_WAIT = define(
    "cluster_wait",
    needs=Feature.CLUSTERS,
    operands={},
    is_variadic=True,
    touches=nothing,
    ptx=lambda _: bare("barrier.cluster.wait"),
)
# Loads the number at the same place in the shared memory of the block that has that rank in the cluster.
REMOTE_LOAD = define(
    "remote_load",
    needs=Feature.CLUSTERS,
    operands={"pointer": expression, "rank": expression},
    touches=lambda o: [Touch("read", o.pointer, o.pointer.ty.element_type.dtype.itemsize)],
    result=lambda o: o.pointer.ty.element_type,
    ptx=_remote_load,
)
