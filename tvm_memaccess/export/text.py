"""Lays out a tree of lines as text: it chooses names, and places braces, line breaks and comments."""

import itertools
import re
import textwrap
from dataclasses import dataclass, field

from ..core.decisions import Decision
from ..passes.workarounds.identifiers import TAKEN
from .code import NUMBER, VARIABLE, Line, Reason, Variables, walk

WIDTH = 110
_INDENT = "  "
# Besides TAKEN: the keywords of C, and macros of the headers that nvcc includes.
_RESERVED = re.compile(
    "break|case|char|continue|default|do|else|enum|extern|for|goto|if|long|register|return|struct|switch|typedef"
    "|union|unsigned|void|while|concept|requires|consteval|constinit|co_await|co_return|co_yield|typeof|dim3"
    r"|errno|linux|unix|stdin|stdout|stderr|assert|offsetof|alloca|EOF|NAN|BUFSIZ|NZERO|S?NANF?|MAXFLOAT|_.*"
    r"|(M|FP|FLT|DBL|INT|UINT|CHAR|LONG|SHRT|SIZE|HUGE|EXIT|SEEK|RAND|CLOCK|TIME|ADJ|STA|MOD|CU|CUDA|CUDART)_\w+"
    r"|[A-Z]\w*_(MAX|MIN|ENDIAN)|BYTE_ORDER|W(NOHANG|UNTRACED|STOPPED|EXITED|CONTINUED|NOWAIT)|cuda[A-Z]\w*"
)
_BEFORE_A_SUM = re.compile(r"(^|[\[(]|[,?:] |[^&|]= |[^<>][<>] )$")
_AFTER_A_SUM = re.compile(r"$|[\]),;]| [?:]| [<>=!]=| [<>] ")
_BREAK = re.compile(r"(?<=[,=]) | (?=(\|\||&&|[-+?:|^]) )")


def identifier(wish: str, taken: set[str]) -> str:
    """A name of C's that is like the wish, and not taken."""
    base = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")
    if not base[:1].isalpha() or base.startswith("ma_"):
        base = f"v{base}"
    elif _RESERVED.fullmatch(base) or TAKEN.fullmatch(base):
        base = f"{base}_" if not _RESERVED.fullmatch(f"{base}_") else f"v_{base}"
    stem = base.rstrip("_")
    return next(
        name
        for name in itertools.chain([base], (f"{stem}_{i}" for i in itertools.count(1)))
        if name not in taken
    )


def comment(words: str, indent: str = "") -> list[str]:
    """Lines of comment in which nothing can end the comment or continue it onto the next line."""
    plain = "".join(c if c.isprintable() and c != "\\" else " " for c in words).replace("??/", "?? /")
    prefix = f"{indent}// "
    return textwrap.wrap(
        plain, WIDTH, initial_indent=prefix, subsequent_indent=prefix, break_on_hyphens=False
    )


def wrapped(text: str, indent: str) -> list[str]:
    """Breaks a long line where the fewest brackets are open."""
    lines = []
    rest = indent + text
    while len(rest) > WIDTH and '"' not in rest.removeprefix('extern "C"'):
        places = [m.start() for m in _BREAK.finditer(rest, len(indent) + WIDTH // 3) if m.start() <= WIDTH]
        if not places:
            break
        place = min(
            reversed(places), key=lambda at: sum(map(rest[:at].count, "([")) - sum(map(rest[:at].count, ")]"))
        )
        lines.append(rest[:place])
        rest = indent + 2 * _INDENT + rest[place + 1 :]
    return [*lines, rest]


@dataclass
class Text:
    """Lines of CUDA. `explained` has, for each decision, the positions of the lines that it led to."""

    lines: list[str] = field(default_factory=list)
    explained: dict[Decision, list[int]] = field(default_factory=dict)

    def add(self, other: "Text") -> None:
        for decision, places in other.explained.items():
            self.explained.setdefault(decision, []).extend(len(self.lines) + place for place in places)
        self.lines += other.lines


class Layout:
    """Lays out one function. `spelled` gives the name of each function that it calls."""

    def __init__(self, variables: Variables, spelled: dict[str, str]) -> None:
        self.wishes = variables.wishes
        self.spelled = spelled
        self.names: dict[int, str] = {}
        self.text = Text()

    def function(self, head: str, body: list[Line], taken: set[str]) -> Text:
        """`head` declares the parameters."""
        code = " ".join([head, *(line.text for line in walk(body))])
        taken = taken | {self.spelled.get(word, word) for word in re.findall(r"(?<![.\w])[A-Za-z_]\w*", code)}
        for number in map(int, VARIABLE.findall(head)):
            self._declare(number, taken)
        self.text.lines += wrapped(self.filled(head) + " {", "")
        self._body(body, _INDENT, taken, set())
        self.text.lines.append("}")
        return self.text

    def filled(self, text: str) -> str:
        text = re.sub(r"\b[A-Za-z_]\w*(?=[(<])", lambda call: self.spelled.get(call[0], call[0]), text)
        text = re.sub(r"⦅([^⦅⦆]*)⦆⟨\+0⟩", r"\1", text)
        while (
            shorter := re.sub(r"⦅([^⦅⦆]*)⦆(⟨\+0⟩)?", lambda m: m[1] if m[2] else f"({m[1]})", text)
        ) != text:
            text = shorter
        return VARIABLE.sub(lambda found: self.names[int(found[1])], NUMBER.sub(self._number, text))

    def _number(self, found: re.Match[str]) -> str:
        steps = [term.split("*") for term in reversed(found[3].split())]
        terms = [
            (int(n), f"«{counter}»" + (f" * {abs(int(n))}" if abs(int(n)) > 1 else ""))
            for counter, n in steps
        ]
        if int(found[2]):
            terms.append((int(found[2]), found[2].lstrip("-")))
        text = "".join(f" {'-' if sign < 0 else '+'} {term}" for sign, term in terms)
        if found[1] == "+":
            return text
        text = text.removeprefix(" + ").replace(" - ", "-", text.startswith(" - ")) or "0"
        before, after = found.string[: found.start()], found.string[found.end() :]
        is_bare = " " not in text or (_BEFORE_A_SUM.search(before) and _AFTER_A_SUM.match(after))
        return text if is_bare and not (text[0] == "-" and before.endswith("-")) else f"({text})"

    def _declare(self, number: int, taken: set[str]) -> None:
        self.names[number] = name = identifier(self.wishes[number], taken)
        taken.add(name)

    def _body(self, lines: list[Line], indent: str, outer: set[str], said: set[Reason]) -> None:
        taken, said = set(outer), set(said)
        for line in lines:
            self._explain(
                line.reasons if _is_long(line) else [r for x in walk([line]) for r in x.reasons], indent, said
            )
            if line.pragma:
                self.text.lines.append(f"{indent}#pragma {line.pragma}")
            inner = taken if line.body is None else set(taken)
            if line.declares is not None:
                self._declare(line.declares, inner)
            if line.body is None:
                self.text.lines += wrapped(self.filled(line.text), indent)
            else:
                self._block(line, "", indent, inner, said)

    def _block(self, line: Line, opening: str, indent: str, taken: set[str], said: set[Reason]) -> None:
        assert line.body is not None
        head = opening + self.filled(line.text)
        if not opening and not _is_long(line):
            whole = f"{indent}{head} {(statement := self.filled(line.body[0].text))}"
            lines = [*wrapped(head, indent), *wrapped(statement, indent + _INDENT)]
            self.text.lines += [whole] if len(whole) <= WIDTH else lines
            return
        self.text.lines += wrapped(f"{head} {{", indent)
        self._body(line.body, indent + _INDENT, taken, said)
        if len(line.orelse) == 1 and line.orelse[0].text.startswith("if ") and not line.orelse[0].reasons:
            self._block(line.orelse[0], "} else ", indent, taken, said)
            return
        if line.orelse:
            self.text.lines.append(f"{indent}}} else {{")
            self._body(line.orelse, indent + _INDENT, taken, said)
        self.text.lines.append(f"{indent}}}")

    def _explain(self, reasons: list[Reason] | tuple[Reason, ...], indent: str, said: set[Reason]) -> None:
        """Gives each reason once in a block of code, and a barrier's every time."""
        for reason in reasons:
            is_barrier = isinstance(reason, Decision) and reason.lever == "barrier"
            if is_barrier or reason not in said:
                self.text.lines += comment(reason if isinstance(reason, str) else _words(reason), indent)
            said.add(reason)
        for reason in (reason for reason in reasons if isinstance(reason, Decision)):
            self.text.explained.setdefault(reason, []).append(len(self.text.lines))


def _is_long(line: Line) -> bool:
    """Whether it needs braces."""
    body = line.body or []
    return len(body) != 1 or body[0].body is not None or body[0].declares is not None or bool(line.orelse)


def _words(decision: Decision) -> str:
    if decision.lever == "barrier":
        words = decision.message.partition(": ")[2] or decision.message
        return f"{words[0].upper()}{words[1:]}."
    return f"{decision.subject}: {decision.message}."
