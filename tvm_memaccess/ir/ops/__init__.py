"""Our IR operations, one module for each family. Each is defined once, by an `OpDef`."""

# ruff: noqa: F401
from .accesses import DISCARD, LD, PACK, PREFETCH, ST
from .barriers import MBARRIER, PROXY_FENCE, SYNC_NAMED, SYNC_WARP
from .clusters import CLUSTER_ARRIVE, CLUSTER_WAIT, REMOTE_LOAD
from .copies import BULK_COPY, COMMIT, CP_ASYNC, PREFETCH_MAP, TENSOR_LOAD, WAIT
from .definition import TABLE, call, definition_of, emitted, operands_of, statement
from .grids import BULK_PREFETCH, GRID_TRIGGER, GRID_WAIT
from .markers import (
    ADDRESS,
    ASYNC_COPY,
    BARRIER,
    BY_HAND,
    CONCURRENT,
    LANDED,
    LOAD,
    PIN,
    STAGED,
    STORE,
    address,
    hinted,
    speed_hint,
)
from .matrices import LOAD_MATRICES, MULTIPLY, STORE_MATRICES
from .pairs import MASKED, PAIR, PAIRWISE, PERMUTE, WIDENED
from .rings import EXTRA_WARP, RING, RING_STEP, ROLE, TENSOR_COPY
from .scatters import SCATTER
from .tiles import TILE
from .warpgroups import HOLD, SET_REGISTERS, WGMMA, WGMMA_STEP
from .warps import REDUCE, SHUFFLE, WHOLE_WARP
