"""The step of action.yml that runs a check. Its inputs come as variables, so that no shell reads them."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path


def inferdiff(*arguments: str) -> int:
    return subprocess.run([sys.executable, "-P", "-m", "inferdiff", *arguments]).returncode


def words_of(name: str) -> list[str]:
    try:
        return shlex.split(os.environ[name.upper()])
    except ValueError as error:
        raise ValueError(f"The input `{name}` is not a list of words as a shell would read it: {error}.") from None


def arguments_of_the_run(out: str) -> list[str]:
    """Raises ValueError for inputs that do not go together."""
    model = os.environ["MODEL"]
    reference = os.environ["REFERENCE"]
    options = words_of("arguments")
    command = words_of("command")
    if "--" in options:
        raise ValueError("The input `arguments` has --. Give a launch command as the input `command`.")
    if command and reference:
        raise ValueError("The input `command` takes no `reference`. Choose one with --against in `arguments`.")
    if not command and not model:
        raise ValueError("Give the input `model` or the input `command`.")
    # A name that starts with a dash must not be read as an option.
    names = [f"./{name}" if name.startswith("-") else name for name in (reference, model) if name]
    arguments = ["compare" if reference else "check", *names, *options, f"--out={out}"]
    return [*arguments, "--", *command] if command else arguments


def run(out: str) -> int:
    try:
        return inferdiff(*arguments_of_the_run(out))
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2


def main() -> int:
    out = os.environ["OUT"]
    results = Path(out, "results.jsonl")
    summary = Path(out, "summary.md")
    before = results.exists() and results.stat().st_mtime_ns
    code = run(out)
    markdown = "## inferdiff: No verdict\n\nThe step's log says why.\n"
    if results.exists() and results.stat().st_mtime_ns != before:
        inferdiff("report", f"--markdown={summary}", "--", out)
        markdown = summary.read_text(encoding="utf-8") if summary.exists() else markdown
    code = code if code in (0, 1) else 2
    for name, text in (("GITHUB_STEP_SUMMARY", markdown), ("GITHUB_OUTPUT", f"exit-code={code}\n")):
        with Path(os.environ[name]).open("a", encoding="utf-8") as file:
            file.write(text)
    return code


if __name__ == "__main__":
    raise SystemExit(main())
