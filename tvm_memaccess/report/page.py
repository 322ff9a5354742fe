"""The report as HTML that needs no script and no other file. Every text passes through `_tag`."""

import html
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from ..export.text import Text
from ..runtime import kernel_times
from ..runtime.benchmark import Benchmark
from . import text

_STYLE = """
.memaccess { font: 15px/1.45 system-ui, sans-serif; color: #1c2024; background: #fff; max-width: 72em;
  margin: auto; padding: 1em; overflow-wrap: anywhere }
.memaccess h2 { border-bottom: 1px solid #d0d4d8; margin: 1.5em 0 .5em }
.memaccess h3 { margin: 1.2em 0 0; font-size: 1em }
.memaccess p, .memaccess ul { margin: .3em 0 }
.memaccess table { border-collapse: collapse; margin: .5em 0 }
.memaccess td, .memaccess th { padding: .15em 1.2em .15em 0; text-align: left; vertical-align: top;
  overflow-wrap: break-word }
.memaccess th { color: #5b636b; font-weight: normal; border-bottom: 1px solid #d0d4d8 }
.memaccess .scroll, .memaccess pre { overflow-x: auto }
.memaccess pre { font-size: 12px; background: #f6f7f8; padding: .6em; max-height: 40em }
.memaccess pre span { display: block; min-width: max-content }
.memaccess summary { cursor: pointer; margin-top: .8em }
.memaccess .added { background: #dcf5e1 }
.memaccess .removed { background: #fde2e1 }
.memaccess pre span:target { background: #fff3bf }
.memaccess .warning { color: #a8320a }
.memaccess svg { max-width: 46em; width: 100% }
"""
_MAX_DIFF_LINES = 2000
_MOST_LINKS = 12  # from one decision
_FOLD_LINES = 150  # A diff of this length starts folded.

Diff = Callable[[str], list[str]]  # from a function's name
Listing = Callable[[str], Text]


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: Any, **attributes: Any) -> _Markup:
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(str(v))}"' for key, v in attributes.items() if v)
    inner = "".join(c if isinstance(c, _Markup) else html.escape(str(c)) for c in children if c is not None)
    return _Markup(f"<{name}{pairs}>{inner}</{name}>")


def _table(header: str, rows: Iterable[tuple[list[str], bool]]) -> _Markup | None:
    """A table, or None if it has no rows. Each row comes with whether to mark it as a warning."""
    lines = []
    for row, warns in rows:
        lines.append(_tag("tr", *(_tag("td", cell) for cell in row), class_="warning" if warns else None))
    heads = _tag("tr", *(_tag("th", cell) for cell in header.split(",")))
    return _tag("div", _tag("table", heads, *lines), class_="scroll") if lines else None


def _plot(benchmark: Benchmark) -> _Markup:
    builds = {"stock TVM": (benchmark.stock, "#8c8c8c"), "memaccess": (benchmark.ours, "#0072b2")}
    bars = [(name, m.gb_per_s, f", {m.micros:.1f} µs", colour) for name, (m, colour) in builds.items() if m]
    bars.append(("a copy", benchmark.copy_gb_per_s, "", "#c9ced3"))
    shapes = []
    scale = 400 / max(bar[1] for bar in bars)
    for number, (name, speed, note, colour) in enumerate(bars):
        top, width = 4 + number * 30, round(speed * scale, 1)
        shapes += [
            _tag("text", name, y=top + 16),
            _tag("rect", x=100, y=top, width=width, height=22, fill=colour),
            _tag("text", f"{speed:.0f} GB/s{note}", x=108 + width, y=top + 16),
        ]
    title = f"Bandwidth on an {benchmark.device}, with a {benchmark.l2} L2"
    plot = _tag("svg", _tag("title", title), *shapes, viewBox=f"0 0 700 {len(bars) * 30 + 4}", role="img")
    rows = ((row, False) for row in kernel_times.rows_of(benchmark.kernels))
    return _tag("section", _tag("h2", title), plot, _table(",".join(kernel_times.HEADER), rows))


def _diff(lines: list[str]) -> _Markup:
    if not lines:
        return _tag("p", "The CUDA is the same as stock TVM's.")
    kinds = {"+": "added", "-": "removed"}
    rest = len(lines) - _MAX_DIFF_LINES
    spans = [_tag("span", line, class_=kinds.get(line[0])) for line in lines[:_MAX_DIFF_LINES]]
    if rest > 0:
        spans.append(_tag("span", f"... and {rest} more lines, which `tvm-memaccess show --diff` prints"))
    summary = _tag("summary", "The CUDA, before and after")
    return _tag("details", summary, _tag("pre", *spans), open="open" if len(lines) < _FOLD_LINES else None)


def _anchor(function: str, line: int) -> str:
    return f"line-{zlib.crc32(function.encode()):x}-{line}"


def _listing(function: str, code: Text) -> _Markup | None:
    width = len(str(len(code.lines)))
    lines = (
        _tag("span", f"{n:>{width}}  {line}", id=_anchor(function, n)) for n, line in enumerate(code.lines, 1)
    )
    return (
        _tag("details", _tag("summary", "The CUDA"), _tag("pre", *lines), open="open") if code.lines else None
    )


def _links(function: str, places: list[int]) -> _Markup:
    links = (_tag("a", place + 1, href=f"#{_anchor(function, place + 1)}") for place in places[:_MOST_LINKS])
    return _Markup(" ".join(links))


def _function(section: text.Section, diff: Diff, listing: Listing) -> _Markup:
    function, decisions, barriers, kernels, evidence, estimate = section
    code = listing(function)
    rows = text.decision_rows(decisions).items()
    cells = (([*row, _links(function, code.explained.get(decision, []))], False) for decision, row in rows)
    parts = [_table(",lever,subject,what and why,code,lines", cells)]
    if estimate:
        parts.append(_tag("p", f"time: {estimate}", class_="warning" if estimate.is_slow else None))
    parts.append(_tag("p", barriers))
    for kernel in kernels:
        accesses = _table("memory,access,buffer,width,pattern", text.access_rows(kernel))
        parts += [_tag("h3", kernel.name), _tag("p", text.launch_words(kernel)), accesses]
    items = [_tag("li", text.evidence_words(e), class_=None if e.confirmed else "warning") for e in evidence]
    if items:
        parts += [_tag("h3", "In the generated code"), _tag("ul", *items)]
    return _tag("section", _tag("h2", function), *parts, _listing(function, code), _diff(diff(function)))


def fragment(report: text.Contents, benchmark: Benchmark | None, diff: Diff, listing: Listing) -> _Markup:
    head = _tag("h1", f"tvm-memaccess for {report.architecture}"), _tag("p", report.problem, class_="warning")
    body = benchmark and _plot(benchmark), *(_function(section, diff, listing) for section in report.sections)
    return _tag("div", _tag("style", _Markup(_STYLE)), *head, *body, class_="memaccess")


def page(report: text.Contents, benchmark: Benchmark | None, diff: Diff, listing: Listing) -> str:
    meta = _Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    title = _tag("title", f"tvm-memaccess: {', '.join(s.function for s in report.sections[:3])}")
    body = _tag("body", fragment(report, benchmark, diff, listing))
    return "<!doctype html>\n" + _tag("html", _tag("head", meta, title), body, lang="en")
