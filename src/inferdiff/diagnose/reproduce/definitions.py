"""The top-level definitions of a module, read as text and trimmed for a script. The module is never imported."""

from __future__ import annotations

import ast
import functools
import importlib.util
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from inferdiff.core import trace

Place = tuple[int, int]
"""A line, counted from one, and a column in bytes."""
Edit = tuple[Place, Place, str]


class Import(NamedTuple):
    module: str
    name: str | None
    """``None`` where the module itself is imported."""
    alias: str | None


class Module:
    def __init__(self, name: str) -> None:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"there is no module {name}")
        text = Path(spec.origin).read_text(encoding="utf-8")
        self.defined: dict[str, str] = defaultdict(str)
        """The source of each name. A constant may be built in several statements."""
        self.imported: dict[str, list[Import]] = defaultdict(list)
        lines = text.split("\n")
        for node in ast.parse(text).body:
            if isinstance(node, ast.Import):
                for each in node.names:
                    bound = each.asname or each.name.partition(".")[0]
                    self.imported[bound].append(Import(each.name, None, each.asname))
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                for each in node.names:
                    self.imported[each.asname or each.name].append(Import(source, each.name, each.asname))
            elif together := _assigned_together(node):
                self.defined.update({name: f"{name} = {value}\n" for name, value in together})
            elif defined := _name_of(node):
                self.defined[defined] += "\n".join(lines[_first_line(node) - 1 : node.end_lineno]) + "\n"


read = functools.cache(Module)


def edited(text: str, edits: Iterable[Edit]) -> str:
    """An edit that lies within another is left out."""
    data, parts, done = text.encode(), [], 0
    starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]
    for start, end, new in sorted(edits):
        if (at := starts[start[0] - 1] + start[1]) >= done:
            parts += [data[done:at], new.encode()]
            done = starts[end[0] - 1] + end[1]
    return b"".join([*parts, data[done:]]).decode()


def span(node: ast.expr | ast.stmt) -> tuple[Place, Place]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def trimmed(text: str, is_used: Callable[[str], bool], cases: Sequence[Mapping[str, Any]]) -> str:
    """Without annotations, the methods that are not used, and the branches that none of the ``cases`` takes."""
    while cases and (edit := next(_dead_branches(ast.parse(text), cases), None)):
        text = edited(text, [edit])
    text = edited(text, _spare_parts(ast.parse(text), is_used))
    return re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n"


def free_names(node: ast.AST, bound: frozenset[str] = frozenset()) -> Iterator[tuple[ast.expr, frozenset[str]]]:
    """Each ``name`` or ``name.attribute`` that is not local, with the names that are local there."""
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        bound |= set(_bound_in(node))
    name = node.value if isinstance(node, ast.Attribute) else node
    if isinstance(name, ast.Name) and isinstance(node, ast.expr):
        if name.id not in bound and isinstance(name.ctx, ast.Load):
            yield node, bound
    else:
        for child in ast.iter_child_nodes(node):
            yield from free_names(child, bound)


def _bound_in(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.arg):
            yield child.arg
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif isinstance(child, ast.FunctionDef):
            yield child.name
        elif not isinstance(child, ast.Lambda):
            yield from _bound_in(child)


def _assigned_together(node: ast.stmt) -> list[tuple[str, str]]:
    """The names and values of ``A, B = 1, 2``."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)) if len(names) == len(values):
            return [(ast.unparse(name), ast.unparse(value)) for name, value in zip(names, values, strict=True)]
    return []


def _name_of(node: ast.stmt) -> str | None:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    target = target.value if isinstance(target, ast.Subscript) else target
    return target.id if isinstance(target, ast.Name) else None


def _first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _without(node: ast.stmt) -> Edit:
    return (_first_line(node), 0), ((node.end_lineno or 0) + 1, 0), ""


def _spare_parts(parent: ast.AST, is_used: Callable[[str], bool]) -> Iterator[Edit]:
    in_class = isinstance(parent, ast.ClassDef)
    for node in ast.iter_child_nodes(parent):
        if in_class and isinstance(node, ast.Expr) and node is not vars(parent)["body"][0]:  # a field's docstring
            yield _without(node)
        elif in_class and isinstance(node, ast.FunctionDef) and not is_used(node.name):
            yield _without(node)
            continue
        elif isinstance(node, ast.FunctionDef) and node.returns:
            for argument in (each for each in ast.walk(node.args) if isinstance(each, ast.arg)):
                argument.annotation = None
            yield span(node)[0], span(node.returns)[1], f"def {node.name}({ast.unparse(node.args)})"
        elif isinstance(node, ast.AnnAssign) and node.value and not in_class:
            yield span(node.target)[1], span(node.annotation)[1], ""
        yield from _spare_parts(node, is_used)


def _dead_branches(tree: ast.AST, cases: Sequence[Mapping[str, Any]]) -> Iterator[Edit]:
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.If) and all(_is_false(node.test, case) for case in cases):
                following = node.orelse[0] if node.orelse else None
                if isinstance(following, ast.If) and following.col_offset == node.col_offset:  # an elif
                    yield span(node.test)[0], span(following.test)[0], ""
                elif following is None and getattr(parent, "body", None) != [node]:
                    yield _without(node)


def _is_false(test: ast.expr, case: Mapping[str, Any]) -> bool:
    """A condition that needs anything but the case's values and the classes of settings may be true."""
    try:
        return not eval(ast.unparse(test), vars(trace) | dict(case))
    except (NameError, AttributeError):
        return False
