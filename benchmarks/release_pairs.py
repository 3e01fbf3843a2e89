"""Pairs of published releases, one with a bug and the next with its fix, under the ordinary checks."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from from_tests import import_from_tests
from inferdiff.cli.releases import installing
from inferdiff.cli.releases.bisecting import under_release
from inferdiff.cli.releases.findings import Trial, trial
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.resources import FIXTURES
from inferdiff.settings.toml_files import read_toml, refuse_unknown, require_format

FORMAT = 1
PACKAGED = FIXTURES / "release_pairs.toml"


@dataclass(frozen=True)
class Pair:
    """A release that has a bug, the one that fixed it, and the check that shows it. The packaged file has details."""

    name: str
    package: str
    red: str
    green: str
    model: str
    check: str
    kind: str
    cause: str
    source: str
    engine: str = "transformers"
    dtype: str = "float32"

    def run(self, release: str) -> Trial:
        """Runs the whole check under the quick profile, as a user would. No stored input leads it to the bug."""
        suite, _, check = self.check.partition("/")
        if self.engine == "server":
            return self._served(release)
        options = Options([self.model], None, [suite], [self.check], [self.engine], device="cpu", dtypes=[self.dtype])
        return under_release(
            installing.package_name(self.package),
            installing.version(release),
            installing.packages_of(self.engine, suite),
            (),
            lambda python: trial(replace(options, python=python), check, self.kind),
        )

    def _served(self, release: str) -> Trial:
        """Runs the check on a build of llama-server from conda-forge, under the model's own template."""
        serving = import_from_tests("serving")
        suite, _, check = self.check.partition("/")
        with tempfile.TemporaryDirectory() as folder:
            file = serving.chat_file(Path(folder))
            program = serving.program_of(self.package, release)
            with serving.llama_server(file, "--jinja", program=program) as server:
                return trial(Options([server.url], self.model, [suite], [self.check], device="cpu"), check, self.kind)


def read_pairs(names: Sequence[str] = (), path: Path = PACKAGED) -> list[Pair]:
    """The pairs with these names, or all."""
    stored = read_toml(path)
    require_format(stored, FORMAT, str(path), needed=True)
    stored_fields = [field for field in fields(Pair) if field.name != "name"]
    pairs = {}
    for name, table in stored.get("pair", {}).items():
        where = f"The pair {name!r} of {path}"
        refuse_unknown(table, [field.name for field in stored_fields], where)
        for field in stored_fields:
            if not isinstance(table.get(field.name, field.default), str):
                raise UsageError(f"{where} needs its {field.name}, in quotes.")
        pairs[name] = Pair(name, **table)
    if unknown := [name for name in names if name not in pairs]:
        raise UsageError(f"There is no pair {unknown[0]!r}. The pairs are {', '.join(pairs)}.")
    return [pairs[name] for name in dict.fromkeys(names or pairs)]


def exit_code(outcomes: Sequence[tuple[Trial, Trial]]) -> int:
    """0 if each pair was red and then green, 1 if a release was the other, 2 if one gave no verdict."""
    if any(before.outcome == "good" or after.outcome == "bad" for before, after in outcomes):
        return 1
    return 0 if outcomes and all(trial.outcome != "skip" for both in outcomes for trial in both) else 2
