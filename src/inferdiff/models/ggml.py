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
                places = [index for index in (6, 7) if self.vocabulary // 2 < header[index] <= self.vocabulary]
                if not places:
                    raise UsageError(f"{path} is a GGML file, but not of GPT-2, GPT-J or CodeGen.")
                size_index = places[0]
                self.model_type = "gpt2" if size_index == 6 else "gptj"
                file.seek(4 * (size_index + 2))
                for _ in range(header[size_index]):  # each token is its length and its bytes
                    file.seek(struct.unpack("<I", file.read(4))[0], 1)
            except struct.error as error:
                raise UsageError(f"{path} is cut off.") from error
            if file.tell() > size:
                raise UsageError(f"{path} is cut off.")

    def facts(self) -> Facts:
        return {facts.CONTEXT: Fact(self.context, "n_ctx")}
