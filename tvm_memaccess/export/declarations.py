"""Moves each declaration of registers from the top of the kernel to where they are first used."""

from dataclasses import replace

from .code import Line, variable, variables_in


def sink_declarations(lines: list[Line], movable: set[int]) -> None:
    for line in lines:
        sink_declarations(line.body or [], movable)
        sink_declarations(line.orelse, movable)
    declarations = [line for line in lines if line.declares in movable and " = " not in line.text]
    uses = {id(line): set(variables_in([line])) for line in lines}
    lines[:] = (line for line in lines if not any(line is each for each in declarations))
    for declaration in declarations:
        _place(declaration, lines, uses)


def _place(declaration: Line, lines: list[Line], uses: dict[int, set[int]]) -> None:
    users = _users(declaration, lines, uses)
    if not users:
        return
    first = lines[users[0]]
    if len(users) == 1 and (inner := _only_arm(declaration, first, uses)) is not None:
        _place(declaration, inner, uses)
    elif _assigns(first, declaration):
        kind = declaration.text.partition("«")[0]
        lines[users[0]] = joined = replace(first, text=kind + first.text, declares=declaration.declares)
        uses[id(joined)] = set(variables_in([joined]))
    else:
        uses[id(declaration)] = set()
        lines.insert(users[0], declaration)


def _users(declaration: Line, lines: list[Line], uses: dict[int, set[int]]) -> list[int]:
    for line in (line for line in lines if id(line) not in uses):
        uses[id(line)] = set(variables_in([line]))
    return [i for i, line in enumerate(lines) if declaration.declares in uses[id(line)]]


def _assigns(line: Line, declaration: Line) -> bool:
    """Whether the line gives the scalar a value that does not depend on its old one."""
    name = variable(declaration.declares or 0)
    return line.text.startswith(f"{name} = ") and line.text.count(name) == 1


def _only_arm(declaration: Line, line: Line, uses: dict[int, set[int]]) -> list[Line] | None:
    """The one body of the line that uses the variable, if no value then has to last from run to run."""
    arms = [arm for arm in (line.body or [], line.orelse) if _users(declaration, arm, uses)]
    if len(arms) != 1 or variable(declaration.declares or 0) in line.text:
        return None
    first = arms[0][_users(declaration, arms[0], uses)[0]]
    return arms[0] if not line.is_loop or _assigns(first, declaration) else None
