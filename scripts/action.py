"""The step of action.yml that runs a check. Its inputs come as variables, so that no shell reads them."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path


def inferdiff(*arguments: str) -> int:
    return subprocess.run([sys.executable, "-P", "-m", "inferdiff", *arguments]).returncode


def main() -> int:
    model = os.environ["MODEL"]
    reference = os.environ["REFERENCE"]
    out = os.environ["OUT"]
    try:
        options = shlex.split(os.environ["ARGUMENTS"])
    except ValueError as error:
        print(f"The input `arguments` is not a list of words as a shell would read it: {error}.", file=sys.stderr)
        return 2
    results = Path(out, "results.jsonl")
    summary = Path(out, "summary.md")
    before = results.exists() and results.stat().st_mtime_ns
    if reference:
        code = inferdiff("compare", *options, f"--out={out}", "--", reference, model)
    else:
        code = inferdiff("check", *options, f"--out={out}", "--", model)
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
