"""Spreads a dependent launch of few blocks over all SMs.

Its blocks start wherever the kernel before it leaves room, so the first free SMs would take all that they can
hold, and the others would idle. A block therefore asks for so much shared memory that an SM holds only its
share of the grid.
"""

import math

from tvm import tirx

from ...core.arch import RESERVED_SHARED_BYTES, STATIC_SHARED_BYTES, Arch
from ...ir.build import buffer_like, new_buffer, sequence, substitute
from ...ir.nodes import RINGS, allocated_in, attributes_in, bytes_of, constant, innermost
from ..pipeline.shared_limit import allocated_bytes
from ..remap.launches import replace_body

_GRANULE = 128  # bytes, in which an SM hands out shared memory


def spread_over_sms(launch: tirx.AttrStmt, arch: Arch) -> tirx.AttrStmt:
    """The launch with more dynamic shared memory, if that is needed. Its buffers must have been merged."""
    if not (size := _dynamic_bytes(launch, arch)):
        return launch
    old = next((buffer for buffer in allocated_in(launch) if buffer.scope() == "shared.dyn"), None)
    if old is not None:
        return substitute(launch, {old: buffer_like(old, [-(-size // old.dtype.itemsize)], "shared.dyn")})
    inner = innermost(launch)
    unused = tirx.AllocBuffer(new_buffer("unused", size, "uint8", "shared.dyn"))
    return replace_body(launch, inner, sequence([unused, inner.body]))


def _dynamic_bytes(launch: tirx.AttrStmt, arch: Arch) -> int | None:
    device = arch.device
    axes = {str(x.node.thread_tag): constant(x.value) or 0 for x in attributes_in(launch, "thread_extent")}
    blocks, threads = (
        math.prod(n for tag, n in axes.items() if tag.startswith(k)) for k in ("block", "thread")
    )
    share = -(-blocks // device.sm_count)
    has_clusters = any(tag.startswith("cluster") for tag in axes)
    # With more threads, its registers probably limit it to its share already.
    if (
        blocks < 2
        or share * threads > device.threads_per_sm // 2
        or has_clusters
        or attributes_in(launch, RINGS)
    ):
        return None
    static = allocated_bytes(launch, "shared")
    exact = sum(bytes_of(buffer) for buffer in allocated_in(launch) if buffer.scope() == "shared")
    total = (
        device.shared_bytes_per_sm // (share + 1) // _GRANULE * _GRANULE + _GRANULE - RESERVED_SHARED_BYTES
    )
    size = int(total - exact)
    if size + static > STATIC_SHARED_BYTES:  # TVM opts in to more only for that much dynamic memory.
        size = max(size, STATIC_SHARED_BYTES)
    room = min(device.shared_bytes_per_sm // share - RESERVED_SHARED_BYTES - _GRANULE, arch.opt_in_shared)
    return size if allocated_bytes(launch, "shared.dyn") < size <= room - static else None
