"""Cut text into the windows that a model's loss is measured on."""

from __future__ import annotations

import itertools
import random
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from inferdiff.core.errors import NotRun
from inferdiff.core.serving import ANY_VOCABULARY, IN_ANY_VOCABULARY
from inferdiff.core.trace import Tokens
from inferdiff.inputs.texts import list_texts, passages
from inferdiff.models.standard import Standard, frame_of
from inferdiff.models.text import Text

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles

WINDOW = 512
_SHORTEST = 32
_BLOCK = 100_000
"""How many characters are tokenized at once."""


@dataclass(frozen=True)
class Window:
    """A stretch of a document on which a model's loss is measured.

    The first half is context. The model is scored on each token after the middle one, as in llama-perplexity.
    """

    document: str
    tokens: Tokens

    @property
    def scored(self) -> int:
        return len(self.tokens) - len(self.tokens) // 2 - 1

    @property
    def targets(self) -> Tokens:
        return self.tokens[-self.scored :]


class Cutter:
    """Cuts files into windows of ``length`` tokens, each of which starts as the model's own texts do."""

    def __init__(self, files: ModelFiles, text: Text, length: int) -> None:
        if not text.can_encode:
            raise NotRun("the original has no tokenizer, so it cannot read text")
        self.standard = Standard(files, text)
        self._length = length
        self.opening: Tokens = tuple(frame_of(self.standard)[0])

    def text(self, paths: Sequence[Path]) -> Iterator[Window]:
        """All windows of each file in turn."""
        return itertools.chain.from_iterable(map(self._windows, list_texts(paths)))

    def code(self, folder: Path | None, seed: int, *, calibration: bool = False) -> Iterator[Window]:
        """A window of each file in a seeded order, then a second of each, and so on.

        The default is Python's standard library. A quarter of its files is kept apart for ``calibration``.
        """
        files = list_texts([folder]) if folder else _library(lambda index: (index % 4 == 0) == calibration)
        random.Random(seed).shuffle(files)
        for rank in itertools.count():
            with_more = []
            for file in files:
                # The first window of a file is mostly its licence and imports, so it comes last.
                windows = list(itertools.islice(self._windows(file), rank + 2))
                if len(windows) == rank + 2:
                    yield windows[-1]
                    with_more.append(file)
                elif len(windows) == rank + 1:
                    yield windows[0]
            files = with_more
            if not files:
                return

    def _windows(self, file: Path) -> Iterator[Window]:
        """The windows of a file. A rest that does not fill one is dropped, unless it is the whole file."""
        tokens: list[int] = list(self.opening)
        has_filled_one = False
        for _, block in passages(file, _BLOCK):
            tokens += self.standard.encode([block])[0].tolist()
            while len(tokens) >= self._length:
                yield Window(str(file), (*self.opening, *tokens[len(self.opening) : self._length]))
                tokens = tokens[self._length :]
                has_filled_one = True
        if not has_filled_one and len(tokens) >= _SHORTEST:
            yield Window(str(file), tuple(tokens))


def sequences_for(text: Text, vocabulary: int, length: int, seed: int) -> Iterator[list[int]]:
    """Independent sequences without end: each from another file of Python's library, or noise for a tiny vocabulary."""
    draw = random.Random(seed)
    files = _library(lambda _: True) if text.reads_prose and vocabulary > 1000 else []
    for file in draw.sample(files, len(files)):
        source = file.read_text(encoding="utf-8", errors="replace")
        size = 8 * length  # in characters
        if len(source) > 2 * size:
            start = source.rfind("\n", 0, draw.randrange(size, len(source) - size)) + 1
            yield [token for token in text.encode_text(source[start : start + size]) if token < vocabulary][:length]
    known = IN_ANY_VOCABULARY if vocabulary == ANY_VOCABULARY else min(vocabulary, 1000)
    ordinary = [token for token in range(known) if token > 2 and token not in text.control_ids]
    while True:
        yield draw.choices(ordinary, k=length)


def _library(keeps: Callable[[int], bool]) -> list[Path]:
    """Source files of Python's standard library. ``keeps`` chooses among them by their index."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
    folders = [root, *(path for path in root.iterdir() if path.is_dir() and path.name not in left_out)]
    files = sorted(file for folder in folders for file in folder.glob("*.py"))
    return [file for index, file in enumerate(files) if keeps(index)]
