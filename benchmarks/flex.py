"""Count how often torch compiles flex attention in `pytest -m gpu`.

    python benchmarks/flex.py [--device cpu]

It runs that command's flex checks in one process. On a CPU they get the turns and the cases that they have on a GPU.
There torch captures each graph and generates no code for it, since its C++ fails for some shapes, which would end a
check before its later compilations. Exit code 1 means more compilations than the target, or a run that failed.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest import mock

import pytest
import torch
from torch._dynamo.convert_frame import register_bytecode_hook

from inferdiff.checks import subject
from inferdiff.core.options import Options
from inferdiff.engines.transformers import kernels
from inferdiff.inputs.effort import Effort, effort_for
from inferdiff.resources import SUITES
from inferdiff.runner import turns

TARGET = 24


@contextlib.contextmanager
def _only_capturing() -> Iterator[None]:
    def unproven(proof: set[str], call: Callable[[], Any]) -> Any:
        proof.add("a captured graph")
        return call()

    with torch.compiler.set_stance(force_backend="eager"), mock.patch.object(kernels, "_prove_flex", unproven):
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    compiled = Counter[str]()
    start = time.monotonic()

    def count(code: CodeType, new_code: CodeType) -> None:
        compiled[code.co_name] += 1

    def as_on_a_gpu(options: Options, parameters: int, device: str, dtype: str) -> Effort:
        return effort_for(options, parameters, "cuda", dtype)

    with (
        tempfile.TemporaryDirectory() as out,
        register_bytecode_hook(count),
        mock.patch.object(subject, "effort_for", as_on_a_gpu),
        mock.patch.object(turns, "are_taken", return_value=True),
        _only_capturing() if device == "cpu" else contextlib.nullcontext(),
    ):
        options = [f"--inferdiff-device={device}", f"--inferdiff-out={out}", "--inferdiff-diagnose=0"]
        code = pytest.main([str(SUITES), "-k", "flex", "-q", "--disable-warnings", *options])
    flex = compiled["flex_attention"]
    masks = compiled["create_block_mask"]
    print(f"{flex} compilations of flex attention, of at most {TARGET}, and {masks} of its block mask.")
    print(f"The checks took {time.monotonic() - start:.0f} s, and pytest's exit code was {int(code)}.")
    return int(bool(code) or not 0 < flex <= TARGET)


if __name__ == "__main__":
    sys.exit(main())
