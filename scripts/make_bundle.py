"""Make one archive that runs inferdiff's acceptance on an x86-64 Linux host without a network."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from acceptance import Refusal
from acceptance.bundling import FOLDER, make

ROOT = Path(__file__).resolve().parents[1]


def _release(text: str) -> str:
    match = re.fullmatch(r"3\.([0-9]+)", text)
    if not match or int(match[1]) < 11:
        raise argparse.ArgumentTypeError(f"{text!r} is not a release of Python for inferdiff: use 3.11, 3.12 or later")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bundle", description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", type=_release, default="3.12", metavar="3.N", help="the host's (default: 3.12)")
    default = ROOT / f"dist/{FOLDER}.tar.gz"
    parser.add_argument("--out", type=Path, default=default, metavar="FILE", help=f"default: dist/{default.name}")
    given = parser.parse_args()
    try:
        if given.out.is_dir():
            raise Refusal(f"{given.out} is a folder. --out names the archive, such as {given.out / default.name}.")
        given.out.parent.mkdir(parents=True, exist_ok=True)
        manifest = make(ROOT, given.out, given.python)
    except (Refusal, OSError, KeyboardInterrupt) as error:
        print(f"bundle: {str(error) or 'Interrupted.'}", file=sys.stderr)
        return 2
    changes = " with uncommitted changes" if manifest.dirty else ""
    print(f"{given.out} has {given.out.stat().st_size / 1e6:.1f} MB, and holds commit {manifest.commit[:12]}{changes}.")
    print(f"On the host: tar -xzf {given.out.name} && {FOLDER}/accept")
    return 0


if __name__ == "__main__":
    sys.exit(main())
