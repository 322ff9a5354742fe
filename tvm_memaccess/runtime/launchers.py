"""Builds the [launchers](../graph/launchers.py) of a Relax module, for a GPU or for the simulator."""

import array
import functools
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.target import Target
from tvm.tirx.build import codegen_build

from ..build import driver
from ..build.kernel import Built, Goal
from ..build.linking import joined, linked
from ..build.stock import assembled_for
from ..core.decisions import Estimate, estimate_of, refusals_of, schedule_notes
from ..core.options import Options
from ..graph.launchers import arena_function, launchers_of
from ..ir.build import mapped
from ..ir.nodes import calls_in, name_of, prim_funcs
from ..simulator.function import Simulator
from .relax import as_array
from .simulate import final_form

_CALL = "tirx.tvm_call_packed"
# Optimising a long list of calls takes seconds, for nothing.
_HOST = Target({"kind": "llvm", "opt-level": 0})


@dataclass(frozen=True)
class Kernel:
    """A PrimFunc that launchers call, with the number of those calls, and how it was scheduled.

    Attributes:
        unfused: Why it is not joined to those whose results it reads.
    """

    name: str
    calls: int
    schedule: str
    estimate: Estimate | None
    unfused: list[str]


class Launcher:
    """One function of a library. Its kernels run on TVM's current stream."""

    def __init__(self, launch: Callable[[int], None], arena_bytes: Callable[[int], int]) -> None:
        self._launch = launch
        self._arena_bytes = arena_bytes

    def arena_bytes(self, sizes: Sequence[int]) -> int:
        table = array.array("q", sizes)
        return self._arena_bytes(table.buffer_info()[0])

    def __call__(self, entries: Sequence[int]) -> None:
        table = array.array("q", entries)
        self._launch(table.buffer_info()[0])


@dataclass(frozen=True)
class Library:
    function: Callable[[str], Callable[[int], Any]]
    kernels: list[Kernel]

    def launcher(self, name: str) -> Launcher:
        return Launcher(self.function(name), self.function(arena_function(name)))


def for_a_gpu(mod: tvm.IRModule, target: Target, options: Options) -> Library:
    gpu = assembled_for(target)
    launchers, builts, kernels = _built(
        mod, Goal(target, driver.assemblable(gpu), checks_types=False), options
    )
    host = _host_module(launchers)
    host.import_module(linked(tvm.IRModule(), builts, target, gpu).mod)
    return Library(host.__getitem__, kernels)


def for_the_simulator(mod: tvm.IRModule, target: Target, options: Options) -> Library:
    """The launchers are real, and take addresses on the CPU. The simulator runs their kernels."""
    launchers, builts, kernels = _built(mod, Goal(target, is_simulated=True), options)
    simulation = _Simulation(Simulator(final_form(builts)))
    symbol = f"memaccess.simulate.{uuid.uuid4().hex}"
    tvm_ffi.register_global_func(symbol, functools.partial(_Simulation.call, weakref.proxy(simulation)))
    weakref.finalize(simulation, tvm_ffi.remove_global_func, symbol)

    def redirected(call: ir.Call) -> ir.Expr:
        return tirx.call_packed(symbol, *call.args) if name_of(call) == _CALL else call

    functions = {name: mapped(func, (ir.Call, redirected)) for name, func in prim_funcs(launchers)}
    host = _host_module(tvm.IRModule(functions))
    return Library(lambda name: functools.partial(simulation.launch, host[name]), kernels)


def _built(mod: tvm.IRModule, goal: Goal, options: Options) -> tuple[tvm.IRModule, list[Built], list[Kernel]]:
    """The module's launchers, and the functions that they call."""
    with _without_constants():
        mod, builts = driver.build(mod, goal, options)
        launchers, copiers = launchers_of(mod)
        builts += driver.build(copiers, goal, options)[1]
    return launchers, builts, _listed(mod, builts, launchers)


def _listed(mod: tvm.IRModule, builts: list[Built], launchers: tvm.IRModule) -> list[Kernel]:
    kernels = joined(built.scheduled for built in builts)
    bodies = [func.body for _, func in sorted(prim_funcs(launchers), key=lambda item: item[0])]
    counts = Counter(str(call.args[0].value) for call in calls_in(bodies, _CALL))
    listed = []
    for name, calls in counts.items():
        schedule = "; ".join(note.words for note in schedule_notes(kernels[name]))
        unfused = [note.words for note in refusals_of(name, mod)]
        listed.append(Kernel(name, calls, schedule, estimate_of(name, kernels[name]), unfused))
    return listed


class _Simulation:
    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.lock = threading.Lock()
        self.errors: list[Exception] = []

    def launch(self, launcher: Any, table: int) -> Any:
        with self.lock:
            self.simulator.synchronize()
            try:
                return launcher(table)
            except Exception as error:
                raise (self.errors.pop() if self.errors else error) from None

    def call(self, name: str, *args: Any) -> None:
        try:
            self.simulator.run(name, [as_array(x) if isinstance(x, tvm_ffi.Tensor) else x for x in args])
        except Exception as error:  # The launcher would pass on only its text.
            self.errors.append(error)
            raise


def _host_module(launchers: tvm.IRModule) -> Any:
    """Takes none of TVM's passes for kernels, one of which would turn bfloat16 arguments into float32."""
    passes = tirx.transform
    steps = [passes.BindTarget(_HOST.with_host(_HOST)), passes.MakePackedAPI()]
    lowered = tvm.transform.Sequential([*steps, passes.LowerTVMBuiltin(), passes.LowerIntrin()])(launchers)
    return codegen_build(lowered, _HOST)


def _without_constants() -> tvm.transform.PassContext:
    """The current context, but for Relax's folding of constants. A launcher has nowhere to keep them."""
    outer = tvm.transform.PassContext.current()
    disabled = [*outer.disabled_pass, "FoldConstant"]
    return tvm.transform.PassContext(
        outer.opt_level, outer.required_pass, disabled, outer.instruments, dict(outer.config)
    )
