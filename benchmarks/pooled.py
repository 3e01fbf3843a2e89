"""How judging recorded scores, and the truth on long inputs, grow in time and memory. It also looks for false alarms.

    python benchmarks/pooled.py [--model MODEL] [--positions N]

The exit code is 1 if a ratio is beyond its target, or if the healthy scores are red.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inferdiff.core.options import Options
from inferdiff.core.trace import Forced, Precision, Trace
from inferdiff.engines.transformers.loading import load
from inferdiff.inputs.corpus import sequences_for
from inferdiff.models.files import resolve
from inferdiff.models.logs import quiet
from inferdiff.plugin.launch import run_suites
from inferdiff.reference import passes, truth
from inferdiff.reference.truth import TransformersReference
from measuring import measure

_PROMPT, _OUTPUT = 16, 250


def write_scores(name: str, positions: int, file: Path) -> None:
    """Records the top five log-probabilities of the model in bfloat16, on text."""
    files = resolve(name, file.parent)
    files.fetch_weights()
    model = load(files.folder, "cpu", "bfloat16")
    texts = sequences_for(files.text(), model.config.vocab_size, _PROMPT + _OUTPUT, seed=200)
    with file.open("w") as lines, torch.no_grad():
        while positions > 0:
            tokens = next(texts)
            rows = model(torch.tensor([tokens])).logits[0, _PROMPT - 1 : -1].float().log_softmax(-1)
            scores, ids = (tensor.tolist() for tensor in rows.topk(5))
            entry: dict[str, Any] = {"prompt_token_ids": tokens[:_PROMPT], "token_ids": tokens[_PROMPT:]}
            entry |= {"logprobs": rows[range(len(rows)), tokens[_PROMPT:]].tolist()}
            entry |= {"top_logprobs": [dict(zip(*top, strict=True)) for top in zip(ids, scores, strict=True)]}
            print(json.dumps(entry), file=lines)
            positions -= len(rows)


def judge(name: str, file: str) -> None:
    """Prints the check's result, and the seconds that the reference's passes took. It runs in a process of its own."""
    spent = []
    forward = passes.forward

    def timed(*arguments: Any, **more: Any) -> torch.Tensor:
        start = time.perf_counter()
        logits = forward(*arguments, **more)
        spent.append(time.perf_counter() - start)
        return logits

    with mock.patch.object(truth, "forward", timed), tempfile.TemporaryDirectory() as out:
        run = run_suites(Options(models=[file], reference=name, device="cpu", out=Path(out)))
    assert run.summary, run.error
    [result] = run.summary.results
    print(json.dumps({"verdict": result.verdict, "reason": result.reason, "all": result.seconds, "passes": sum(spent)}))


class Peak(TorchDispatchMode):
    """The most bytes that new tensors hold at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.most = 0
        self._live: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(args) if torch.is_tensor(leaf)}
        made = (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
        self._live = {key: size for key, size in self._live.items() if not key.expired()}
        self._live |= {StorageWeakRef(storage): storage.nbytes() for storage in made if storage.data_ptr() not in given}
        self.most = max(self.most, sum(self._live.values()))
        return result


def working_memory(length: int, scratch: str) -> int:
    reference = TransformersReference(resolve("tiny:llama", Path(scratch)).folder, "cpu", "float32")
    with Peak() as peak:
        reference.rescore(Trace((7,) * (length - 8), (7,) * 8, Forced(8), Precision.plain("float32")))
    return int(peak.most)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--positions", type=int, default=10_000, help="of the smaller file")
    parser.add_argument("--judge", metavar="FILE", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.judge:
        judge(given.model, given.judge)
        return 0
    runs = []
    with tempfile.TemporaryDirectory() as scratch, quiet(), mock.patch.dict("os.environ", INFERDIFF_PASSES_MB="0"):
        for positions in (given.positions, 10 * given.positions):
            file = Path(scratch, "scores.jsonl")
            write_scores(given.model, positions, file)
            run = measure(sys.executable, __file__, "--model", given.model, "--judge", file)
            runs.append(json.loads(run.output.splitlines()[-1]) | {"peak": run.peak})
            print("{verdict} in {all:.0f} s and {peak:.2f} GB. {reason}".format(**runs[-1]), flush=True)
        few, many = runs
        short, long = (working_memory(length, scratch) for length in (2000, 16_000))
        ratios = {
            "Judging against the reference's passes": (few["all"] / few["passes"], 1.3),
            "Time for ten times the positions": (many["all"] / few["all"], 11),
            "Memory for ten times the positions": (many["peak"] / few["peak"], 1.2),
            "The reference's memory at 16,000 tokens against 2,000": (long / short, 10),
        }
    for name, (ratio, most) in ratios.items():
        print(f"{name}: {ratio:.2f}; at most {most}: {'met' if ratio <= most else 'MISSED'}")
    is_met = all(ratio <= most for ratio, most in ratios.values())
    return 0 if is_met and few["verdict"] == many["verdict"] == "pass" else 1


if __name__ == "__main__":
    raise SystemExit(main())
