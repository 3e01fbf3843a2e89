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
_GGUF = re.compile(rf"({_REPOSITORY}(?:@\w[\w.-]*)?)(?::(\w+)|/((?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf))")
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
    """For ``owner/repo/file.gguf`` or ``owner/repo:Q4_K_M``, unless a folder here has the owner's name."""
    found = _GGUF.fullmatch(name)
    if not found or Path(name.partition("/")[0]).exists():
        return None
    try:
        return _downloaded(*found.groups())
    except UsageError as error:  # a mistyped path looks like a name on the hub
        raise UsageError(f"There is no folder or file {name!r}. {error}") from error


@functools.cache
def _downloaded(repository: str, kind: str | None, file: str | None) -> Path:
    if file:
        patterns = [_PART.sub(r"-*-of-\1.gguf", glob.escape(file))]
    else:
        either_case = "".join(f"[{char.lower()}{char.upper()}]" for char in kind or "")
        patterns = [f"*[-./]{either_case}{end}.gguf" for end in ("", "-0*-of-0*")]
    folder = download(repository, patterns, ["*mmproj*"])
    cached = (path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf") if "mmproj" not in path.name)
    fitting = (path for path in cached if any(fnmatch.fnmatchcase(path, each) for each in patterns))
    firsts = sorted(path for path in fitting if not _PART.search(path) or "-00001-of-" in path)
    if not firsts:
        raise UsageError(f"{repository} has no {file or f'GGUF file of the type {kind}'}, or it is not in the cache.")
    if len(firsts) > 1:
        raise UsageError(f"{repository} has several such files: {some(firsts)}. Name one: {repository}/{firsts[0]}")
    return folder / firsts[0]
