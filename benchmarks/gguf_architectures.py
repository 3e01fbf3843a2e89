"""Which architectures get a runtime verdict from a GGUF file and a config, with no original weights on the machine.

    python benchmarks/gguf_architectures.py [MODEL_TYPE...] [--type Q8_0]

A tiny model of each type goes through the pinned converter, and must be read back from the float32 file unchanged.
The file is then quantized, the original's weights are deleted, and llama.cpp runs it against the reference. A file that
tells its whole config is also checked alone. The exit code is 1 if a round trip changes a tensor, if a red verdict is
another with the original's weights, or if a file does not pass alone.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from from_tests import import_from_tests
from inferdiff.core.errors import NotRun
from inferdiff.models.gguf.config import config_of
from inferdiff.models.gguf.file import GgufFile

_CHECK = "runtime_equals_dequantized"

architectures = import_from_tests("architectures")
converted = import_from_tests("converted")
helpers = import_from_tests("helpers")


class Row(NamedTuple):
    architecture: str
    changed: list[str]
    """The tensors that the round trip has changed."""
    with_the_config: str
    with_the_original: str
    """The verdict, which is only sought if that with the config is no pass."""
    alone: str
    reason: str

    @property
    def is_right(self) -> bool:
        is_red = self.with_the_config in ("diverged", "crashed")
        is_as_with_the_original = not is_red or self.with_the_original == self.with_the_config
        return not self.changed and is_as_with_the_original and self.alone in ("", "pass")


def measure(model_type: str, kind: str, scratch: Path) -> Row:
    folder = architectures.write_model(model_type, scratch / "model")
    whole = architectures.convert(folder)
    changed = architectures.changed_by_a_round_trip(folder, whole)
    file = scratch / f"{kind}.gguf"
    quantizer = converted.worker("llamacpp").with_name("llama-quantize")
    if subprocess.run([quantizer, whole, file, kind, "1"], capture_output=True, check=False).returncode:
        return Row(GgufFile(whole).architecture, changed, "refused", "", "", "llama-quantize refuses the file")
    (folder / "model.safetensors").unlink()
    whole.unlink()
    verdict, reason = _verdict(file, folder)
    alone = ""
    with contextlib.suppress(NotRun):
        config_of(GgufFile(file))
        alone, _ = _verdict(file, None)
    with_the_original = ""
    if verdict != "pass":
        with_the_original, _ = _verdict(file, architectures.write_model(model_type, scratch / "again"))
    return Row(GgufFile(file).architecture, changed, verdict, with_the_original, alone, reason)


def _verdict(file: Path, original: Path | None) -> tuple[str, str]:
    """The verdict on the runtime, and the reason for one that is no pass."""
    session = helpers.session_of(file, _CHECK, reference=original and str(original), dtype=None, diagnose=0)
    if session.error:
        return "refused", session.error.replace(str(file), "the file")
    [result] = session.summary.results
    return result.verdict, "" if result.verdict == "pass" else result.reason


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=architectures.MODEL_TYPES)
    parser.add_argument("--type", default="Q8_0", help="what llama-quantize makes")
    options = parser.parse_args()
    logging.disable()
    rows = {}
    print("| Model type | Architecture | Round trip | With the config | With the original | Alone | Reason |")
    print("|---|---|---|---|---|---|---|")
    for model_type in options.model_types:
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            row = rows[model_type] = measure(model_type, options.type, Path(scratch))
        round_trip = f"changes {row.changed[0]}" if row.changed else "equal"
        print("|", " | ".join([model_type, row.architecture, round_trip, *row[2:]]), "|", flush=True)
    print(f"\nOf {len(rows)} model types, {sum(not row.changed for row in rows.values())} come back unchanged.")
    for verdict, count in Counter(row.with_the_config for row in rows.values()).most_common():
        of_verdict = {row.architecture for row in rows.values() if row.with_the_config == verdict}
        print(f"{verdict} with the config: {count} types, of {len(of_verdict)} GGUF architectures")
    return 0 if all(row.is_right for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
