"""Render a finding's script from its engine's templates. ``engines/scripts.py`` describes those."""

from __future__ import annotations

import json
import re
import shlex
from typing import Any

import jinja2
from markupsafe import Markup

from inferdiff.core.errors import HANG
from inferdiff.core.results import Result
from inferdiff.diagnose.reproduce import source
from inferdiff.engines.registry import CATALOG
from inferdiff.engines.scripts import SUFFIX, NeedsInferdiff, Script
from inferdiff.report import repro

KEY = "reproducer"
"""Where a result's details hold the facts for its script."""
VERSION = 3
"""The version of those facts."""

_LONGEST_LITERAL = 72
"""Characters. A longer value goes to the data file."""
_LINES_OF_THE_REASON = 3


def script_for(engine: str) -> Script:
    if engine not in CATALOG:
        raise NeedsInferdiff("its engine is not known here")
    if not CATALOG[engine].script:
        raise NeedsInferdiff("its engine is driven through an adapter that has no templates for a script")
    return Script.of(CATALOG[engine].script)


def title(result: Result) -> str:
    engine = CATALOG[result.engine].title if result.engine in CATALOG else result.engine
    outcome = "crashes" if result.verdict == "crashed" else "fails"
    return f"{engine} {outcome} on {result.model}: {result.check.replace('_', ' ')}"


def standalone(result: Result, stem: str) -> repro.Reproducer:
    """The script ``STEM.py`` with its data files. Raises ``NeedsInferdiff`` if the finding can have none."""
    facts = _facts_of(result)
    script = script_for(result.engine)
    steps, model = facts["steps"], facts["model"]
    assertion = steps["assertion"] or {"template": None, "expected": {}, "fits_any_model": True}
    saved_model = repro.TinyModel(model["tiny"], model["name"]) if model and "tiny" in model else None
    templates = _Templates(script, stem)
    values = {
        "call": steps["arguments"],
        "method": steps["method"],
        "setup": steps["setup"],
        "row": steps["row"],
        "assertion": assertion["template"],
        "expected": assertion["expected"],
        "crash": None if steps["assertion"] else _crash_of(result),
        "engine": facts["engine"],
        "device": result.device,
        "dtype": result.dtype,
        "model": model and model["name"],
        "saved_model": saved_model and saved_model.place,
        "finding": repro.to_replay(result),
        "title": title(result),
        "reason": result.reason,
        "model_argument": script.model_argument,
        "fits_any_model": _fits_any_model(assertion, result.dtype),
        "variables": dict(CATALOG[result.engine].environment),
    }
    body = templates.render("body", values)
    head = templates.render("head", values | {"has_data": bool(templates.data)})
    standard_imports, other_imports, code = source.split_imports(f"{head}\n{body}")
    parts = {"standard_imports": standard_imports, "other_imports": other_imports, "code": code}
    text = source.tidied(templates.render("script", values | parts))
    return repro.Reproducer(text, templates.data_files(), saved_model, python=facts.get("python"))


def _facts_of(result: Result) -> dict[str, Any]:
    facts: dict[str, Any] = result.details.get(KEY) or {"unknown": "its model was not at hand"}
    if reason := facts.get("unknown"):
        raise NeedsInferdiff(reason)
    if facts.get("version") != VERSION:
        raise NeedsInferdiff("another release of inferdiff stored the facts of its model")
    return facts


def _fits_any_model(assertion: dict[str, Any], dtype: str) -> bool:
    """Below float32, a tolerance is close to one model's noise. Another model, such as one with experts, exceeds it."""
    has_a_tight_tolerance = "tolerance" in assertion["expected"] and dtype != "float32"
    return bool(assertion["fits_any_model"]) and not has_a_tight_tolerance


def _crash_of(result: Result) -> dict[str, Any]:
    """How the script tells the reported crash from any other failure."""
    cause = (result.kind or "").removeprefix("crash:")
    if result.kind == HANG:
        return {"seconds": result.run["timeout"]}
    if cause == "exit" or re.fullmatch("SIG[A-Z]+", cause):
        return {"signal": None if cause == "exit" else cause}
    raised = result.details.get("raised")
    if not raised:
        raise NeedsInferdiff("the engine ended in a way that a script cannot tell from others")
    # The longest run of words, since names and sizes change from model to model.
    words = max(re.findall(r"[a-z]+(?: [a-z]+)+", raised["message"]), key=len, default="")
    return {"error": raised["type"], "words": words}


class _Templates:
    """An engine's templates, and the data that rendering them has set aside for one script."""

    def __init__(self, script: Script, stem: str) -> None:
        self.data: dict[str, Any] = {}
        self._own_files: dict[str, Any] = {}
        self._stem = stem
        # With autoescape, Jinja marks what its macros write as safe. All else goes through `finalize`.
        self._jinja = jinja2.Environment(
            loader=jinja2.FileSystemLoader(script.folders),
            autoescape=True,
            finalize=_as_source,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        self._jinja.filters |= {
            "data": self._inline_or_set_aside,
            "mention": self._inline_or_its_place,
            "file": self._in_a_file_of_its_own,
            "code": lambda text: Markup(source.name(text)),
            "comment": lambda text: Markup(source.printable(text)),
            "shell": lambda text: Markup(source.printable(shlex.quote(text))),
            "prose": lambda text, most_lines=_LINES_OF_THE_REASON: Markup(source.paragraph(text, most_lines)),
        }

    def render(self, name: str, values: dict[str, Any]) -> str:
        return self._jinja.get_template(f"{name}{SUFFIX}").render(values)

    def data_files(self) -> dict[str, str]:
        """The text of each file by its name. The script's own data have one line for each value."""
        files = {name: f"{json.dumps(content)}\n" for name, content in self._own_files.items()}
        if self.data:
            lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(content)}" for name, content in self.data.items())
            files[f"{self._stem}.json"] = f"{{\n{lines}\n}}\n"
        return files

    def _inline_or_set_aside(self, content: Any, name: str) -> Markup:
        inline = source.literal(content)
        if len(inline) <= _LONGEST_LITERAL:
            return Markup(inline)
        if self.data.setdefault(name, content) != content:
            raise ValueError(f"two values are named {name!r}")
        return Markup(f"DATA[{source.literal(name)}]")

    def _inline_or_its_place(self, content: Any, name: str) -> Markup:
        """For a comment: a short value itself, or else where ``data`` puts it under this name."""
        inline = source.literal(content)
        if len(inline) <= _LONGEST_LITERAL:
            return Markup(inline)
        return Markup(f"what {self._stem}.json has under {source.literal(name)}")

    def _in_a_file_of_its_own(self, content: Any, label: str) -> str:
        """Returns the file's name. It is for what another program reads too, such as the body of a request."""
        name = f"{self._stem}.{label}.json"
        self._own_files[name] = content
        return name


def _as_source(content: Any) -> Markup:
    return content if isinstance(content, Markup) else Markup(source.literal(content))
