"""The baseline that ``inferdiff compare`` names: a running server, or a file that ``inferdiff record`` wrote."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cached_property

from inferdiff.core.errors import Finding, NotRun, UsageError
from inferdiff.core.listed_scores import BaselineSequence
from inferdiff.core.paths import user_path
from inferdiff.core.trace import Precision
from inferdiff.engines.recorded import reading
from inferdiff.engines.recorded.recording import entries_of
from inferdiff.engines.server.describing import with_ids
from inferdiff.engines.server.served import Served
from inferdiff.models.urls import is_url


class RecordedBaseline:
    """A server is recorded on the spot, so both kinds are read in one way. Nothing is opened before a check asks."""

    def __init__(self, name: str, timeout: float, seed: int) -> None:
        self._name = name
        self._timeout = timeout
        self._seed = seed

    def vocabulary(self) -> int | None:
        return self._served.vocabulary

    def sequences(self, count: int) -> Iterator[BaselineSequence]:
        for where, fields in self._entries(count):
            if reading.AGAIN not in fields:  # sampled tokens would part from the server's at once
                raise UsageError(f"{where} is not from `inferdiff record`. Other scores are compared with their model.")
            if record := reading.record_of(where, fields, Precision.plain("float32")):
                yield BaselineSequence(record, reading.listed_again(where, fields))

    @cached_property
    def _served(self) -> Served:
        return with_ids(self._name, self._timeout) if is_url(self._name) else reading.server_of(self._name)

    def _entries(self, count: int) -> Iterator[tuple[str, reading.Fields]]:
        if not is_url(self._name):
            yield from reading.entries(user_path(self._name))
            return
        try:
            for entry in entries_of(self._served, count, self._timeout, self._seed):
                yield "The baseline's reply", json.loads(json.dumps(entry))
        except Finding as finding:  # no fault of the candidate
            raise NotRun(f"the baseline failed: {finding.reason}") from finding
