"""A file of scores in the place of an engine. It answers no request, and gives what it holds."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import EngineInfo
from inferdiff.core.recorded_scores import Contents, Record, RecordedScores
from inferdiff.core.trace import Precision
from inferdiff.engines.recorded.reading import AGAIN, entries, record_of


class RecordedEngine:
    def __init__(self, path: Path, precision: Precision, info: EngineInfo, temperature: float) -> None:
        """Reads the whole file, since a fault in the last line should not cost the passes before it."""
        self.info = info
        contents = Contents()
        records = []
        for where, fields in entries(path):
            if AGAIN in fields and temperature != 1:
                raise UsageError(
                    f"{where} is from `inferdiff record`, which applies no temperature. Give --temperature 1."
                )
            if record := record_of(where, fields, precision, contents):
                self._require_fit(record)
                records.append(record)
        if not records:
            why = ": each of its tokens is masked, or has null" if contents.sequences else ""
            raise UsageError(f"{path} holds no scores{why}.")
        width = min(0 if record.top is None else record.top[0].shape[-1] for record in records)
        records = [replace(_narrowed(record, width), temperature=temperature) for record in records]
        self._scores = RecordedScores(records, contents)

    def recorded_scores(self) -> RecordedScores:
        return self._scores

    def _require_fit(self, record: Record) -> None:
        size = self.info.vocabulary
        context = self.info.context
        length = len(record.prompt) + len(record.tokens)
        largest = max(*record.prompt, *record.tokens, 0 if record.listed is None else record.listed[1].max())
        if largest >= size:
            raise UsageError(f"{record.where} has the token id {largest:,}, and the model has {size:,} tokens.")
        if context and length - 1 > context:
            raise UsageError(f"{record.where} has {length:,} tokens, and the model's context is {context:,}.")


def _narrowed(record: Record, width: int) -> Record:
    """The record with only the ``width`` likeliest tokens at each position.

    Sequences are pooled at one width. Cutting them later would lose a chosen token that has the last place.
    """
    if record.top is None or not width:
        return replace(record, top=None)
    return replace(record, top=(record.top[0][:, :width], record.top[1][:, :width]))
