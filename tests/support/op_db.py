"""Judges the back end by PyTorch's own samples of its operators (OpInfo)."""

import math
import random
import warnings
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import tvm_memaccess as ma
from tvm_memaccess.torch_backend.backend import backend

# Their results are random, or are memory that nothing wrote.
UNDEFINED = (
    *("empty", "rand", "dropout", "normal", "uniform", "bernoulli", "multinomial", "cauchy", "exponential"),
    *("geometric", "rrelu", "jiterator", "resize", "_attention_forward"),
)
ANY_INDEX = "topk", "kthvalue", "median", "nanmedian"  # among equal values
SORTS = "sort", "argsort"
TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-6, torch.float16: 1e-2, torch.bfloat16: 6e-2}
OTHER_TYPES = torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool
# PyTorch asserts that these have no extremes, or leaves the result open: an index, a probability, a float
# that is cast to an integer, values that must be in order, or several values for one place.
NEEDS_ORDINARY_DATA = (
    *("binary_cross_entropy", "one_hot", "repeat_interleave", "bincount", "unravel_index", "ctc_loss"),
    *("searchsorted", "bucketize", "quantile", "histc", "histogram", "linspace", "logspace"),
    *("_segment_reduce", "max_unpool"),
)
UNDEFINED_AT_EXTREMES = "byte", "char", "short", "int", "long", "to", "gcd", "lcm", "masked.logsumexp"
# What an infinite filter, weight or coordinate does to padding differs among PyTorch's own kernels.
ORDINARY_WEIGHTS = "conv", "grid_sample", "margin_loss"
# PyTorch updates a running mean, which after an infinity is that or NaN, by where in the row it comes.
RUNNING_MEANS = "var_mean", "std_mean", "layer_norm", "group_norm", "batch_norm", "instance_norm"


class Outcome(NamedTuple):
    """`verdict` is "right", "falls back", "wrong", "crashes", or "skipped" if there was nothing to compile."""

    name: str
    dtype: str
    verdict: str
    evidence: str = ""


def operators():
    with torch.backends.__allow_nonbracketed_mutation():  # which undoes the import's freezing of the flags
        from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if not any(word in op.name for word in UNDEFINED)]


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def outcomes(op, seed, device):
    draw = random.Random(f"{seed}{op.name}")
    others = [dtype for dtype in OTHER_TYPES if op.supports_dtype(dtype, device)]
    counts = {torch.float32: 6} if op.supports_dtype(torch.float32, device) else {}
    counts |= {draw.choice(others): 3} if others else {}
    for dtype, count in counts.items():
        samples = list(op.sample_inputs(device, dtype))
        samples = draw.sample(samples, min(count, len(samples)))
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield Outcome(name_of(op), str(dtype)[6:], *_judged(op, samples, dtype, draw, device))


def _judged(op, samples, dtype, draw, device):
    """Compiles all the samples in one graph."""
    leaves, tree = tree_flatten([(sample.input, sample.args, sample.kwargs) for sample in samples])
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    tensors, graphs = [leaves[i] for i in places], []

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        calls = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], tree)
        return [op.op(x, *args, **named) for x, args, named in calls]

    def counted(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs, options={"simulate": device == "cpu"})

    torch.compiler.reset()
    compiled = torch.compile(function, backend=counted, dynamic=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = _first_difference(op, samples, function, compiled, tensors)
            warned = [str(each.message) for each in caught if each.category is ma.MemaccessWarning]
            for kind, values in {} if warned else _unusual_values(op, dtype).items():
                found = found or _with_values(kind, values, op, samples, function, compiled, tensors, draw)
        except _EagerRaises:
            return "skipped", ""
        except Exception as error:
            return "crashes" if graphs else "skipped", f"{type(error).__name__}: {error}"[:300]
    if found:
        return "wrong", found
    return ("falls back", warned[0][:400]) if warned else ("right" if graphs else "skipped", "")


class _EagerRaises(Exception):
    pass


def _unusual_values(op, dtype):
    if (
        dtype == torch.bool
        or op.name in UNDEFINED_AT_EXTREMES
        or any(word in op.name for word in NEEDS_ORDINARY_DATA)
    ):
        return {}
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if not dtype.is_floating_point:
        return {"extremes": [limits.max, limits.min]}
    return {
        "NaN and infinities": [math.nan, math.inf, -math.inf],
        "extremes": [limits.max, limits.min, limits.tiny],
    }


def _with_values(kind, values, op, samples, function, compiled, tensors, draw):
    """Compares with such values in a tenth of each first operand, and of other floats of its type."""
    before = [x.clone() for x in tensors]
    takes_all = isinstance(values[0], float) and not any(word in op.name for word in ORDINARY_WEIGHTS)
    for sample in samples:
        dtypes = {x.dtype for x in tree_leaves(sample.input) if isinstance(x, torch.Tensor)}
        operands = [sample.input, sample.args, sample.kwargs] if takes_all else sample.input
        for x in filter(_is_writable, tree_leaves(operands)):
            if (
                x.dtype in dtypes
                and x.dtype != torch.bool
                and x.is_floating_point() == isinstance(values[0], float)
            ):
                chosen = [draw.choice(values) if draw.random() < 0.1 else old for old in x.flatten().tolist()]
                x.copy_(torch.tensor(chosen, dtype=x.dtype, device="cpu").view(x.shape))
    try:
        found = _first_difference(op, samples, function, compiled, tensors, _left_open(op, kind, values))
    except _EagerRaises:
        found = None
    _restore(tensors, before)
    return found and f"with {kind}, {found}"


def _left_open(op, kind, values):
    """Tells the elements that depend on the order of additions, which PyTorch does not promise."""

    def after_an_overflow(ours, theirs):
        """One order overflows where another does not, or swallows small terms before large ones cancel."""
        size = torch.maximum(ours.abs(), theirs.abs())
        return ~size.isfinite() | ((ours - theirs).abs() < 1e-5 * values[0])

    is_elementwise = "Ufunc" in type(op).__name__
    if kind == "extremes" and isinstance(values[0], float) and not is_elementwise:
        return after_an_overflow
    if "rms_norm" in op.name:  # Beside an infinity, PyTorch gives 0 on a CPU, and at times NaN on a GPU.
        return lambda ours, theirs: (ours == 0) & theirs.isnan()
    if any(word in op.name for word in RUNNING_MEANS):
        return lambda ours, theirs: ~ours.isfinite() & ~theirs.isfinite()
    return None


def _is_writable(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and 0 not in x.stride()


def _restore(tensors, before):
    for x, old in zip(tensors, before, strict=True):
        if _is_writable(x):
            x.copy_(old)


def _first_difference(op, samples, function, compiled, tensors, left_open=None):
    before = [x.clone() for x in tensors]

    def results(run):
        values = tree_map_only(torch.Tensor, torch.clone, run(*tensors))
        _restore(tensors, before)  # An operator may update its operands.
        return values

    try:
        wanted = results(function)
    except Exception:
        raise _EagerRaises from None
    got = results(compiled)
    for number, (sample, ours, theirs) in enumerate(zip(samples, got, wanted, strict=True)):
        if op.name in ANY_INDEX and isinstance(theirs, tuple):
            ours, theirs = ours[0], theirs[0]
        if op.name in SORTS and not sample.kwargs.get("stable"):  # Any order of ties is right, so take ours.
            theirs = _sorted_stably(op, sample)
        if _difference(ours, theirs, theirs, left_open):
            exact = _in_float64(function, tensors)
            exact = theirs if exact is None else exact[number]
            if found := _difference(ours, theirs, exact, left_open):
                return f"{found} for {sample.summary()[:300]}"
    return None


def _sorted_stably(op, sample):
    named = dict(zip(("dim", "descending"), sample.args, strict=False))
    return op.op(sample.input, **named | sample.kwargs | {"stable": True})


def _in_float64(function, tensors):
    try:
        return function(*(x.double() if x.is_floating_point() else x for x in tensors))
    except Exception:
        return None


def _difference(got, wanted, exact, left_open):
    """An element is right if it is close to PyTorch's, or at least as close to that of float64."""
    for ours, theirs, best in zip(*map(tree_leaves, (got, wanted, exact)), strict=False):
        if not isinstance(theirs, torch.Tensor):
            continue
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{ours.dtype}{list(ours.shape)} in place of {theirs.dtype}{list(theirs.shape)}"
        ours, theirs, best = (x.to_dense().resolve_conj() for x in (ours, theirs, best))
        if theirs.is_complex():
            ours, theirs, best = (
                torch.view_as_real(x.to(torch.cdouble)).to(theirs.real.dtype) for x in (ours, theirs, best)
            )
        is_right = _are_close(ours, theirs)
        if left_open:
            is_right |= left_open(ours.double(), theirs.double())
        if best.shape == ours.shape:
            is_right |= _are_close(ours, best.to(ours.dtype))
            is_right |= (ours.double() - best.double()).abs() < (
                theirs.double() - best.double()
            ).abs().nan_to_num(math.inf, math.inf)
        if not is_right.all():
            return f"{int((~is_right).sum())} of {ours.numel()} differ, such as {ours[~is_right][0].item()} for {theirs[~is_right][0].item()}"
    return None


def _are_close(ours, theirs):
    if not (tolerance := TOLERANCES.get(theirs.dtype)):
        return (
            ours == theirs
            if not theirs.is_floating_point()
            else ours.float().nan_to_num() == theirs.float().nan_to_num()
        )
    ordinary = theirs[theirs.abs() < 1e4].abs()
    scale = max(ordinary.max().item(), 1) if ordinary.numel() else 1
    return torch.isclose(ours.double(), theirs.double(), tolerance, tolerance * scale / 4, equal_nan=True)
