"""What each CUDA architecture can do, and the limits that all of them share."""

import re
from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any

import tvm

from .errors import MemaccessError

_KIB, _MIB = 1 << 10, 1 << 20
WARP_SIZE, WARPGROUP = 32, 128  # threads
ALL_LANES = (1 << WARP_SIZE) - 1  # as a mask
MAX_CLUSTER = 8  # blocks
MAX_ACCESS_BYTES = 16  # of one load or store
ASYNC_BYTES = (16, 8, 4)  # of one cp.async
MOST_PARAMETERS = 4000  # of 8 bytes each, in the 32,764 that a kernel may have
MAX_GRID = {"blockIdx.x": (1 << 31) - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}
STATIC_SHARED_BYTES, RESERVED_SHARED_BYTES = 48 * _KIB, _KIB  # for each block; CUDA takes the second itself
REGISTER_BYTES_PER_SM, MOST_SHARED_BYTES_PER_SM = 256 * _KIB, 228 * _KIB
BLOCKS_PER_SM = 32


class Feature(Enum):
    """A hardware feature: a description, and the first architecture that has it."""

    CUDA = "CUDA", 1
    ORDERS = "ordered accesses", 70
    L1_PRIORITIES = "L1 priorities", 70
    L2_PREFETCH = "L2 prefetch sizes", 75
    LDMATRIX = "ldmatrix", 75
    BFLOAT16 = "bfloat16", 80
    CP_ASYNC = "cp.async", 80
    L2_POLICIES = "L2 policies", 80
    MMA = "mma.m16n8k16", 80
    REDUX = "redux.sync", 80
    FP8 = "fp8", 89
    BULK_COPY = "bulk copies", 90
    CLUSTERS = "clusters", 90
    VECTOR_ATOMICS = "atomics on vectors", 90
    WGMMA = "wgmma", 90  # on sm_90a alone

    def __init__(self, _: str, first: int) -> None:
        self.first = first


@dataclass(frozen=True, kw_only=True)
class Device:
    """The card to choose defaults for. It changes how fast a kernel is, never whether it is right.

    Attributes:
        bandwidth: The GB/s that a copy reaches, with its loads and its stores counted.
    """

    sm_count: int
    l2_bytes: int
    shared_bytes_per_sm: int
    threads_per_sm: int = 2048
    bandwidth: int = 3000

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or value <= 0:
                raise MemaccessError(f"Device({name}={value!r}): {name} must be a positive integer.")

    @property
    def busy_threads(self) -> int:
        """How many threads keep the whole GPU busy: half of those that it holds."""
        return self.sm_count * self.threads_per_sm // 2

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """How many blocks of that size run at once, unless their registers allow fewer."""
        by_threads = self.threads_per_sm // (threads + -threads % WARP_SIZE)
        by_memory = self.shared_bytes_per_sm // (shared_bytes + RESERVED_SHARED_BYTES)
        return self.sm_count * max(min(by_threads, by_memory, BLOCKS_PER_SM), 1)


@dataclass(frozen=True)
class Arch:
    """A target's architecture. `sm` is 90 for both sm_90 and sm_90a, and 0 if the target is not CUDA.

    Attributes:
        device: The card to choose defaults for.
        portable_shared: The shared memory that a block may opt in to on every card that runs this code.
            Code for sm_80 also runs on sm_86, which has less.
        most_shared: The same on the architecture's largest card.
        static_shared: What a block may use without opting in. A target can lower this, and `threads`.
    """

    sm: int
    device: Device
    portable_shared: int
    most_shared: int
    static_shared: int = STATIC_SHARED_BYTES
    threads: int = 1024
    name: str = ""

    @property
    def is_cuda(self) -> bool:
        return self.has(Feature.CUDA)

    def has(self, feature: Feature) -> bool:
        return self.name == "sm_90a" if feature is Feature.WGMMA else self.sm >= feature.first

    def emulates(self, dtype: Any) -> bool:
        """Whether TVM computes this type in a wider one here, and widens its shared buffers too."""
        kinds = {"float8": Feature.FP8, "bfloat16": Feature.BFLOAT16}
        return self.is_cuda and any(dtype.startswith(kind) and not self.has(f) for kind, f in kinds.items())

    @property
    def power_of_two_threads(self) -> int:
        """The largest block size that is a power of two."""
        return 1 << self.threads.bit_length() - 1

    @property
    def opt_in_shared(self) -> int:
        """The shared memory that our kernels may use. A target that lowers `static_shared` caps this too."""
        if self.static_shared < STATIC_SHARED_BYTES:
            return self.static_shared
        on_device = self.device.shared_bytes_per_sm - RESERVED_SHARED_BYTES
        return max(min(self.portable_shared, on_device), STATIC_SHARED_BYTES)


def _row(sm: int, sms: int, l2: int, rate: int, threads: int, shared: int, portable: int, most: int) -> Arch:
    sizes = {"l2_bytes": l2 * _MIB, "shared_bytes_per_sm": shared * _KIB, "bandwidth": rate}
    return Arch(sm, Device(sm_count=sms, threads_per_sm=threads, **sizes), portable * _KIB, most * _KIB)


# A typical card's SMs, MB of L2 and GB/s, an SM's threads and KB of shared memory, and the two opt-in limits.
_ARCHITECTURES = (
    _row(0, 40, 4, 280, 1024, 64, 48, 48),
    _row(70, 40, 4, 280, 1024, 64, 48, 96),
    _row(75, 40, 4, 280, 1024, 64, 48, 64),  # T4, which also stands in for older cards
    _row(80, 108, 40, 1750, 2048, 164, 99, 163),  # A100
    _row(86, 72, 6, 520, 1536, 100, 99, 99),  # A10
    _row(87, 72, 6, 520, 1536, 100, 99, 163),
    _row(89, 142, 96, 750, 1536, 100, 99, 99),  # L40S
    _row(90, 132, 50, 3000, 2048, 228, 227, 227),  # H100 SXM
    _row(100, 148, 126, 7000, 2048, 228, 227, 227),  # B200
    _row(110, 20, 32, 240, 1536, 228, 227, 227),  # Jetson Thor
    _row(120, 170, 96, 1560, 1536, 100, 99, 99),  # RTX 5090
)


def arch_of(target: tvm.target.Target, device: Device | None = None) -> Arch:
    """The newest known architecture that is not newer than the target, with the target's own limits."""
    attrs = target.attrs
    is_cuda = target.kind.name == "cuda"
    name = str(attrs.get("arch", "sm_50")) if is_cuda else f"a {target.kind.name} target"
    sm = int(re.sub(r"\D", "", name) or 50) if is_cuda else 0
    row = next(row for row in reversed(_ARCHITECTURES) if row.sm <= sm)
    threads = min(int(attrs.get(key, row.threads)) for key in ("max_threads_per_block", "max_num_threads"))
    shared = int(attrs.get("max_shared_memory_per_block", row.static_shared))
    limits: Any = {"threads": min(threads, row.threads), "static_shared": min(shared, row.static_shared)}
    return replace(row, sm=sm, name=name, device=device or row.device, **limits)


def as_target(target: Any) -> tvm.target.Target:
    try:
        return tvm.target.Target(target)
    except (ValueError, TypeError) as error:
        raise MemaccessError(
            f"Cannot use {target!r} as a target. Pass a tvm.target.Target, "
            'or {"kind": "cuda", "arch": "sm_90"}.'
        ) from error


def cuda_target(arch: str) -> tvm.target.Target:
    """A target for `arch` with the limits that every CUDA device meets."""
    if not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
        raise MemaccessError(f"Unknown architecture {arch!r}: write it as sm_80, sm_90 and so on.")
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": STATIC_SHARED_BYTES}
    return tvm.target.Target({"kind": "cuda", "arch": arch, "thread_warp_size": WARP_SIZE, **limits})
