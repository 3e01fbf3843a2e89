"""What to do about a finding. It goes by the finding's fields, so stored results get it too."""

from __future__ import annotations

from inferdiff.core import tags
from inferdiff.core.options import ACCEPTED_FLAG
from inferdiff.core.results import Result

_UPSTREAM = "try another release of the engine, and send its makers the bug report"
_BY_KIND = {
    "loss": "Quantize with more bits or smaller groups, or raise --budget if you can accept this loss.",
    "packing": "Do not ship this file. Quantize again, and if the same tensor is wrong, tell the quantizer's makers.",
    "metadata": "Correct the fields that are named above in the converted model, and compare again.",
    "config": "Correct config.json as said above, or use a release of transformers that reads it.",
    "floor": "Run this model in a wider dtype. If float32 fails too, look at its weights and its code.",
    **dict.fromkeys(("ids", "frame"), "Until the tokenizer is fixed, make the ids with the model's tokenizer.json."),
    "tensors": "Do not ship these files. Convert or merge again, and check that you named the right original.",
    **dict.fromkeys(
        ("hidden-tokens", "tokenizer-files"), "Give the candidate the original's tokenizer, and compare again."
    ),
    **dict.fromkeys(
        ("language", "repetition"),
        "Check the model's files, and then start the server without its optimisations and with a 16-bit KV cache.",
    ),
    "context": "Keep prompts below that length, and compare the server's context and RoPE settings with the model's.",
    "unstable": f"Soak the server without its prefix cache, batching or speculation, one at a time. Then {_UPSTREAM}.",
    "template": "Give the engine the model's own chat template, and check again.",
}
_BY_STAGE = {
    "truncation": "Give the server a longer context, or make it refuse a prompt that does not fit, and check again.",
    "stop": f"Compare the served end tokens and stop strings with the model's. If they agree, {_UPSTREAM}.",
    "parsed-reply": f"Check that the server runs the tool or reasoning parser of this model. If it does, {_UPSTREAM}.",
}
"""For a chat finding, by the stage at which its request goes wrong."""
_BY_SUITE = {
    "golden": "Find what has changed since the golden was recorded. If that was intended, add --update-goldens.",
    "tokenization": "Until the tokenizer is fixed, decode with the model's tokenizer.json.",
    "state": f"Use a fresh engine for each call until it is fixed. Then {_UPSTREAM}.",
    **dict.fromkeys(
        ("chat", "sampling"), f"Compare the engine's settings with the model's. If they agree, {_UPSTREAM}."
    ),
}


def next_step(result: Result) -> str | None:
    if result.accepted or not result.is_finding:
        return None
    if known := result.known:
        accept = f"To keep the run green until it is fixed, add --accept {known.get('id')}."
        return f"{known['workaround']} {accept}" if known.get("workaround") else accept
    finding_tags = result.details.get("signs", ())
    if flags := result.diagnosis.get("flags"):
        return _after_naming(result, flags)
    if result.verdict == "crashed":
        return f"Run the script to see the error without the other checks. Then {_UPSTREAM}."
    if result.kind in _BY_KIND:
        return _BY_KIND[result.kind]
    if tags.WRONG_METADATA in finding_tags:
        return _BY_KIND["metadata"]
    if tags.ADAPTER_STRENGTH in finding_tags:
        return "Correct the adapter's scale in the files or the options that the engine loads, and check again."
    if (stage := result.diagnosis.get("stage")) in _BY_STAGE:
        return _BY_STAGE[stage]
    if result.diagnosis.get("suspect"):
        return "Look for that setting in the engine's options and in the files that it loaded."
    if tags.NEEDS_FEATURE in finding_tags or result.diagnosis.get("features"):
        return f"Do without this feature until it is fixed. Then {_UPSTREAM}."
    return _BY_SUITE.get(result.suite, f"Do not rely on this path yet. Confirm it with the script, {_UPSTREAM}.")


def _after_naming(result: Result, flags: list[str]) -> str:
    if result.kind == "loss":
        return "Give these flags more bits, or raise --budget if you can accept this loss."
    mend = "Use the mended command." if result.diagnosis.get("right_command") else "Do without these flags."
    if tags.OTHER_MODEL in result.tags:
        return f"{mend} If you mean to change the model, add --accept {ACCEPTED_FLAG}{flags[0].lstrip('-')}."
    return mend if result.kind == "ruin" else f"{mend} Then {_UPSTREAM}."
