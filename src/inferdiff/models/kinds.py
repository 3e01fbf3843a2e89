"""A model's name, and what can be told of it before anything is opened."""

from __future__ import annotations

import re
from pathlib import Path

import webencodings

from inferdiff.core.errors import UsageError
from inferdiff.core.paths import user_path
from inferdiff.models import hub
from inferdiff.models.urls import address_of, is_url

KINDS = "A model is a hub id, a transformers or CTranslate2 folder, a GGUF or GGML file, a URL, or tiny:<model_type>"
_HOST_AND_PORT = re.compile(r"(?!tiny:)([^/]*@)?([\w.-]+|\[[0-9a-f:]+\]):\d+([/?].*)?")


class Name:
    def __init__(self, text: str) -> None:
        self.text = text
        self.start: bytes | None = None
        """The first bytes, if it names a file."""
        self.files: set[str] = set()
        """The names of the files in it, if it names a folder."""
        if is_url(text):
            address_of(text)  # before any message can repeat a secret in it
        elif _HOST_AND_PORT.fullmatch(text) and not Path(text).exists():
            raise UsageError("A server's URL starts with http:// or https://.")
        self.path = hub.gguf_file(text) or user_path(text)
        try:
            if text and not is_url(text) and self.path.is_dir():
                self.files = {path.name for path in self.path.iterdir()}
            elif not is_url(text) and self.path.is_file():
                with self.path.open("rb") as file:
                    self.start = file.read(64)
        except OSError as error:
            raise UsageError(f"Cannot read {text}: {error.strerror}.") from error

    @property
    def is_a_gguf_file(self) -> bool:
        return (self.start or b"").startswith(b"GGUF")

    @property
    def is_a_recording(self) -> bool:
        """Whether it is what ``inferdiff record MODEL URL`` writes."""
        text, _ = webencodings.decode(self.start or b"", "utf-8")
        return bool(re.match(r'\s*\{\s*"inferdiff":\s*"recording"', text))

    def why_no_model(self) -> str:
        """A message for a file that no engine takes for its own."""
        if not self.start:
            return f"{self.text} is empty."
        if self.start.startswith(b"version https://git-lfs"):
            return f"{self.text} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        if self.start[:4] in (b"tjgg", b"fmgg"):
            return f"{self.text} is in a llama.cpp format from before GGUF. Convert it to GGUF."
        if (self.path.parent / "config.json").is_file() and self.path.suffix.lower() != ".gguf":
            return f"{self.text} is one file of a model. Name its folder: {self.path.parent}"
        return f"{self.text} is neither a GGUF nor a GGML file. {KINDS}."
