"""`ma.keep_in_l2` and `ma.l2_window`."""

import types

import numpy as np
import pytest
import tvm
from cuda.bindings import runtime
from tvm import relax

import tvm_memaccess as ma
from benchmarks.workloads.sweep import Entry
from schedules import gemv_chain
from tests.support.compiled import TARGET, arguments, kernel, ptx
from tvm_memaccess.runtime import window

GEMV = Entry("GEMV", 256, 1024, "float16")  # 512 KB of weights


def priorities(mod):
    decisions = ma.explain(mod, TARGET).decisions
    return sorted({(d.function, d.message.partition(" with ")[2]) for d in decisions if d.code == "hinted"})


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("part", "words"),
    [(None, "evict_last"), (1, "evict_last"), (0, "evict_first"), (0.25, "evict_last for 25%, else evict_first"), ((1024, 4096), "evict_last for bytes 1024 to 4096, else evict_first")],
)  # fmt: skip
def test_a_buffer_a_fraction_or_a_range(part, words):
    mod = ma.keep_in_l2(GEMV.func, TARGET, {"In0": part})
    assert priorities(mod) == [("main", words)]
    assert "L2::cache_hint.v4" in ptx(mod) or "L2::cache_hint.v2" in ptx(mod)
    ma.check(
        tvm.script.from_source(mod.script()), TARGET, *GEMV.inputs(np), reference=GEMV.operator.reference
    )


def test_a_script_without_blocks():
    func = kernel("B[b, t] = A[b, t]")
    mod = ma.keep_in_l2(func, TARGET, ["A"])
    assert priorities(mod) == [("main", "evict_last")]
    ma.simulate(mod, TARGET, *(args := arguments(func)))
    np.testing.assert_array_equal(args[2][:, :128], args[0][:, :128])


def test_the_budget_is_shared_after_what_was_asked_for():
    mod = tvm.IRModule({name: GEMV.func.with_attr("global_symbol", name) for name in "abc"})
    kept = ma.keep_in_l2(mod, TARGET, {"a.In0": 1, "b.In0": None, "c.In0": None}, budget=768 << 10)
    quarter = "evict_last for 25%, else evict_first"
    assert priorities(kept) == [("a", "evict_last"), ("b", quarter), ("c", quarter)]
    assert priorities(mod) == []


@pytest.mark.anywhere
def test_what_is_read_most_is_kept_first():
    x, a, b = params = [
        relax.Var(n, relax.TensorType(s, "float16")) for n, s in gemv_chain.shapes((256,) * 3).items()
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        for w in (a, b, b):
            x = builder.emit_te(gemv_chain.layer, w, x)
        builder.emit_func_output(x)
    mod = ma.keep_in_l2(builder.get(), TARGET, ["W0", "W1"], budget=128 << 10)
    assert [words for _, words in priorities(mod)] == ["evict_first", "evict_last"]
    ma.check(
        mod,
        TARGET,
        *gemv_chain.inputs((256,) * 3),
        reference=lambda x, a, b: gemv_chain.reference(x, a, b, b),
    )


@pytest.mark.parametrize(
    ("weights", "budget", "message"),
    [
        (["W"], None, r"named 'W'. They read \['In0', 'In1', 'Sum'\]"),
        ("In0", None, "list of names"),
        ({"In0": 2}, None, "In0.*fraction must be"),
        ({"In0": (0, 1 << 30)}, None, "not inside"),
        ({"In0": 1}, 1000, "the budget is 1000"),
        (["In0"], -1, "number of bytes"),
    ],
)
def test_bad_requests(weights, budget, message):
    with pytest.raises(ma.MemaccessError, match=message):
        ma.keep_in_l2(GEMV.func, TARGET, weights, budget=budget)


def test_a_symbolic_weight_needs_a_part():
    with pytest.raises(ma.MemaccessError, match="In0 is symbolic"):
        ma.keep_in_l2(Entry("GEMV", 256, 1024, "float16", "m").func, TARGET, ["In0"])


@pytest.fixture
def card(monkeypatch):
    """Stands in for the CUDA runtime, and has its settings."""
    state = types.SimpleNamespace(limit=1000, window="outer", resets=0, refuses=False)
    sizes = {"L2CacheSize": 60000, "MaxPersistingL2CacheSize": 37000, "MaxAccessPolicyWindowSize": 128000}
    calls = {
        "cudaGetDevice": lambda: (0, 0),
        "cudaDeviceGetAttribute": lambda name, _: (0, sizes[name.name.removeprefix("cudaDevAttr")]),
        "cudaDeviceGetLimit": lambda _: (0, state.limit),
        "cudaDeviceSetLimit": lambda _, size: (setattr(state, "limit", size) or 0,),
        "cudaStreamGetAttribute": lambda *_: (0, state.window),
        "cudaStreamSetAttribute": lambda _, __, value: (
            (1,) if state.refuses else (setattr(state, "window", value) or 0,)
        ),
        "cudaStreamSynchronize": lambda _: (0,),
        "cudaCtxResetPersistingL2Cache": lambda: setattr(state, "resets", state.resets + 1),
    }
    kinds = {
        name: getattr(runtime, name) for name in dir(runtime) if isinstance(getattr(runtime, name), type)
    }
    monkeypatch.setattr(window, "_runtime", lambda: types.SimpleNamespace(**kinds, **calls))
    monkeypatch.setattr(window, "_extent_of", lambda array: (0, 4096, array.nbytes))
    return state


def test_the_window_is_restored_after_an_exception(card):
    with pytest.raises(KeyError), ma.l2_window(np.zeros(100), fraction=0.5, set_aside=5000):
        inside = card.window.accessPolicyWindow
        assert (inside.num_bytes, inside.hitRatio, card.limit) == (800, 0.5, 5000)
        raise KeyError
    assert (card.window, card.limit, card.resets) == ("outer", 1000, 1)


def test_the_set_aside_is_restored_if_the_window_is_refused(card):
    card.refuses = True
    with (
        pytest.raises(ma.MemaccessError, match="set the stream's window"),
        ma.l2_window(np.zeros(9), set_aside=5000),
    ):
        pass
    assert card.limit == 1000


def test_a_large_set_aside_warns(card):
    with (
        pytest.warns(ma.MemaccessWarning, match="3 times slower"),
        ma.l2_window(np.zeros(9), set_aside=37000),
    ):
        assert card.limit == 37000


@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [(99999, {}, "Slice it"), (9, {"fraction": 0}, "fraction"), (9, {"set_aside": 40000}, "0 to 37000"), (9, {"stream": "s"}, "stream")],
)  # fmt: skip
def test_bad_windows(card, size, settings, message):
    with pytest.raises(ma.MemaccessError, match=message), ma.l2_window(np.zeros(size), **settings):
        pass
    assert (card.window, card.limit) == ("outer", 1000)


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_the_window_on_a_gpu(own_stream):
    import cupy

    stream, array = cupy.cuda.Stream(null=not own_stream), cupy.ones(1 << 20, "float32")

    def settings():
        value = runtime.cudaStreamGetAttribute(
            stream.ptr, runtime.cudaStreamAttrID.cudaLaunchAttributeAccessPolicyWindow
        )[1]
        return value.accessPolicyWindow.num_bytes, runtime.cudaDeviceGetLimit(
            runtime.cudaLimit.cudaLimitPersistingL2CacheSize
        )[1]

    before = settings()
    with ma.l2_window(array, set_aside=1 << 22, stream=stream if own_stream else None):
        assert settings()[0] == array.nbytes
        assert settings()[1] != before[1]
    assert settings() == before
    with pytest.raises(ma.MemaccessError, match="on a GPU"), ma.l2_window(np.ones(4)):
        pass
