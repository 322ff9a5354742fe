"""The barrier of a thread-block cluster, and loads from another block's shared memory."""

from typing import Any

import numpy as np
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, Gate, operation
from ..faults import Site, fault, first_true
from ..happens_before import Path
from ..memory import Pointer
from ..threads import Threads, Wave
from ..values import Value, numpy_type

_ARRIVED, _READS = "cluster arrivals", "remote reads"


def _whole_clusters(threads: Threads, site: Site) -> list[int]:
    """The clusters that the threads make up, counted through the launch."""
    launch = threads.launch
    cluster = (threads.block + threads.wave.first) // launch.cluster
    if (row := first_true(np.bincount(cluster)[cluster] < launch.size * launch.cluster)) is not None:
        advice = "Every thread of every block in the cluster must reach it together."
        party = threads.party(row, "reaches it without the rest", site)
        raise fault("divergent-barrier", "a divergent cluster barrier", [party], advice)
    return list(np.unique(cluster).tolist())


def _fenced(threads: Threads, cluster: int) -> Any:
    """A view of `Order.known` for the cluster's warps, along paths through a shared-memory proxy fence."""
    order = threads.launch.order
    warps = order.warps * threads.launch.cluster
    return order.known[cluster * warps : (cluster + 1) * warps, Path.SHARED_FENCE : Path.GLOBAL_FENCE]


def note_remote(threads: Threads, at: Pointer, ranks: Any, site: Site) -> None:
    """Notes that the threads reach into the blocks of those ranks, which must not have ended by then."""
    size = threads.launch.cluster
    if (row := first_true((ranks < 0) | (ranks >= size) | (at.memory.scope != "shared"))) is not None:
        advice = f"Access shared memory, at a rank below the cluster's {size} blocks."
        party = threads.party(row, "makes it", site)
        raise fault("out-of-bounds", "an access outside the cluster", [party], advice)
    blocks = threads.block // size * size + ranks
    away = blocks != threads.block
    read = threads.actor[away], threads.launch.order.tick(site), blocks[away], at.name
    threads.wave.state.setdefault(_READS, []).append(read)


def _out_of_turn(threads: Threads, what: str, site: Site) -> Exception:
    advice = "Each thread must arrive and wait by turns."
    return fault("divergent-barrier", what, [threads.party(0, "does so", site)], advice)


@operation("tirx.memaccess.cluster_arrive")
def arrive(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.CLUSTER)
    site = compiler.site

    def run(threads: Threads) -> None:
        arrived = threads.wave.state.setdefault(_ARRIVED, {})
        for cluster in _whole_clusters(threads, site):
            if cluster in arrived:
                raise _out_of_turn(threads, "a second arrival at a cluster barrier", site)
            arrived[cluster] = threads.launch.order.tick(), _fenced(threads, cluster).max(0)

    return run


@operation("tirx.memaccess.cluster_wait")
def wait(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.CLUSTER)
    site = compiler.site

    def run(threads: Threads) -> None:
        arrived = threads.wave.state.setdefault(_ARRIVED, {})
        for cluster in _whole_clusters(threads, site):
            if cluster not in arrived:
                raise _out_of_turn(threads, "a wait at a cluster barrier with no arrival", site)
            time, fenced = arrived.pop(cluster)
            own = _fenced(threads, cluster)
            threads.launch.order.cluster_known.reshape(-1, threads.launch.cluster)[cluster] = time
            np.maximum(own, fenced, out=own)

    return run


@operation("tirx.cuda.cluster_sync")
def _sync(compiler: Compiler, call: ir.Call) -> Code:
    first, second = arrive(compiler, call), wait(compiler, call)
    return lambda threads: first(threads) or second(threads)


@operation("tirx.memaccess.remote_load")
def _remote_load(compiler: Compiler, call: ir.Call) -> Code:
    pointer, site = compiler.source(call.args[0])
    rank = compiler.value(call.args[1])
    dtype = numpy_type(call.ty.dtype)

    def run(threads: Threads) -> Value:
        at, ranks = pointer(threads), rank(threads).spread(threads.count).data[:, 0]
        note_remote(threads, at, ranks, site)
        keys = access.locate(threads, at, dtype.itemsize, site, dtype.itemsize)
        keys = access.in_block(threads, at, keys, ranks)
        access.watch(threads, at, keys, site, access.PLAIN)
        return access.fetch(threads, at, keys, site).reinterpreted(dtype)

    return run


def require_outlived(wave: Wave) -> None:
    """Raises if a block that has ended need not have waited for the others to read its shared memory."""
    launch = wave.launch
    for actors, time, blocks, name in wave.state.get(_READS, ()):
        owners: Any = ((blocks + wave.first) * launch.order.warps * 64).astype(np.int32)
        for i in launch.order.unordered(actors, np.full(len(actors), time), owners, in_shared=True)[:1]:
            reader = launch.party(actors[i], "accesses it", time)
            parties = [reader, launch.party(owners[i], "may have ended", time)]
            advice = "End the kernel with a cluster barrier, after the last access to another block."
            raise fault("race", "a block may end while its shared memory is read", parties, advice, name, 0)
