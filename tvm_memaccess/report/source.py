"""Counts the barriers of each kernel in generated CUDA, and compares two listings."""

import difflib
import re

from ..passes.workarounds.identifiers import kernel_prefix
from .evidence import sections


def kernel_sources(source: str) -> dict[str, list[str]]:
    """The lines of each kernel, without TVM's preamble."""
    texts = sections(source, r'^(?=extern "C" __global__ void .*?(\w+)\([^()]*\) \{$)')
    return {name: texts[name].strip().splitlines() for name in sorted(texts)}


def lines_of(kernels: dict[str, list[str]], function: str) -> list[str]:
    """The lines of one function's kernels."""
    pattern = rf"{re.escape(kernel_prefix(function))}_kernel(_\d+)?"
    return [line for name, lines in kernels.items() if re.fullmatch(pattern, name) for line in lines]


def diff_of(before: list[str], after: list[str]) -> list[str]:
    return list(difflib.unified_diff(before, after, "stock TVM", "memaccess", lineterm=""))


def barriers_in(lines: list[str]) -> dict[str, int]:
    words = {"block": "__syncthreads", "named": "ma_barrier_sync(", "warp": "__syncwarp("}
    return {kind: sum(word in line for line in lines) for kind, word in words.items()}
