"""Cache hints, cp.async pipelines and minimal barriers for Apache TVM's CUDA kernels."""

from .build import environment  # noqa: F401  # It must run before TVM is imported.

# isort: split
from . import tile
from .build import pipeline as _pipeline  # noqa: F401  # It registers tir_pipeline="memaccess".
from .build.driver import compile
from .build.nvrtc import show_tvm_the_headers as _show_tvm_the_headers
from .build.relax_pipeline import relax_pass
from .core.arch import Device
from .core.decisions import Decision
from .core.errors import CheckError, MemaccessError, MemaccessWarning, RaceError, SimulationError
from .core.options import Options
from .core.policy import COHERENT, KEEP, L2_ONLY, STREAM, Policy
from .export.files import export_cuda
from .graph.residency import keep_in_l2
from .kernels import rules
from .report.compiled_model import ModelReport
from .report.explain import Report, explain
from .runtime.benchmark import Benchmark, Measurement, benchmark
from .runtime.check import check
from .runtime.simulate import simulate
from .runtime.window import l2_window
from .schedule.cache_hint import cache_hint
from .schedule.concurrent import concurrent
from .schedule.pipeline import pipeline
from .schedule.registers import forward, warp_stage
from .schedule.remap import coarsen, fold, swizzle
from .script import namespace as _namespace  # noqa: F401  # It lets printed scripts be read back.
from .script.accesses import commit, copy_async, discard, fence, load, next_stage, prefetch, store, wait
from .script.rings import copy_tensor, ring, role
from .script.warps import lane_id, shuffle, sync_warp, warp_reduce
from .torch_backend import from_torch, torch_op
from .tuning.search import Trial, builder, tune

_show_tvm_the_headers()  # A library that holds CUDA source is compiled as it is loaded.

__all__ = [
    "COHERENT",
    "KEEP",
    "L2_ONLY",
    "STREAM",
    "Benchmark",
    "CheckError",
    "Decision",
    "Device",
    "Measurement",
    "MemaccessError",
    "MemaccessWarning",
    "ModelReport",
    "Options",
    "Policy",
    "RaceError",
    "Report",
    "SimulationError",
    "Trial",
    "benchmark",
    "builder",
    "cache_hint",
    "check",
    "coarsen",
    "commit",
    "compile",
    "concurrent",
    "copy_async",
    "copy_tensor",
    "discard",
    "explain",
    "export_cuda",
    "fence",
    "fold",
    "forward",
    "from_torch",
    "keep_in_l2",
    "l2_window",
    "lane_id",
    "load",
    "next_stage",
    "pipeline",
    "prefetch",
    "relax_pass",
    "ring",
    "role",
    "rules",
    "shuffle",
    "simulate",
    "store",
    "swizzle",
    "sync_warp",
    "tile",
    "torch_op",
    "tune",
    "wait",
    "warp_reduce",
    "warp_stage",
]
