"""What a bundle says of itself, and where its files lie."""

from __future__ import annotations

import json
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from acceptance import Refusal

FORMAT = 1
FILE_NAME = "bundle.json"
PROJECT = "project"
WHEELS = "wheels"
REQUIREMENT = "inferdiff[outlines]"


@dataclass(frozen=True)
class Manifest:
    commit: str
    dirty: bool
    """Whether the files differed from the commit."""
    python: str
    """The release of Python that the wheels are for."""
    transformers: str
    """The pinned release, which is among the wheels."""

    def write(self, bundle: Path) -> None:
        (bundle / FILE_NAME).write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n")


def read_manifest(bundle: Path) -> Manifest | None:
    """The bundle's manifest, or None if this folder is no bundle."""
    file = bundle / FILE_NAME
    if not file.exists():
        return None
    try:
        stored = json.loads(file.read_bytes())
        if stored.pop("format") == FORMAT:
            return Manifest(**stored)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(f"{file} is damaged. Unpack the bundle again.") from error
    raise Refusal(f"{file} belongs to another bundle than these scripts. Unpack the bundle into an empty folder.")


def git(checkout: Path, *arguments: str) -> str:
    try:
        return subprocess.run(["git", *arguments], cwd=checkout, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise Refusal(f"git cannot tell the commit of {checkout}. It must be a checkout with a commit.") from error


def state_of(checkout: Path) -> tuple[str, bool]:
    """The commit, and whether the files differ from it."""
    changes = git(checkout, "status", "--porcelain", "--untracked-files=normal")
    return git(checkout, "rev-parse", "HEAD").strip(), bool(changes)
