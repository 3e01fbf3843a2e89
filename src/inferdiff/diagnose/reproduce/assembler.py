"""Turn the steps of a script into one file that holds every definition that they use, and no other."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from inferdiff.diagnose.reproduce import literals
from inferdiff.diagnose.reproduce.definitions import Edit, Import, edited, free_names, read, span, trimmed
from inferdiff.engines.expressions import Code, Named, NeedsInferdiff, Symbol, call

JUDGING = Code("")
"""A step after which the engine has done its work. A comment tells the reader where its definitions end."""
_EXIT_2 = "sys.excepthook = lambda *error: (traceback.print_exception(*error), sys.exit(2))"
_BANNER = "# The rest only judges the output. It is copied from inferdiff, which found this."
_ALWAYS = (Import("sys", None, None), Import("traceback", None, None))


class _Copy(NamedTuple):
    text: str
    uses: list[tuple[Symbol, ast.expr]]
    imports: list[Import]
    bodies: list[range]
    """The lines that run only when a function is called."""


_COPIES: dict[object, _Copy] = {}


class _Main:
    """The function ``main``, and the constants above it. Its steps come in the order in which they are needed."""

    def __init__(self, steps: Sequence[Any], ending: Any, names: Mapping[Symbol, str]) -> None:
        self._names = names
        self.symbols: list[Symbol] = []
        self.cases: dict[Symbol, list[Mapping[str, Any]]] = defaultdict(list)
        self.named: set[str] = {"main"}
        self.constants: list[str] = []
        self.lines: list[str] = []
        self.calling: list[Symbol] | None = None
        """The symbols before the step ``JUDGING``, if there is one."""
        for step in steps[:-1]:
            if step is JUDGING:
                self.calling = list(self.symbols)
            source = self._source(step)
            self.lines += [] if isinstance(step, Named) else [source]
        verdict = self._source(steps[-1])
        self.text = "def main():\n" + textwrap.indent("\n".join([*self.lines, f"return {verdict}"]), "    ")
        self.ending = f"sys.exit(1 if {self._source(ending)} else 0)"

    def _source(self, value: Any) -> str:
        if isinstance(value, Symbol):
            self.symbols.append(value)
            return self._names.get(value, value.name)
        if isinstance(value, Code):
            for symbol, case in value.cases:
                self.cases[symbol].append(case)
            return value.template.format(*map(self._source, value.parts))
        if isinstance(value, Named):
            if value.name not in self.named:
                self.named.add(value.name)
                self._define(value)
            return value.name
        if dataclasses.is_dataclass(value):
            own = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
            return self._source(call(type(value), **{each.name: given for each, given in own if given != each.default}))
        return literals.literal(value)

    def _define(self, named: Named) -> None:
        if not named.name.isupper():
            self.lines.append(f"{named.name} = {self._source(named.value)}")
            return
        self.constants += [f"# {line}" for line in literals.prose(named.comment).splitlines()]
        if isinstance(named.value, Code):
            self.constants.append(f"{named.name} = {self._source(named.value)}")
        else:
            self.constants.append(literals.assignment(named.value, named.name))


class Assembler:
    """Definitions of the ``packages`` are copied, with a stand-in where one is named. All else is imported."""

    def __init__(self, packages: Iterable[str] = (), stand_ins: Mapping[Symbol, Symbol] | None = None) -> None:
        self._packages = {"inferdiff", *packages}
        self._stand_ins = stand_ins or {}

    def script(
        self, docstring: str, steps: Sequence[Any], ending: Any = None, environment: Iterable[tuple[str, str]] = ()
    ) -> str:
        """``main`` takes the steps and returns the last one. The script exits 1 if ``ending`` is true."""
        ending = ending or Code("main()")
        draft = _Main(steps, ending, {})
        copies = self._copies(draft)
        settings = [f"os.environ.setdefault({literals.literal(k)}, {literals.literal(v)})" for k, v in environment]
        imports = {*_ALWAYS, *(each for copy in copies.values() for each in copy.imports)}
        imports |= {Import("os", None, None)} if settings else set()
        names = _names(copies, draft.named | {each.alias or each.name or each.module for each in imports})
        main = _Main(steps, ending, names)
        standard = {each for each in imports if each.module.partition(".")[0] in sys.stdlib_module_names}
        head = [
            f'"""{docstring}\n"""',
            "from __future__ import annotations",
            _statements(standard),
            "\n".join([_EXIT_2, *settings]),
            _statements(imports - standard),
            "\n".join(main.constants),
        ]
        blocks = ["\n\n".join(filter(None, head)), main.text]
        for at, symbol in enumerate(_in_order(main.symbols, copies)):
            text = _renamed(copies[symbol], symbol, names)
            if main.calling and at == len(_in_order(main.calling, copies)):
                blocks.append(_BANNER)
            if not any(re.match("def |class |@|#", each) for each in (text, blocks[-1])):
                text = blocks.pop() + text  # constants stand together
            blocks.append(text)
        script = "\n\n\n".join(block.rstrip() for block in [*blocks, main.ending]) + "\n"
        ast.parse(script, feature_version=(3, 10))
        return script

    def _copies(self, main: _Main) -> dict[Symbol, _Copy]:
        """A method is copied once its name is used as an attribute, and may then use further ones."""
        attributes = set(_attributes(main.text))
        while True:
            copies: dict[Symbol, _Copy] = {}
            waiting = list(main.symbols)
            while waiting:
                if (symbol := waiting.pop()) not in copies:
                    copies[symbol] = self._known_copy(symbol, attributes, main.cases[symbol])
                    waiting += [used for used, _ in copies[symbol].uses]
            if (seen := {name for copy in copies.values() for name in _attributes(copy.text)}) <= attributes:
                return copies
            attributes |= seen

    def _known_copy(self, symbol: Symbol, attributes: set[str], cases: Sequence[Mapping[str, Any]]) -> _Copy:
        """Most definitions are the same in every script, and parsing them takes most of the time."""
        if cases:
            return self._copy(symbol, attributes, cases)
        text = read(symbol.module).defined.get(symbol.name, "")
        methods = frozenset(attributes.intersection(re.findall(r"def (\w+)", text)))
        if (key := (symbol, text, methods, *sorted(self._packages), *self._stand_ins.items())) not in _COPIES:
            _COPIES[key] = self._copy(symbol, attributes, cases)
        return _COPIES[key]

    def _copy(self, symbol: Symbol, attributes: set[str], cases: Sequence[Mapping[str, Any]]) -> _Copy:
        module = read(symbol.module)
        if not (text := module.defined.get(symbol.name)):
            raise NeedsInferdiff(f"{symbol.module} has no {symbol.name} for a script to call")
        bases = getattr(ast.parse(text).body[0], "bases", ())
        # A base class from a library may call any method.
        is_called = any(not self._symbol(symbol.module, ast.unparse(base)) for base in bases)
        text = trimmed(text, lambda name: is_called or name in attributes or name.startswith("__"), cases)
        tree = ast.parse(text)
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        copy = _Copy(text, [], [], [range(each.body[0].lineno, span(each)[1][0] + 1) for each in functions])
        if any(isinstance(node, ast.ImportFrom) and self._is_ours(node.module or "") for node in ast.walk(tree)):
            raise ValueError(f"{symbol.name} imports from its own package as it runs")
        for node, _ in free_names(tree):
            first, _dot, attribute = ast.unparse(node).partition(".")
            if used := self._symbol(symbol.module, first):
                if used.name not in read(used.module).defined:  # a module
                    used = self._symbol(f"{used.module}.{used.name}", attribute)
                    assert used, f"{symbol.name} uses the module {first} as a whole"
                elif isinstance(node, ast.Attribute):
                    node = node.value
                copy.uses.append((used, node))
            else:
                copy.imports.extend(module.imported.get(first, ()))
        return copy

    def _is_ours(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages

    def _symbol(self, module: str, name: str) -> Symbol | None:
        """Where a name of this module is defined, unless that is in a library."""
        if name in read(module).defined:
            return self._stand_ins.get(Symbol(module, name), Symbol(module, name))
        for each in read(module).imported.get(name, ()):
            if self._is_ours(each.module):
                assert each.name, f"{module} must import {each.module} with `from`"
                return self._symbol(each.module, each.name) or Symbol(each.module, each.name)
        return None


@functools.lru_cache(maxsize=1024)
def _attributes(text: str) -> frozenset[str]:
    return frozenset(node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))


@functools.lru_cache(maxsize=1024)
def _local_names(text: str) -> dict[tuple[int, int], frozenset[str]]:
    """For each place where a name from outside is used."""
    return {span(node)[0]: bound for node, bound in free_names(ast.parse(text))}


def _names(copies: Mapping[Symbol, _Copy], taken: set[str]) -> dict[Symbol, str]:
    """Each definition keeps its name, unless another has it, or a local variable would hide it where it is used."""
    hidden: dict[Symbol, set[str]] = defaultdict(set)
    for copy in copies.values():
        local = _local_names(copy.text)
        for used, node in copy.uses:
            hidden[used] |= local[span(node)[0]]
    names: dict[Symbol, str] = {}
    for symbol in _in_order([*copies][::-1], copies):
        parts = [*symbol.module.split("."), symbol.name]
        longer = ("_".join(parts[start:]) for start in reversed(range(len(parts))))
        unusable = {*taken, *hidden[symbol], *names.values(), *vars(builtins)}
        names[symbol] = next(name for name in longer if name not in unusable)
    return names


def _renamed(copy: _Copy, symbol: Symbol, names: Mapping[Symbol, str]) -> str:
    edits: list[Edit] = [(*span(node), names[used]) for used, node in copy.uses if ast.unparse(node) != names[used]]
    return re.sub(rf"(?m)^(def |class |){symbol.name}\b", rf"\g<1>{names[symbol]}", edited(copy.text, edits))


def _in_order(symbols: Iterable[Symbol], copies: Mapping[Symbol, _Copy]) -> list[Symbol]:
    """A function stands before those that it calls. All that is needed to define something stands before it."""
    seen: set[Symbol] = set()

    def visit(symbol: Symbol) -> Iterator[Symbol]:
        if symbol not in seen:
            seen.add(symbol)
            _, uses, _, bodies = copies[symbol]
            for used, node in uses:
                if not any(node.lineno in body for body in bodies):
                    yield from visit(used)
            yield symbol
            for used, _ in uses:
                yield from visit(used)

    return [each for first in symbols for each in visit(first)]


def _statements(imports: Iterable[Import]) -> str:
    whole, parts = set(), defaultdict(set)
    for module, name, alias in imports:
        renamed = f" as {alias}" if alias else ""
        if name is None:
            whole.add(f"import {module}{renamed}")
        else:
            parts[module].add(name + renamed)
    lines = (f"from {module} import {', '.join(sorted(parts[module]))}" for module in sorted(parts))
    return "\n".join([*sorted(whole), *lines])
