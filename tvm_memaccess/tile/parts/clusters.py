"""Combines a row's totals across the blocks of a cluster."""

from collections.abc import Sequence

from tvm import ir, tirx

from ...compute.computation import Formula
from ...compute.reducers import updated
from ...ir import ops
from ...ir.build import in_register, new_buffer, sequence, stores_at, sync_block, when


def _shared(batch: Sequence[Formula], suffix: str, size: int) -> list[ir.Var]:
    return [new_buffer(f"{f.target.source.name}_{suffix}", size, f.value.ty.dtype, "shared") for f in batch]


def reduce_over_cluster(
    batch: Sequence[Formula], totals: Sequence[ir.Var], blocks: int, is_first: ir.Expr
) -> tuple[list[ir.Var], list[tirx.Stmt]]:
    """Turns each block's totals of one row into the cluster's. Every block merges them in the same order.

    Returns the shared buffers, which must be passed to `leave_cluster`, and the statements.
    """
    shared = _shared(batch, "of_block", 1)
    sums = [total[0] for total in totals]
    stmts = [*map(tirx.AllocBuffer, shared), when(is_first, sequence(stores_at(shared, 0, sums)))]
    stmts += [ops.statement(ops.CLUSTER_ARRIVE), ops.statement(ops.CLUSTER_WAIT)]
    results = _shared(batch, "of_cluster", 1)
    merging: list[tirx.Stmt] = []
    pointers = [tirx.address_of(buffer[0]) for buffer in shared]
    loads = ([ops.call(ops.REMOTE_LOAD, at, rank) for at in pointers] for rank in range(blocks))
    terms = [[in_register("remote", load, merging) for load in each] for each in loads]
    merging += stores_at(totals, 0, terms[0])
    merging += updated(batch, sums, terms[1:])
    merging += stores_at(results, 0, sums)
    stmts += [*map(tirx.AllocBuffer, results), when(is_first, sequence(merging)), sync_block()]
    return shared, [*stmts, *stores_at(totals, 0, [result[0] for result in results])]


def leave_cluster(shared: Sequence[ir.Var]) -> tuple[tirx.Stmt, tirx.Stmt]:
    """The cluster arrive after the last reduction, and the final wait, so no block ends while it is read."""
    pointers = (tirx.address_of(buffer[0]) for buffer in shared)
    return ops.statement(ops.CLUSTER_ARRIVE), ops.statement(ops.CLUSTER_WAIT, *pointers)
