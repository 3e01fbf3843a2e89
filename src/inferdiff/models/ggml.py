"""A legacy GGML file, as the ggml examples wrote it for GPT-2 and for GPT-J, whose layout CodeGen shares."""

from __future__ import annotations

import struct
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.models import facts
from inferdiff.models.artifact import Artifact
from inferdiff.models.facts import Fact, Facts


class GgmlFile(Artifact):
    def __init__(self, path: Path) -> None:
        self.path = path
        size = path.stat().st_size
        with path.open("rb") as file:
            try:
                header = struct.unpack("<4x8i", file.read(36))
                self.vocabulary, self.context = header[:2]
                # The file names no architecture. The vocabulary's size follows the header, which GPT-J has one longer.
                at = next((at for at in (6, 7) if self.vocabulary // 2 < header[at] <= self.vocabulary), None)
                if at is None:
                    raise UsageError(f"{path} is a GGML file, but not of GPT-2, GPT-J or CodeGen.")
                self.model_type = "gpt2" if at == 6 else "gptj"
                file.seek(4 * (at + 2))
                for _ in range(header[at]):
                    file.seek(struct.unpack("<I", file.read(4))[0], 1)
            except struct.error as error:
                raise UsageError(f"{path} is cut off.") from error
            if file.tell() > size:
                raise UsageError(f"{path} is cut off.")

    def facts(self) -> Facts:
        return {facts.CONTEXT: Fact(self.context, "n_ctx")}
