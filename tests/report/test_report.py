"""`ma.explain`: its facts, its evidence, and its three forms."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from tvm import te, topi

import tvm_memaccess as ma
from benchmarks.workloads.products import Matmul
from schedules import pipelined_matmul
from tests.support.compiled import TARGET, codes, kernel
from tvm_memaccess.build import toolchain
from tvm_memaccess.demo.kernels import staged_loop

BENCHMARK = ma.Benchmark(
    "H200 <b>", "warm", ma.Measurement(10, 0.01, 4000), ma.Measurement(20, 0.01, 2000), 4200
)


def facts(func, **options):
    (found,) = ma.explain(func, TARGET, options=ma.Options(**options)).kernels
    return found


def test_global_accesses():
    body = """
        for v in T.vectorized(4):
            B[b, t * 4 + v] = ma.load(A[b, t * 4 + v], ma.STREAM)
        B[b, 512 + t] = A[b, t * 16] + A[b, A[b, t + 1024] % 64]
    """
    accesses = facts(kernel(body), remap=False).global_accesses
    found = [(a.buffer, a.kind, a.width, a.coalescing, a.policy) for a in accesses]
    assert found == [
        ("A", "load", 16, 1, "cache='cs'"),
        ("B", "store", 16, 1, None),
        ("A", "load", 4, 0.12, None),
        ("A", "load", 4, 1, None),
        ("A", "load", 4, None, None),
        ("B", "store", 4, 1, None),
    ]


def test_reuse():
    x, w = te.placeholder((100, 4096), name="X"), te.placeholder((4096,), name="W")
    uses = {a.buffer: a.uses for a in facts(te.create_prim_func([x, w, topi.add(x, w)])).global_accesses}
    assert uses == {"X": 1, "W": 100, "T_add": 1}


@pytest.mark.parametrize(
    ("index", "ways"), [("t", 1), ("t * 2", 2), ("t * 32", 32), ("t * 33 % 4096", 1), ("5", 1)]
)
def test_bank_conflicts(index, ways):
    func = kernel(
        f"for i in range(32):\n    S[i * 128 + 127 - t] = A[b, i * 128 + t]\nB[b, t] = S[{index}]",
        shared=4096,
    )
    found = facts(func, remap=False).shared_accesses
    assert [(a.kind, a.ways) for a in found] == [("store", 1), ("load", ways)]


def test_resources():
    used = facts(staged_loop().func).resources
    assert (used.shared_bytes, used.local_bytes, used.blocks_per_sm, used.limited_by) == (
        65536,
        0,
        3,
        "shared memory",
    )
    assert facts(Matmul(4096, 4096, 4096).func).resources.registers > 128
    body = "L = T.alloc_buffer((64,), 'int32', scope='local')\nfor i in range(n):\n    L[i] = A[b, i]\nB[b, t] = L[A[b, t]]"
    assert facts(kernel(body)).resources.local_bytes >= 256


def test_each_request_is_confirmed_in_the_code():
    found = ma.explain(pipelined_matmul.main, TARGET).evidence
    assert {e.subject for e in found} == {"loop k_0", "copy of A", "copy of B"}
    assert all(e.confirmed and e.in_sass.startswith("LDGSTS") for e in found)


def test_one_that_the_compiler_drops_is_not():
    report = ma.explain(kernel("acc[0] = ma.load(A[b, t], ma.STREAM)\nB[b, t] = 1"), TARGET)
    assert [e.confirmed for e in report.evidence] == [False] and "is NOT in the" in str(report)


def test_who_scheduled_it():
    x = te.placeholder((64, 64), "float64", name="X")
    assert codes(Matmul(64, 64, 64).func, "schedule", "sm_80") == ["scheduled"]
    assert "no rule of ours takes it" in str(
        ma.explain(te.create_prim_func([x, topi.nn.matmul(x, x)]), TARGET)
    )


def test_json():
    stored = json.loads(ma.explain(staged_loop().func, TARGET).to_json())
    assert [stored["barriers"]["main"][when]["block"] for when in ("before", "after")] == [2, 1]
    assert stored["kernels"][0]["resources"]["occupancy"] == 0.375 and stored["evidence"][0]["in_ptx"]


def test_without_an_assembler(monkeypatch):
    def missing(*_, **__):
        raise ma.MemaccessError("nvdisasm is missing")

    monkeypatch.setattr(toolchain, "disassembled", missing)
    text = str(ma.explain(staged_loop().func, TARGET))
    assert "coalesced" in text and "nvdisasm is missing" in text


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def hostile():
    x = te.placeholder((1024,), name="<script>")
    return te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] * 2, name='a"b */ <img src=x>')])


def test_the_page_is_self_contained_and_names_stay_text():
    report = ma.explain(hostile(), TARGET)
    for text in (report.to_html(BENCHMARK), report._repr_html_()):
        page = Page(text)
        assert not page.tags & {"script", "img", "link", "b"} and "src" not in page.attributes
        assert text.count(" href=") == text.count(' href="#')
        assert "<script>" in page.text and "registers" in page.text and "+++ memaccess" in page.text
    assert "svg" in Page(report.to_html(BENCHMARK)).tags - Page(report.to_html()).tags


@pytest.mark.anywhere
def test_such_names_compile():
    assert ma.explain(hostile(), TARGET).problem is None
    ma.check(hostile(), TARGET, np.arange(1024, dtype="float32"), reference=lambda x: x * 2)


def test_it_quotes_the_machine_code_of_the_access_that_it_names():
    func = kernel(
        """
        S[t] = ma.load(A[0, t], ma.STREAM)
        B[b, t] = S[127 - t]
        B[b, t] = B[b, t] + ma.load(A[1, t], ma.Policy(order="acquire"))
        """
    )
    quoted = {found.ptx.split(".")[1]: found.in_sass for found in ma.explain(func, TARGET).evidence}
    assert quoted["acquire"].startswith("LDG.E.STRONG") and quoted["global"].startswith("LDG.E.EF")
