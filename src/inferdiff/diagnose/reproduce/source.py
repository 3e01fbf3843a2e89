"""Write values and prose as Python source. Whatever they hold, they stay data."""

from __future__ import annotations

import itertools
import re
import sys
import textwrap
from collections import defaultdict
from typing import Any

_WIDTH = 116
_IMPORT = re.compile(r"^ *(?:from ([\w.]+) )?import ([\w., ]+)\n", re.MULTILINE)
"""An import on a line of its own. One with a comment after it stays where it is."""


def literal(value: Any) -> str:
    """JSON data as a Python expression on one line, in printable ASCII."""
    if isinstance(value, str):
        return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        pairs = [f"{literal(key)}: {literal(member)}" for key, member in value.items()]
        return f"{{{', '.join(pairs)}}}"
    if value is None or isinstance(value, int | float):
        return repr(value)
    raise TypeError(f"a script cannot hold {value!r}")


def name(text: str) -> str:
    """The text itself, once it is certain to be a name or a dotted one."""
    if not all(part.isidentifier() for part in text.split(".")):
        raise ValueError(f"{text!r} is no name")
    return text


def printable(text: str) -> str:
    """The text on one line, with an escape for each character that could end a comment or move a cursor."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def paragraph(text: str, most_lines: int | None = None) -> str:
    """The text as wrapped lines of a docstring."""
    text = printable(text)
    width = _WIDTH - min(text.count("\\"), _WIDTH // 2)  # room to escape each backslash
    lines = textwrap.wrap(text, width, max_lines=most_lines, placeholder=" ...", break_on_hyphens=False)
    return "\n".join(lines).replace("\\", "\\\\").replace('"""', r"\"\"\"")


def split_imports(code: str) -> tuple[list[str], list[str], str]:
    """The code's imports of the standard library, its other imports, and the rest of it."""
    modules = set()
    names_by_module = defaultdict(set)
    for from_module, names in _IMPORT.findall(code):
        if from_module:
            names_by_module[from_module].update(names.split(", "))
        else:
            modules.add(names)
    lines = [f"import {module}" for module in sorted(modules)]
    lines += [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(names_by_module.items())]
    standard = [line for line in lines if re.split("[ .]", line)[1] in sys.stdlib_module_names]
    others = [line for line in lines if line not in standard]
    return standard, others, _IMPORT.sub("", code)


def tidied(code: str) -> str:
    """The code with one blank line between paragraphs, and two around each top-level function."""
    paragraphs = re.split(r"\n{2,}(?=\S)", code.strip())
    text = paragraphs[0]
    for before, after in itertools.pairwise(paragraphs):
        is_beside_a_definition = any(re.search(r"^(def|class) ", part, re.MULTILINE) for part in (before, after))
        text += "\n\n\n" if is_beside_a_definition else "\n\n"
        text += after
    return re.sub(r":\n\n+(?= )", ":\n", text) + "\n"
