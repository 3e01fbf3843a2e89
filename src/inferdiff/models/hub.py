"""Models on the Hugging Face hub: their names, and their files in the local cache."""

from __future__ import annotations

import fnmatch
import functools
import glob
import re
from collections.abc import Sequence
from pathlib import Path

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.words import some

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
CHECKPOINT = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.gguf)(?<!\.bin)(@\w[\w./-]*(?<!\.gguf))?")
_GGUF = re.compile(
    rf"(?P<host>(?:hf|huggingface)\.co/)?(?P<repository>{_REPOSITORY}(?:@\w[\w.-]*)?)"
    r"(?::(?P<tag>\w[\w.-]*)|/(?P<file>(?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf))?"
)
_DEFAULT_TYPE = "Q4_K_M"
"""What the hub gives Ollama for a name without a tag."""
_NOT_THE_MODEL = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")
"""Words in the names of projectors, calibration data and draft models, which llama.cpp passes over for a tag."""
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def download(name: str, patterns: Sequence[str], ignored: Sequence[str] = ("*/*",), advice: str = "") -> Path:
    """The folder with those files of ``owner/name`` or ``owner/name@revision``. Offline, it has what is cached."""
    import huggingface_hub
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    wanted = {"allow_patterns": list(patterns), "ignore_patterns": list(ignored)}
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision or None, **wanted))  # type: ignore[call-overload]
    except errors.GatedRepoError as error:
        raise UsageError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`.") from error
    except Exception as error:
        if cached := getattr(error, "snapshot_path", None):  # whoever needs a file that it lacks says which
            return Path(cached)
        raise UsageError(
            f"{name} is not a folder here, and the hub did not provide it ({first_line(error)}). "
            f"Check the name and the connection; a private model needs `hf auth login`. {advice}".rstrip()
        ) from error


def gguf_file(name: str) -> Path | None:
    """The GGUF file that a name on the hub stands for. ``None`` if it is no such name, or starts with a folder here.

    The name is ``owner/repo/file.gguf``, ``owner/repo:TAG`` as for llama.cpp, or ``hf.co/owner/repo[:TAG]`` as for
    Ollama. A tag is a type, such as Q4_K_M or UD-Q4_K_XL, or a file's name.
    """
    match = _GGUF.fullmatch(name)
    if not match or Path(name.partition("/")[0]).exists():
        return None
    tag = match["tag"]
    file = match["file"]
    if match["host"] and not file and tag in (None, "latest"):
        tag = _DEFAULT_TYPE
    if not tag and not file:
        return None
    try:
        return _downloaded(match["repository"], tag, file)
    except UsageError as error:  # a mistyped path looks like a name on the hub
        raise UsageError(f"There is no folder or file {name!r}. {error}") from error


@functools.cache
def _downloaded(repository: str, tag: str | None, file: str | None) -> Path:
    """The one GGUF file that has this tag or name, or the first of its parts.

    Where several files fit, llama.cpp takes the first. A check of the wrong one would mislead, so that is refused.
    """
    if tag and tag.endswith(".gguf"):
        file = tag
    if file:
        all_parts = _PART.sub(r"-*-of-\1.gguf", glob.escape(file))
        attempts = [[all_parts]]
        ignored = ["*mmproj*"]
    else:
        attempts = _patterns_of(str(tag))
        ignored = [f"*{word}*" for word in _NOT_THE_MODEL]
    for patterns in attempts:
        folder = download(repository, patterns, ignored)
        cached = (path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf"))
        fitting = (path for path in cached if _fits(path, patterns) and not _fits(path, ignored))
        firsts = sorted(path for path in fitting if not _PART.search(path) or "-00001-of-" in path)
        if len(firsts) > 1:
            raise UsageError(f"{repository} has several such files: {some(firsts)}. Name one: {repository}/{firsts[0]}")
        if firsts:
            return folder / firsts[0]
    raise UsageError(f"{repository} has no {file or f'GGUF file of the type {tag}'}, or it is not in the cache.")


def _patterns_of(tag: str) -> list[list[str]]:
    """Two lists of patterns: for files whose name ends with the tag, and for those that have it as a whole word."""
    either_case = "".join(f"[{char.lower()}{char.upper()}]" for char in tag)
    starts = (either_case, f"*[-./]{either_case}")
    at_the_end = [f"{start}{end}.gguf" for start in starts for end in ("", "-0*-of-0*")]
    anywhere = [f"{start}[-.]*.gguf" for start in starts]
    return [at_the_end, anywhere]


def _fits(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)
