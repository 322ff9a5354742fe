"""Compiles drawn computations, and judges each by a CPU build and by NumPy: python -m tests.fuzz_rules COUNT

Each is assembled, and run in the simulator, or with --gpu on the GPU. One that is too large to run has
its launches checked.
"""

import contextlib
import random
import warnings
from dataclasses import replace

import numpy as np

import tvm_memaccess as ma  # isort: skip
import tvm

from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.core.decisions import BY_A_RULE, SCHEDULE
from tvm_memaccess.kernels.accumulators import with_wide_sums
from tvm_memaccess.runtime import gpu
from tvm_memaccess.runtime.check import compare
from tvm_memaccess.runtime.simulate import runnable
from tvm_memaccess.simulator.arguments import Arguments
from tvm_memaccess.simulator.function import Simulator
from tvm_memaccess.simulator.size import TooLarge

from .support.compiled import TINY
from .support.computations import random_computation
from .support.evaluation import TooManyTerms, evaluate
from .support.fuzzing import main

ARCHITECTURES = ("sm_90",) * 2 + ("sm_90a",) * 4 + ("sm_75", "sm_80", "sm_89", "sm_120")
NO_REFERENCE = "left out: the CPU build fails, and it is too large for NumPy"
LAUNCHED = "too large to run: launches checked"
AS_WRITTEN = "right only beside the function with its own rounding"
NARROW_SUM = "right only with its sums declared in float32, under rules=False"


def settings(seed):
    draw = random.Random(f"settings {seed}")
    options = ma.Options(rules=draw.random() < 0.8, device=draw.choice([None, TINY.device]))
    return draw.choice(ARCHITECTURES), options


def arguments(drawn, fp8_as=None):
    """Outputs start as a number that no computation gives throughout."""
    outputs = (np.full(shape, 77).astype(dtype) for shape, dtype in drawn.shapes[len(drawn.inputs) :])
    args = [
        a.astype(fp8_as if fp8_as and "float8" in a.dtype.name else a.dtype)
        for a in (*drawn.inputs, *outputs)
    ]
    return args if drawn.in_place is None else [*args[:-1], args[drawn.in_place]]


def run(executable, device, args):
    tensors = {id(array): tvm.runtime.tensor(array, device) for array in args}
    executable["main"](*(tensors[id(array)] for array in args))
    return [tensors[id(array)].numpy() for array in args]


def judge(seed):
    return judge_computation(random_computation(seed), *settings(seed))


def judge_computation(drawn, arch, options):
    """Raises unless the computation compiles, launches and is right. Returns what happened.

    Under `rules=False` a 16-bit sum keeps its declared type, and a long one strays from the reference.
    """
    on_gpu = not gpu.why_no_gpu()
    try:
        return _judged(drawn, arch, options, on_gpu)
    except ma.CheckError:
        if options.rules or (wide := with_wide_sums(drawn.func)).same_as(drawn.func):
            raise
        return {*_judged(replace(drawn, func=wide), arch, options, on_gpu), NARROW_SUM}


def _built(func, target, options):
    """The executable, and what the simulator runs, from one build."""
    seen = {}

    @tvm.instrument.pass_instrument
    class Keep:
        def run_after_pass(self, mod, info):
            seen[info.name] = mod.clone()

    with tvm.transform.PassContext(instruments=[Keep()]):
        executable = ma.compile(func, target, options=options)
    return executable, runnable(seen["memaccess.choose_instructions"], seen["memaccess.drop_restrict"])


def _judged(drawn, arch, options, on_gpu):
    is_another = on_gpu and arch.removesuffix("a") != gpu.architecture()
    target = cuda_target(arch := gpu.architecture() if is_another else arch)
    references = _references(drawn)
    if drawn.inputs is not None and not references:
        return {NO_REFERENCE}
    with warnings.catch_warnings():
        warnings.simplefilter("error", ma.MemaccessWarning)
        executable, mod = _built(drawn.func, target, options)
    notes = [line.partition(" ") for line in str(mod["main"].attrs.get(SCHEDULE, "")).splitlines()]
    outcome = {words if code == BY_A_RULE else code for code, _, words in notes}
    outcome |= set() if outcome - {"left-to-dlight", "in-place"} else {"dlight"}
    try:
        if not references:
            raise TooLarge
        got = arguments(drawn)
        if on_gpu:
            got = run(executable, tvm.cuda(), got)
        else:
            with np.errstate(divide="raise"):  # The host would die of it.
                Simulator(mod).jobs("main", Arguments(mod["main"], got))
            Simulator(mod).run("main", got)
    except TooLarge:
        views = [np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in drawn.shapes]
        Simulator(mod, "corners").jobs("main", Arguments(mod["main"], views))
        return {*outcome, LAUNCHED}
    try:
        for judged_by, wanted in references.items():
            _compare_all(got, wanted, judged_by, drawn.tolerance)
    except ma.CheckError:
        if not _is_as_written(got, drawn, options):
            raise
        return {*outcome, AS_WRITTEN}
    return {*outcome, *(f"judged by {name}" for name in references)}


def _compare_all(got, wanted, judged_by, tolerance):
    for number, pair in enumerate(zip(got, wanted, strict=True)):
        compare(np, f"argument {number}, by {judged_by}", *pair, tolerance)


def _is_as_written(got, drawn, options):
    """The references are more exact than the function, which may round to fp8 or add in a long row.

    Only `rules=False` keeps such a row's order, which is then that of the function's own CPU build.
    """
    with contextlib.suppress(ma.CheckError, TooManyTerms, RuntimeError, ValueError):
        if any("float8" in str(dtype) for _, dtype in drawn.shapes):
            wanted = evaluate(drawn.func, arguments(drawn))
        elif not options.rules:
            wanted = run(tvm.compile(drawn.func, "llvm"), tvm.cpu(), arguments(drawn))
        else:
            return False
        _compare_all(got, wanted, "the function as written", drawn.tolerance)
        return True
    return False


def _references(drawn):
    found = {}
    if drawn.inputs is not None:
        with contextlib.suppress(RuntimeError, ValueError):
            built = tvm.compile(drawn.reference, "llvm")
            found["a CPU build"] = run(built, tvm.cpu(), arguments(drawn, "float32"))
        with contextlib.suppress(TooManyTerms):
            found["NumPy"] = evaluate(drawn.reference, arguments(drawn, "float32"))
    return found


if __name__ == "__main__":
    main(judge, __doc__)
