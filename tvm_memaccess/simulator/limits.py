"""Refuses the launches that a GPU would refuse."""

import math

from tvm import tirx

from ..core.arch import MAX_CLUSTER, MAX_GRID, STATIC_SHARED_BYTES, Feature, arch_of
from ..core.errors import MemaccessError
from ..ir.nodes import allocated_in, bytes_of
from .threads import Dim3

_GRID, _BLOCK = tuple(MAX_GRID.values()), (1024, 1024, 64)  # the most along x, y and z
_THREADS = 1024


def require_whole_clusters(name: str, kernel: tirx.PrimFunc, grid: Dim3, cluster: int) -> None:
    most = MAX_CLUSTER if cluster > 1 and arch_of(kernel.attrs["target"]).has(Feature.CLUSTERS) else 1
    if cluster > most or grid[0] % cluster:
        raise MemaccessError(
            f"CUDA cannot launch {name} with {grid} blocks in clusters of {cluster}: a cluster has at most "
            f"{most} blocks on this target, and must divide the grid."
        )


def static_shared_bytes(kernel: tirx.PrimFunc) -> int:
    sizes = (bytes_of(buffer) for buffer in allocated_in(kernel.body) if buffer.scope() == "shared")
    return sum(int(size) for size in sizes if size < math.inf)


def require_launchable(name: str, kernel: tirx.PrimFunc, grid: Dim3, shape: Dim3, dynamic: int) -> None:
    """Raises if CUDA would refuse the launch. `dynamic` is its dynamic shared memory, in bytes."""
    static = static_shared_bytes(kernel)
    # TVM opts in to more only if the dynamic part alone needs it.
    opts_in = dynamic >= STATIC_SHARED_BYTES
    most = arch_of(kernel.attrs["target"]).most_shared if opts_in else STATIC_SHARED_BYTES
    if not all(0 < n <= end for n, end in zip((*grid, *shape), (*_GRID, *_BLOCK), strict=True)):
        cause = f"a grid is at most {_GRID}, and a block at most {_BLOCK}. Move an axis to x"
    elif math.prod(shape) > _THREADS:
        cause = f"a block has at most {_THREADS} threads. Use more blocks"
    elif static > STATIC_SHARED_BYTES or static + dynamic > most:
        cause = (
            f"it has {static} bytes of static and {dynamic} of dynamic shared memory, and a block may have "
            f'{most}. Use smaller buffers, or above {STATIC_SHARED_BYTES} put them all in "shared.dyn"'
        )
    else:
        return
    raise MemaccessError(f"CUDA cannot launch {name} with {grid} blocks of {shape} threads: {cause}.")
