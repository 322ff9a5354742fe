"""Policies as values, and the table of what is legal, held against the assembler."""

import dataclasses
import itertools
import re

import pytest
from cuda.bindings import nvrtc

import tvm_memaccess as ma
from tvm_memaccess.core import policy as policies
from tvm_memaccess.core.arch import Feature, arch_of, cuda_target
from tvm_memaccess.ir.ops import accesses, copies

ARCHITECTURES = [75, 80, 86, 89, 90, 100]
# The fields that a setting makes no sense without.
NEEDS = {"rest": {"l2": "evict_last", "fraction": 0.5}, "scope": {"order": "relaxed"}}
PARTS = [
    {"l2": "evict_last", "fraction": 0.25},
    {"l2": "evict_last", "span": (256, 4096), "rest": "evict_first"},
]
SETTINGS = [NEEDS.get(field, {}) | {field: value} for field, value in policies.LEGAL] + PARTS


def unchecked(settings):
    policy = ma.Policy()
    vars(policy).update(settings)
    return policy


def assembles(policy, use, sm):
    """Without TVM's headers, NVRTC takes milliseconds."""
    helper, args = {
        "load": (accesses.load(policy, 4, 4, False), "p"),
        "store": (accesses.store(policy, 4, 4), "p, 1"),
        "copy": (copies.cp_async(policy, 16, True), "s, p, *p"),
        "prefetch": (accesses.prefetch(policy), "p"),
    }[use]
    args += ", p, 9999" * bool(policy.span and use != "prefetch")
    source = f"{helper.source} __global__ void k(int* p) {{ __shared__ int s[4]; {helper.name}({args}); }}"
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, None, None)
    (result,) = nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{sm}".encode()])
    nvrtc.nvrtcDestroyProgram(program)
    return result == nvrtc.nvrtcResult.NVRTC_SUCCESS


def is_spelled(settings, use):
    """Whether the instruction's text has a place for the settings at all."""
    fields = {"copy": {"cache", "l2", "fraction", "span", "rest", "prefetch"}, "prefetch": {"l2"}}
    return set(settings) <= fields.get(use, set(settings)) and not (
        use == "store" and settings.get("nc") is False
    )


def allowed(settings, use, sm):
    try:
        policy = ma.Policy(**settings)
        policies.require_legal(policy, use, "A")
        arch = arch_of(cuda_target(f"sm_{sm}"))
        return policies.supported(policy, arch) == policy and (use != "copy" or arch.has(Feature.CP_ASYNC))
    except ma.MemaccessError:
        return False


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_the_table_allows_just_what_the_assembler_does(sm):
    cases = [
        (s, use) for s in SETTINGS for use in ("load", "store", "copy", "prefetch") if is_spelled(s, use)
    ]
    assert [(s, use) for s, use in cases if allowed(s, use, sm) != assembles(unchecked(s), use, sm)] == []


def test_so_do_the_rules_for_two_settings():
    some = [s for s in SETTINGS if allowed(s, "load", 90) and not {"rest", "scope"} & set(s)]
    some = [s for s in some if s.get("l1", "no_allocate") == "no_allocate" and s.get("prefetch", 256) == 256]
    some = [s for s in some if s.get("l2", "evict_last") == "evict_last" and s.get("nc", True) is True]
    pairs = [a | b for a, b in itertools.combinations(some, 2) if not a.keys() & b.keys()]
    assert [s for s in pairs if allowed(s, "load", 90) != assembles(unchecked(s), "load", 90)] == []


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_policies_are_values_that_can_be_stored(settings):
    policy = ma.Policy(**settings)
    assert {policies.decode(policies.encode(policy))} == {policy} == {eval(repr(policy), vars(ma))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.cache = "cg"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache": "nc"}, "cache must be one of"),
        ({"prefetch": "64"}, "prefetch must be one of"),
        ({"nc": 1}, "nc must be one of"),
        ({"cache": "cg", "l1": "evict_last"}, "a cache operator or an L1 priority, not both"),
        ({"l2": "evict_last", "fraction": 0}, "fraction must be above 0 and at most 1"),
        ({"l2": "evict_last", "span": (8, 8)}, "span must be a tuple (start, stop)"),
        ({"l2": "evict_last", "span": (0, 8), "fraction": 0.5}, "give fraction or span, not both"),
        ({"fraction": 0.5}, "Give l2 too"),
        ({"l2": "evict_last", "rest": "evict_first"}, "rest is for what a fraction or span leaves out"),
        ({"nc": True, "cache": "cv"}, "PTX has no .nc with .cv"),
        ({"nc": True, "order": "acquire"}, ".nc is outside the memory model"),
        ({"order": "relaxed", "cache": "cg"}, "no cache operator on an ordered access"),
        ({"order": "volatile", "l2": "evict_last"}, "a volatile access takes only prefetch"),
        ({"scope": "gpu"}, "Give order too"),
    ],
)
def test_illegal_policies(settings, message):
    with pytest.raises(ma.MemaccessError, match=re.escape(message)):
        ma.Policy(**settings)
