"""Known issues: what is understood about a finding. They explain it, and only the user's settings accept it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from inferdiff.core.errors import Finding, UsageError
from inferdiff.core.failures import raised
from inferdiff.core.results import SERVED_BY, TENSOR_TYPE, Result
from inferdiff.core.words import quoted
from inferdiff.engines.registry import BUILT_IN
from inferdiff.resources import FIXTURES
from inferdiff.settings.toml_files import listed, read_toml, require_format, validate

FORMAT = 1
PACKAGED = FIXTURES / "known_issues.toml"
ALL_PACKAGED = "packaged"
"""Stands for every packaged issue in a list of accepted ones."""


@dataclass(frozen=True)
class Issue:
    """One known issue, with the conditions under which it explains a finding. See docs/reference/files.md."""

    id: str
    engine: str
    versions: str
    cause: str
    checks: tuple[str, ...]
    status: str = "fault"
    package: str = ""
    model_types: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    signs: tuple[str, ...] = ()
    signs_in: tuple[str, ...] = ()
    error: str = ""
    reason: str = ""
    workaround: str = ""

    def concerns(self, result: Mapping[str, Any], model_type: str | None) -> bool:
        """Whether the issue speaks of this check on this model, whatever its release and its outcome."""
        mixes = [f"{dtype}_*" for dtype in self.dtypes if dtype.endswith("_k")]  # q4_k stands for q4_k_m too
        pairs = (
            (self.checks, result["check"]),
            (self.model_types, model_type or ""),
            (self.models, result["model"]),
            (self.devices, result["device"].partition(":")[0]),
        )
        dtypes = filter(None, (result["dtype"], result.get(TENSOR_TYPE)))
        return (
            self.engine in (result["engine"], result.get(SERVED_BY))
            and any(_fits((*self.dtypes, *mixes), dtype) for dtype in dtypes)
            and all(_fits(patterns, value) for patterns, value in pairs)
        )

    def explains(self, check: str, finding: Finding | Result, environment: Mapping[str, str]) -> bool:
        """Whether a finding of a check that the issue ``concerns`` is this issue, in these releases."""
        if not self._covers_release(environment) or not _fits(self.kinds, finding.kind or ""):
            return False
        if _fits(self.signs_in, check) and not finding.tags >= set(self.signs):
            return False
        return self.reason in _one_line(finding.reason) and self.error in _one_line(raised(finding.details))

    def _covers_release(self, environment: Mapping[str, str]) -> bool:
        if self.versions == "*":
            return True
        try:
            release = Version(environment.get(self.package or self.engine, ""))
        except InvalidVersion:
            return False
        return SpecifierSet(self.versions).contains(release, prereleases=True)

    def stored(self) -> dict[str, str]:
        """The part of the issue that a result stores."""
        kept = {name: getattr(self, name) for name in ("id", "status", "cause", "workaround")}
        kept["versions"] = f"{self.package or self.engine} {self.versions}"
        return {name: value for name, value in kept.items() if value}


_LISTS = [field.name for field in fields(Issue) if field.type == "tuple[str, ...]"]
_NEEDED = [field.name for field in fields(Issue) if field.default is MISSING]

# JSON schemas, with the messages that ``validate`` raises:
_LACKS = "{where} lacks its {key}."
_TEXT = {"type": "string", "message": "{where}: {key} must be text, in quotes."}
_ITEM = _TEXT | {"pattern": r"\S", "message": "{where}: {key} must be a list of texts, each in quotes and not empty."}
_TEXTS = _ITEM | {"type": ["array", "string"], "items": _ITEM}
_STATUS = {"enum": ["fault", "documented"], "message": "{where}: its status is fault or documented, and not {value!r}."}
_ISSUE = {
    "properties": {
        **{field.name: _TEXTS if field.name in _LISTS else _TEXT for field in fields(Issue)},
        "status": _STATUS,
    },
    "required": _NEEDED,
    "allOf": [{"properties": {name: {"minLength": 1, "minItems": 1, "message": _LACKS} for name in _NEEDED}}],
    "message": _LACKS,
}
_TABLE = {"type": "object", "message": "{where}: start each issue with [[issue]], in double brackets."}
_FILE = {"properties": {"format": {}, "issue": _TABLE | {"type": "array", "items": _TABLE}}}


def read_issues(paths: Iterable[Path]) -> list[Issue]:
    issues: dict[str, tuple[Issue, Path]] = {}
    for path in {path.resolve(): path for path in paths}.values():
        stored = read_toml(path)
        require_format(stored, FORMAT, str(path), needed=True)
        validate(stored, _FILE, str(path))
        for number, entry in enumerate(stored.get("issue", []), start=1):
            issue = _issue(entry, f"{path}, issue {number}")
            if issue.id in issues:
                raise UsageError(f"{path}, issue {number}: the id {issue.id!r} is taken in {issues[issue.id][1]}.")
            issues[issue.id] = issue, path
    return [issue for issue, _ in issues.values()]


def _issue(entry: dict[str, Any], where: str) -> Issue:
    given: dict[str, Any] = {name.replace("-", "_"): value for name, value in entry.items()}
    given |= {name: _one_line(text) for name, text in given.items() if name not in _LISTS and type(text) is str}
    validate(given, _ISSUE, where)
    given |= {name: tuple(map(str.strip, listed(given.get(name, [])))) for name in _LISTS}
    issue = Issue(**given)
    if issue.id == ALL_PACKAGED:
        raise UsageError(f"{where}: the id {ALL_PACKAGED!r} is reserved.")
    if issue.engine not in BUILT_IN and not _may_name_an_adapter(issue.engine):
        allowed = f"one of {', '.join(BUILT_IN)} or an adapter's name in lower case"
        raise UsageError(f"{where}: its engine is {allowed}, and not {issue.engine!r}.")
    try:
        for specifier in SpecifierSet("" if issue.versions == "*" else issue.versions):
            specifier.contains("1")  # only now are its numbers read
    except ValueError as error:
        advice = 'write "==5.2.0", ">=5.2,<5.3" or "*"'
        raise UsageError(f"{where}: {quoted(issue.versions)} is no range of versions: {advice}.") from error
    return issue


def _may_name_an_adapter(engine: str) -> bool:
    """Whether a name can be an adapter's. One that is close to a built-in engine's is a slip, unless it is installed.

    Any other need not be installed, since one file serves runs under many interpreters.
    """
    if engine != engine.lower():
        return False
    if not difflib.get_close_matches(engine, BUILT_IN, cutoff=0.85):
        return True
    return engine in {point.name.lower() for point in metadata.entry_points(group="inferdiff.engines")}


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _fits(patterns: tuple[str, ...], value: str) -> bool:
    """Whether a value matches any pattern, or there is none. Only ``*`` is special: check names hold brackets."""
    expressions = [".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns]
    return not expressions or any(re.fullmatch(expression, value) for expression in expressions)
