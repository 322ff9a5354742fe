import tvm
from tvm import tirx

from .stock import after, arrays, function


def kind_after_unrolling(extent):
    """TVM only marks the loop here. By default it would write out each iteration, until memory ran out."""
    func = function(arrays(), f"for i in range({extent}):\n    A[0] = i\n    B[0] = i")
    config = {"tirx.UnrollLoop": {"explicit_unroll": False, "auto_max_step": 16}}
    with tvm.transform.PassContext(config=config):
        return after(tirx.transform.UnrollLoop(), func).body.kind


def test_a_loop_of_two_billion_statements_counts_as_short():
    assert kind_after_unrolling(4) == tirx.ForKind.UNROLLED  # It stays a loop, so the last line is safe.
    assert kind_after_unrolling(1 << 10) == tirx.ForKind.SERIAL
    assert kind_after_unrolling(1 << 30) == tirx.ForKind.UNROLLED
