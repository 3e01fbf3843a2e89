"""Find the release in which a finding appeared, or was fixed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.version import Version

from inferdiff.cli.releases import installing
from inferdiff.cli.releases.findings import Trial
from inferdiff.core.errors import UsageError
from inferdiff.core.words import plural
from inferdiff.diagnose.bisect import boundary
from inferdiff.engines.registry import BUILT_IN


@dataclass(frozen=True)
class Change:
    """The two neighbouring releases, of those that could be tested, between which a finding came or went."""

    package: str
    before: Version
    after: Version
    skipped: Sequence[Version]
    """All the releases between the two."""
    fixed: bool

    def __str__(self) -> str:
        new, old = ("fixed", "bad") if self.fixed else ("bad", "good")
        last = f"The last {old} one is {self.before}."
        if not self.skipped:
            return f"The first {new} release is {self.package} {self.after}. {last}"
        return (
            f"The first {new} release of {self.package} is one of {', '.join(map(str, self.skipped))} and "
            f"{self.after}: {plural(len(self.skipped), 'release')} could not be tested. {last}"
        )


def recorded(run: dict[str, object], package: str) -> str | None:
    """The release of a package that a run had."""
    environment = run.get("environment")
    engines = [name for name, plugin in BUILT_IN.items() if package in plugin.packages[:1]]
    name = engines[0] if engines else package  # an engine's own package is recorded under the engine's name
    release = environment.get(name) if isinstance(environment, dict) else None
    return release if isinstance(release, str) else None


def under_release(
    package: str, release: Version, needed: Sequence[str], beside: Sequence[Requirement], run: Callable[[str], Trial]
) -> Trial:
    """Install a release, and try the finding under it. ``run`` takes the interpreter that has the release."""
    try:
        python = installing.install(package, release, needed, beside)
    except UsageError as error:
        lines = str(error).splitlines()
        errors = [line for line in lines if line.startswith("ERROR")]
        return Trial("skip", f"it does not install: {errors[0] if errors else lines[-1]}")
    trial = run(str(python))
    # Only an engine's own package is recorded as the worker has it.
    if trial.outcome != "skip" and trial.result and package == installing.packages_of(trial.result.engine, "")[0]:
        ran = recorded(trial.result.run, package)
        if ran and installing.version(ran).public != release.public:
            return Trial("skip", f"{package} {ran} ran in its place; is that on PYTHONPATH?")
    return trial


def search(
    package: str, good: Version, bad: Version, releases: Iterable[Version], test: Callable[[Version], Trial]
) -> Change:
    """Bisect the releases between two. Both ends are tested first: if one is not as claimed, no answer holds."""
    for release, claimed in ((bad, "bad"), (good, "good")):
        trial = test(release)
        if trial.outcome == "skip":
            raise UsageError(f"{package} {release} cannot be tested, so name another with --{claimed}.")
        if trial.outcome != claimed:
            what = "does not show" if claimed == "bad" else "also shows"
            raise UsageError(f"{package} {release} {what} the finding. Name another --{claimed} or --package.")
    oldest, newest = sorted((good, bad))
    between = {release for release in releases if oldest < release < newest}
    ordered = [oldest, *sorted(between), newest]
    is_like_the_newest = {"good": newest == good, "bad": newest == bad, "skip": None}
    before, after = boundary(len(ordered), lambda index: is_like_the_newest[test(ordered[index]).outcome])
    return Change(package, ordered[before], ordered[after], ordered[before + 1 : after], fixed=newest == good)
