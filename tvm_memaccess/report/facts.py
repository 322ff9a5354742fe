"""What the report says of one kernel, from its final IR and from the assembler."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ..analysis.estimates.banks_and_sectors import bank_conflicts, coalescing
from ..analysis.estimates.reuse import uses_of_each_byte
from ..analysis.kernel import Access, Kernel, Kind, base_alignment
from ..analysis.reader import read_kernel
from ..core import arch
from ..core.decisions import Refusal
from ..core.policy import Policy, decode
from ..export.functions import Launch
from ..ir import ops
from ..ir.nodes import calls_in, kernels_in, loads_in, name_of, nodes_in

_REGISTER_STEP = 8  # A thread's registers are rounded up to a multiple of this.


@dataclass(frozen=True)
class GlobalAccess:
    """A group of alike accesses to a global buffer. A figure is None if it depends on data.

    Attributes:
        width: Bytes in one instruction, for each thread.
        coalescing: The sectors that a warp's bytes would fill, over those that it touches.
        uses: About how often the kernel touches each byte of the buffer.
    """

    buffer: str
    kind: str
    width: int
    coalescing: float | None
    uses: float | None
    policy: str | None
    count: int


@dataclass(frozen=True)
class SharedAccess:
    """A group of alike accesses to a shared buffer. `ways` is the degree of its bank conflict, from 1."""

    buffer: str
    kind: str
    width: int
    ways: int | None
    count: int


@dataclass(frozen=True)
class Resources:
    """What a kernel uses. `local_bytes` counts spills, and arrays that could not be kept in registers."""

    registers: int
    local_bytes: int
    shared_bytes: int
    blocks_per_sm: int | None
    occupancy: float | None
    limited_by: str | None


@dataclass(frozen=True)
class KernelFacts:
    """`arguments` are in the order of `ma.compile`'s kernel. `grid` has x, y and z, as expressions of C."""

    function: str
    name: str
    blocks: int | None
    threads: int | None
    global_accesses: tuple[GlobalAccess, ...]
    shared_accesses: tuple[SharedAccess, ...]
    resources: Resources | None
    arguments: tuple[str, ...]
    grid: tuple[str, ...]


def facts_of(
    function: str, name: str, func: tirx.PrimFunc, device: arch.Device, listing: str | None, launched: Launch
) -> KernelFacts:
    """Gathers one kernel's facts. `listing` is the whole output of nvdisasm."""
    try:
        (kernel,) = (read_kernel(func, launch) for launch in kernels_in(func.body))
    except (Refusal, ValueError):
        return KernelFacts(
            function, name, None, None, (), (), _resources(name, None, device, listing or ""), *launched
        )
    launch = kernel.launch
    marks = _marks(func)
    uses = uses_of_each_byte(kernel, device)
    in_global: Counter[tuple[Any, ...]] = Counter()
    in_shared: Counter[tuple[Any, ...]] = Counter()
    for access in kernel.accesses:
        if access.node is None:
            continue
        kind, policy = marks.get(access.node, ("load" if access.kind is Kind.READ else "store", None))
        if access.storage.is_global:
            share, times = coalescing(launch, access), uses.get(access.storage)
            figures = share and round(share, 2), times and float(f"{times:.2g}")
            in_global[access.name, kind, _width(access), *figures, policy] += 1
        elif access.storage.shared:
            in_shared[access.name, kind, _width(access), bank_conflicts(launch, access)] += 1
    of_global = tuple(GlobalAccess(*row, count) for row, count in in_global.items())  # type: ignore[call-arg]
    of_shared = tuple(SharedAccess(*row, count) for row, count in in_shared.items())  # type: ignore[call-arg]
    resources = _resources(name, kernel, device, listing or "")
    return KernelFacts(function, name, launch.blocks, launch.size, of_global, of_shared, resources, *launched)


def _width(access: Access) -> int:
    width, address = access.pattern.width, access.pattern.address
    aligned = math.gcd(width, address.divisor, base_alignment([access]), arch.MAX_ACCESS_BYTES)
    is_copy = calls_in(access.step.stmt, ops.ASYNC_COPY)  # It may have tested its alignment.
    return min(width, arch.MAX_ACCESS_BYTES) if is_copy else max(aligned, access.elements.width)


def _marks(func: tirx.PrimFunc) -> dict[ir.TensorLoad | tirx.BufferStore, tuple[str, str | None]]:
    """The kind and the policy of each load or store that has a marker."""

    def words(text: ir.StringImm) -> str | None:
        policy = decode(text.value)
        return None if policy == Policy() else repr(policy)[len("Policy(") : -1]

    found: dict[ir.TensorLoad | tirx.BufferStore, tuple[str, str | None]] = {}
    for call in calls_in(func.body, ops.LOAD, ops.ASYNC_COPY):
        mark = ("load", words(call.args[1])) if name_of(call) == ops.LOAD else ("copy", words(call.args[2]))
        found |= dict.fromkeys(loads_in(call.args[0])[-1:], mark)
    for store in nodes_in(func.body, tirx.BufferStore):
        if name_of(store.value) in (ops.STORE, ops.ASYNC_COPY):
            is_copy = name_of(store.value) == ops.ASYNC_COPY
            found[store] = ("copy", None) if is_copy else ("store", words(store.value.args[1]))
    return found


def _resources(name: str, kernel: Kernel | None, device: arch.Device, listing: str) -> Resources | None:
    def attribute(code: str) -> int | None:
        pattern = rf"{code}\s(?:(?!nvinfo).)*?index@\({re.escape(name)}\)\s+/\*\w+\*/\s+\.word\s+0x(\w+)"
        found = re.search(pattern, listing, re.S)
        return int(found[1], 16) if found else None

    if (registers := attribute("EIATTR_REGCOUNT")) is None:
        return None
    section = re.search(rf"^\.nv\.shared\.{re.escape(name)}:(.*?)^//-", listing, re.S | re.M)
    shared = sum(map(int, re.findall(r"\.zero\s+(\d+)", section[1]))) if section else 0
    if "reservedSmem" in listing:  # From sm_90 on, the section includes what the system takes.
        shared = max(shared - arch.RESERVED_SHARED_BYTES, 0)
    local = attribute("EIATTR_FRAME_SIZE") or 0
    if kernel is None:
        return Resources(registers, local, shared, None, None, None)
    shared += sum(size for storage, size in kernel.sizes.items() if storage.scope == "shared.dyn")
    threads = -(-kernel.launch.size // arch.WARP_SIZE) * arch.WARP_SIZE
    limits = {
        "threads": device.threads_per_sm // threads,
        "the number of blocks": arch.BLOCKS_PER_SM,
        "registers": arch.REGISTER_BYTES_PER_SM // (4 * threads * (registers + -registers % _REGISTER_STEP)),
        "shared memory": device.shared_bytes_per_sm // (shared + arch.RESERVED_SHARED_BYTES),
    }
    cause = min(limits, key=limits.__getitem__)
    occupancy = limits[cause] * threads / device.threads_per_sm
    return Resources(registers, local, shared, limits[cause], occupancy, cause)
