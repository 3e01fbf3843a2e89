"""Where the results of a run go: into its folder as they come, and into its report at the end."""

from __future__ import annotations

import uuid
from datetime import UTC, datetime

from inferdiff.core.options import Options
from inferdiff.core.results import Result
from inferdiff.diagnose import reproduce
from inferdiff.report.folder import OutputFolder
from inferdiff.report.html import write_report
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary
from inferdiff.runner.acceptance import Acceptance
from inferdiff.runner.earlier import remember


class ResultWriter:
    def __init__(self, options: Options, started: datetime) -> None:
        self._options = options
        self._acceptance = Acceptance(options)
        self._folder = OutputFolder(options.out, reproduce.reproducer)
        self._run = {
            "id": f"{started.astimezone(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:6]}",
            "started": started.isoformat(timespec="seconds"),
        }

    def add(self, result: Result) -> None:
        self._acceptance.saw(result)
        warnings = self._acceptance.warnings()  # so far: the last result of a run has its final ones
        result.run = self._run | result.run | ({"warnings": warnings} if warnings else {})
        self._folder.add(result)
        remember(self._folder.path, result)

    def finish(self) -> tuple[Summary, str]:
        """Write the report. Returns the summary, also as text for the terminal."""
        options, folder = self._options, self._folder.path
        summary = Summary(self._folder.results, one_shard=bool(options.shard and options.shard[1] > 1))
        text = format_summary(summary, folder, write_report(summary, folder))
        if summary.one_shard and options.shard:
            text += "\nThis is shard {}/{}. `inferdiff report` on all of them gives the verdict.".format(*options.shard)
        return summary, "\n\n".join(filter(None, [options.settings_note, text]))

    def leave_empty(self, why: str) -> None:
        self._folder.leave_empty(why)

    def close(self) -> None:
        self._folder.close()
