"""``inferdiff bisect``."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.results import Result
from inferdiff.core.words import printable
from inferdiff.settings.flags import FLAG_NAMES, add_flags

if TYPE_CHECKING:
    from packaging.version import Version

    from inferdiff.cli.releases.findings import Trial

HELP = "find the release of a package in which a finding appeared, or was fixed"

_SKIP = 125
_CODES = {"good": 0, "bad": 1, "skip": _SKIP}
_ABORT = 128
_SEARCH_FLAGS = {"good": "good", "bad": "bad", "package": "package", "releases": "release", "beside": "with"}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each release tried is installed with pip and run, so its code runs with your rights. Exit code 0: found. "
        "125: skipped releases leave a range. 2: bad input. With --test, as `git bisect run` reads them: 0 good, "
        "1 bad, 125 cannot be tested, 128 bad input."
    )
    add = parser.add_argument
    add("results", metavar="DIR", type=Path, help="a folder with a results.jsonl")
    add("--finding", metavar="TEXT", action="append", default=[], help="part of its check, model or dtype; repeatable")
    add("--good", metavar="VERSION", help="a release without the finding, older or newer than the bad one")
    add("--bad", metavar="VERSION", help="a release with it (default: the one that it was found in)")
    add("--package", metavar="NAME", help="the package to vary (default: the engine's)")
    add("--release", metavar="VERSION", dest="releases", action="append", help="try only these between; repeatable")
    add("--with", metavar="PIN", dest="beside", action="append", help="install this too, such as 'numpy<2'; repeatable")
    add("--test", action="store_true", help="install nothing, and test only this environment or that of --python")
    add_flags(add, without=[name for name in FLAG_NAMES if name != "python"])


def refusal_code(arguments: Sequence[str]) -> int:
    """The exit code for bad input. ``git bisect run`` takes the usual 2 for a bad commit, and stops at 128."""
    return _ABORT if [*arguments[:1]] == ["bisect"] and "--test" in arguments else 2


def run(parsed: argparse.Namespace) -> int:
    from inferdiff.cli.releases import findings

    search_flags = [flag for name, flag in _SEARCH_FLAGS.items() if getattr(parsed, name) is not None]
    if parsed.test and search_flags:
        raise UsageError(f"--test tries one environment as it is, so it takes no --{search_flags[0]}.")
    if parsed.inferdiff_python and not parsed.test:
        raise UsageError("--python needs --test: a search makes an environment for each release.")
    finding = findings.choose(parsed.results, parsed.finding)
    if finding.run.get("command") and (parsed.inferdiff_python or not parsed.test):
        raise UsageError(
            "This finding is of a launch command, whose program inferdiff does not install. Build or install another "
            "release in its place, and try that with `inferdiff bisect DIR --test`, which starts the stored command."
        )
    print(printable(findings.label(finding)), flush=True)
    return _test(finding, parsed.inferdiff_python) if parsed.test else _search(finding, parsed)


def _test(finding: Result, python: str | None) -> int:
    from inferdiff.cli.releases import findings

    try:
        trial = findings.retry(finding, python)
    except Exception as error:  # inferdiff imports the checkout under test, which may be broken at this commit
        trial = findings.Trial("skip", first_line(error))
    print(_line(trial))
    return _CODES[trial.outcome]


def _search(finding: Result, parsed: argparse.Namespace) -> int:
    from inferdiff import cache
    from inferdiff.cli.releases import bisecting, findings, installing

    needed = installing.packages_of(finding.engine, finding.suite)
    package = needed[0] if parsed.package is None else installing.package_name(parsed.package)
    beside = [installing.requirement(pin) for pin in parsed.beside or ()]
    if any(installing.package_name(requirement.name) == package for requirement in beside):
        raise UsageError(f"--with cannot pin {package}, which is the package to vary.")
    if parsed.good is None:
        raise UsageError(f"Name a release of {package} without the finding, older or newer: --good VERSION.")
    bad_release = bisecting.recorded(finding.run, package) if parsed.bad is None else parsed.bad
    if bad_release is None:
        raise UsageError(f"The results do not say which {package} showed the finding: add --bad VERSION.")
    good = installing.version(parsed.good)
    bad = installing.version(bad_release)
    if good == bad:
        raise UsageError(f"{package} {good} cannot be both the good and the bad release.")
    releases = [*map(installing.version, parsed.releases)] if parsed.releases else installing.published(package)
    print(f"inferdiff: installing and running releases of {package}, under {cache.root()}", file=sys.stderr)

    def test(release: Version) -> Trial:
        trial = bisecting.under_release(package, release, needed, beside, functools.partial(findings.retry, finding))
        print(f"  {package} {release!s:<8} {_line(trial)}", flush=True)
        return trial

    change = bisecting.search(package, good, bad, releases, test)
    print(f"{change} Only the releases that you named were tried." if parsed.releases else change)
    return _SKIP if change.skipped else 0


def _line(trial: Trial) -> str:
    return printable(f"{trial.outcome:<4}  {' '.join(trial.reason.split())}")
