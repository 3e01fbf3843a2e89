"""The rule for red: a known issue explains a finding, and the run stays red until the user accepts that issue."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from inferdiff.core.errors import Finding
from inferdiff.core.options import ACCEPTED_FLAG, Options
from inferdiff.core.results import SERVED_BY, TENSOR_TYPE, Result
from inferdiff.settings.known import ALL_PACKAGED, PACKAGED, Issue, read_issues


class Acceptance:
    def __init__(self, options: Options) -> None:
        self._issues = read_issues([PACKAGED, *options.known_issues])
        self._named = [name for name in options.accept if name != ALL_PACKAGED and not name.startswith(ACCEPTED_FLAG)]
        packaged = read_issues([PACKAGED]) if ALL_PACKAGED in options.accept else []
        self._accepted = {*self._named, *(issue.id for issue in packaged)}
        self._passed: dict[str, str] = {}
        self._seen: set[str] = set()

    def issue_of(
        self,
        identity: Mapping[str, Any],
        model_type: str | None,
        finding: Finding | Result,
        versions: Mapping[str, str],
    ) -> Issue | None:
        """The known issue that explains a finding. Of several that fit, it is an accepted one if there is any."""
        identity = {**identity, **{name: finding.details.get(name) for name in (SERVED_BY, TENSOR_TYPE)}}
        concerned = (issue for issue in self._issues if issue.concerns(identity, model_type))
        fitting = (issue for issue in concerned if issue.explains(identity["check"], finding, versions))
        return max(fitting, key=self.accepts, default=None)

    def accepts(self, issue: Issue | None) -> bool:
        return issue is not None and issue.id in self._accepted

    def explain(self, result: Result) -> None:
        """Note in a finding's result which known issue it is, and whether the user accepts that."""
        if not result.is_finding:
            return
        model_type = result.details.get("model_type")
        if issue := self.issue_of(vars(result), model_type, result, result.run["environment"]):
            result.known = issue.stored()
            result.accepted = self.accepts(issue)

    def saw(self, result: Result) -> None:
        """Keep what ``warnings`` needs of a result."""
        if result.known:
            self._seen.add(result.known["id"])
        if result.verdict != "pass":
            return
        for issue in self._issues:
            if issue.id in self._named and issue.concerns(vars(result), result.details.get("model_type")):
                self._passed.setdefault(issue.id, f"{result.check} passed on {result.model}")

    def warnings(self) -> list[str]:
        """Entries of the user's list that accept nothing. They are no error: a later release may drop an issue."""
        ids = [issue.id for issue in self._issues]
        warnings = []
        for name in self._named:
            if name not in ids:
                close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, ids, n=1))
                warnings.append(f"You accept {name}, but no known issue has that id.{close}")
            elif name in self._passed and name not in self._seen:
                warnings.append(f"You accept {name}, but {self._passed[name]}. The entry may be stale.")
        return warnings
