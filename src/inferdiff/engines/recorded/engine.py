"""A file of scores in the place of an engine. It answers no request, and gives what it holds."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import EngineInfo
from inferdiff.core.trace import Precision
from inferdiff.engines.recorded.reading import Record, entries, record_of


class RecordedEngine:
    def __init__(self, path: Path, precision: Precision, info: EngineInfo) -> None:
        self._path, self._precision, self.info = path, precision, info
        if not sum(1 for _ in self.records()):  # a fault in the last line should not cost the passes before it
            raise UsageError(f"{path} holds no scores.")

    def records(self) -> Iterator[Record]:
        for where, fields in entries(self._path):
            if record := record_of(where, fields, self._precision):
                self._require_fit(record)
                yield record

    def _require_fit(self, record: Record) -> None:
        size, context, length = self.info.vocabulary, self.info.context, len(record.prompt) + len(record.tokens)
        if (largest := max(*record.prompt, *record.tokens, 0 if record.top is None else record.top[0].max())) >= size:
            raise UsageError(f"{record.where} has the token id {largest:,}, and the model has {size:,} tokens.")
        if context and length - 1 > context:
            raise UsageError(f"{record.where} has {length:,} tokens, and the model's context is {context:,}.")
