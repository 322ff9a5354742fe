"""The planner weighs each join, and the report gives its estimates and its refusals."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import tvm_memaccess as ma
from tests.support import tensors
from tests.support.hopper import HOPPER
from tests.support.relax_graphs import assert_right, calls, normal
from tvm_memaccess.core.arch import arch_of


def report_of(function, *shapes, dtype="float16", device=None):
    mod = tensors.graph(function, *((shape, dtype) for shape in shapes))
    return ma.explain(mod, HOPPER, options=ma.Options(device=device))


def refusals(report):
    return {decision.code for decision in report.decisions if decision.lever == "fusion"}


def test_a_stream_takes_the_time_of_its_bytes_on_the_given_card():
    shape, size = (8192, 8192), 3 * 2 * 8192**2
    for rate in 1000, 4000:
        card = replace(arch_of(HOPPER).device, bandwidth=rate)
        (estimate,) = report_of(op.add, shape, shape, device=card).estimates
        assert size / rate <= estimate.micros * 1000 <= 1.5 * size / rate and not estimate.is_slow


def test_a_kernel_that_wastes_its_sectors_is_pointed_out():
    report = report_of(lambda x: op.strided_slice(x, [1], [0], [4096], [32]), (65536, 4096))
    (estimate,) = json.loads(report.to_json())["estimates"]
    assert estimate["is_slow"] and estimate["micros"] > 3 * estimate["least_micros"]
    assert "which is slow" in str(report) and "which is slow" in report.to_html()


def test_a_costly_factor_is_stored_and_the_report_says_why():
    report = report_of(lambda x, w: op.matmul(op.erf(op.sin(x)), w), (4096, 4096), (4096, 4096))
    assert len(report.functions) == 2 and refusals(report) <= {"slower", "no-rule"} and refusals(report)
    assert "it is not joined to" in str(report)


def test_transposes_and_resizes_are_not_piled_into_a_concatenation():
    def function(*images):
        turned = (op.permute_dims(x, (0, 3, 1, 2)) for x in images)
        return op.concat([op.image.resize2d(x, (128, 128)) for x in turned], 1)

    report = report_of(function, *((1, side, side, 512) for side in (16, 32, 64, 128)))
    assert sum(estimate.micros for estimate in report.estimates) < 400


@pytest.mark.anywhere
def test_a_cheap_value_is_computed_by_each_of_its_readers():
    def function(x):
        y = relax.BlockBuilder.current().emit(op.astype(x, "float32"))
        return op.cumsum(y, 0), op.max(y, 1)

    mod = assert_right(function, lambda x: (x.cumsum(0), x.max(1)), normal(40, 72, dtype="float16"))
    assert calls(mod) == 2


@pytest.mark.anywhere
def test_a_kernel_runs_between_two_that_would_otherwise_be_joined():
    def function(x, w):
        y = relax.BlockBuilder.current().emit(op.nn.softmax(x))
        return y + op.sort(y) * w

    def reference(x, w):
        y = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        return y + np.sort(y) * w

    mod = assert_right(function, reference, normal(3, 40), normal(40))
    assert "cycle" in refusals(ma.explain(mod, HOPPER))
