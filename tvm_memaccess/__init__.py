"""Cache hints, cp.async pipelines and minimal barriers for Apache TVM's CUDA kernels."""

from . import _environment  # noqa: F401  # It must run before TVM is imported.

# isort: split
from .decisions import Decision
from .driver import compile
from .errors import CheckError, MemaccessError, MemaccessWarning, RaceError, SimulationError
from .intrinsics.script import load, store
from .options import Device, Options
from .policy import KEEP, L2_ONLY, STREAM, Policy
from .report.explain import Report, explain
from .runtime.benchmark import Benchmark, Measurement, benchmark
from .runtime.check import check
from .runtime.simulate import simulate
from .schedule.cache_hint import cache_hint
from .schedule.registers import forward, warp_stage

__all__ = [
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
    "Options",
    "Policy",
    "RaceError",
    "Report",
    "SimulationError",
    "benchmark",
    "cache_hint",
    "check",
    "compile",
    "explain",
    "forward",
    "load",
    "simulate",
    "store",
    "warp_stage",
]
