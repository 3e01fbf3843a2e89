"""Measure the tokenization suite against what its two tokenizers need by themselves, and its memory.

    python benchmarks/tokenization.py [MODEL] [--megabytes N]

The text is the source of the running Python's standard library. The suite's time is that of all its checks, from the
first to the last: it leaves out the start of the interpreter. The tokenizers' time is that of encoding the same
passages with tokenizers, then with llama.cpp.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers

from inferdiff.engines.registry import CATALOG
from inferdiff.inputs.texts import passages
from inferdiff.models.files import resolve
from inferdiff.models.gguf.export import to_gguf
from measuring import measure, write_corpus

LLAMA_CPP = """
import json, sys, time, llama_cpp
llama = llama_cpp.Llama(sys.argv[1], vocab_only=True, verbose=False)
texts = [text.encode() for text in json.load(open(sys.argv[2]))]
start = time.perf_counter()
for text in texts:
    llama.tokenize(text, add_bos=False, special=True)
print(time.perf_counter() - start)
"""


def alone(folder: Path, file: Path, corpus: Path) -> float:
    """The seconds that the two tokenizers take for the corpus by themselves."""
    texts = [text for _, text in passages(corpus)]
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = time.perf_counter()
    for first in range(0, len(texts), 32):
        tokenizer.encode_batch_fast(texts[first : first + 32], add_special_tokens=False)
    seconds = time.perf_counter() - start
    listed = corpus.with_suffix(".json")
    listed.write_text(json.dumps(texts))
    python = CATALOG["llamacpp"].host(None, 600).worker.python
    return seconds + float(
        subprocess.run([python, "-c", LLAMA_CPP, file, listed], capture_output=True, check=True).stdout
    )


def suite(folder: Path, file: Path, corpus: Path) -> tuple[float, float]:
    """The suite's seconds, and the peak GB of the run and its worker together."""
    out = corpus.with_name("out")
    command = ["-m", "inferdiff", "compare", folder, file, "--suite", "tokenization", "--text", corpus, "--out", out]
    peak = measure(sys.executable, *command).peak
    results = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    return sum(result["seconds"] for result in results), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 50])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files = resolve(given.model, Path(scratch))
        files.fetch_weights()
        file = to_gguf(files, "float16")
        corpus = Path(scratch, "corpus.txt")
        print("| MB of text | Tokenizers alone, s | Suite, s | Ratio | Peak GB |\n|---|---|---|---|---|")
        for megabytes in given.megabytes:
            write_corpus(corpus, megabytes)
            bare = alone(files.folder, file, corpus)
            seconds, peak = suite(files.folder, file, corpus)
            print(f"| {megabytes:g} | {bare:.1f} | {seconds:.1f} | {seconds / bare:.2f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
