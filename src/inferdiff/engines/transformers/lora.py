"""peft's LoRA on a model of transformers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Greedy, Precision, Trace
from inferdiff.engines.transformers import calls, releases
from inferdiff.engines.transformers.failures import engine_call
from inferdiff.engines.transformers.loading import isolated, twin


def generate(
    model: Any, folder: Path, prompts: Sequence[Sequence[int]], adapted: Sequence[bool], settings: Greedy, dtype: str
) -> list[Trace]:
    """Decode one batch, in which only the ``adapted`` rows get the adapter."""
    try:
        import peft
    except ImportError as error:
        raise NotRun("peft is missing: pip install peft") from error
    inputs, _ = calls.inputs(model, prompts, (), model.generation_config.pad_token_id)
    start = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
    by_row = {}
    path = f"peft {peft.__version__}"
    if not all(adapted):
        by_row["adapter_names"] = ["default" if has_adapter else "__base__" for has_adapter in adapted]
        path += ", in one batch with the base"
    with isolated(model), engine_call(f"peft on a batch with prompt lengths {[len(prompt) for prompt in prompts]}"):
        wrapped = peft.PeftModel.from_pretrained(twin(model), str(folder))
        output = wrapped.generate(**inputs, **calls.arguments(model, settings), **by_row)
    logits = torch.stack(releases.step_logits(output), dim=1).float().cpu().numpy()
    precision = Precision.plain(dtype)
    return [
        Trace(tuple(prompt), tuple(tokens), settings, precision, logits=scores, path=path)
        for prompt, tokens, scores in zip(prompts, output.sequences[:, start:].tolist(), logits, strict=True)
    ]
