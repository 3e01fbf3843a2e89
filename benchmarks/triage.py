"""Confirm a finding of the sweep with torch and transformers alone.

    python benchmarks/write_tiny.py /tmp/tiny mamba llama
    python benchmarks/triage.py /tmp/tiny/mamba /tmp/tiny/llama [--probe chunks]

Each probe generates in float32, and prints how far its log-probabilities are from a plain pass over the same tokens.
Rounding gives about 1e-5. The exit code is 1 if a probe gives more than 1e-3, or raises an error.
"""

from __future__ import annotations

import argparse
import copy
from typing import Any

import torch
import transformers

PROMPT = [*range(20, 53, 3), 9, 77]
SHORT = [40, 41]
STEPS = 10
Row = tuple[list[int], list[int], torch.Tensor]
"""A prompt, what followed it, and the log-probabilities of its last tokens."""


def generate(
    model: Any, prompts: list[list[int]], start: list[int] | None = None, **settings: Any
) -> tuple[list[Row], Any]:
    """The rows that ``generate`` gives, and its cache. ``start`` is what the output starts with."""
    encoded = model.config.is_encoder_decoder
    width = max(map(len, prompts))
    pad = torch.nn.utils.rnn.pad_sequence
    rows = [torch.tensor(prompt + ([] if encoded else start or [])) for prompt in prompts]
    side = "right" if encoded else "left"
    ids = pad(rows, batch_first=True, padding_side=side)
    mask = pad([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    if encoded and start:
        settings["decoder_input_ids"] = torch.tensor([[1, *start]])
        settings["decoder_attention_mask"] = torch.ones_like(settings["decoder_input_ids"])
    output = model.generate(ids, attention_mask=mask, max_new_tokens=STEPS, **settings)
    origins = output.get("beam_indices")
    chosen = model.compute_transition_scores(output.sequences, output.scores, origins, normalize_logits=True)
    tokens = output.sequences[:, 1 if encoded else width :].tolist()
    return list(zip(prompts * settings.get("num_beams", 1), tokens, chosen, strict=True)), output.get("cache")


def second_turn(model: Any) -> list[Row]:
    [(_, answer, _)], cache = generate(model, [PROMPT])
    return generate(model, [PROMPT], [*answer, 30, 31, 32], cache=cache)[0]


def assistant(model: Any) -> Any:
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
    other.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    return other


PROBES = {
    "greedy": lambda model: generate(model, [PROMPT])[0],
    "long": lambda model: generate(model, [PROMPT * 8])[0],
    "beams": lambda model: generate(model, [PROMPT], num_beams=4, num_return_sequences=4)[0],
    "static": lambda model: generate(model, [PROMPT], cache_implementation="static", disable_compile=True)[0],
    "padding": lambda model: generate(model, [SHORT, PROMPT])[0],
    "chunks": lambda model: generate(
        model, [PROMPT], prefill_chunk_size=None if model.config.is_encoder_decoder else 4
    )[0],
    "turns": second_turn,
    "assistant": lambda model: generate(model, [PROMPT], assistant_model=assistant(model))[0],
    "lookup": lambda model: generate(model, [PROMPT], [5, 6, 7, 8, 9, 5, 6], prompt_lookup_num_tokens=3)[0],
    "float8": lambda model: generate(
        model, [PROMPT], cache_implementation="quantized", cache_config={"backend": "fp8"}
    )[0],
}


def load(folder: str, **settings: Any) -> Any:
    encoded = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if encoded else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, **settings).eval()
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=0, decoder_start_token_id=1, use_cache=True, output_scores=True, return_dict_in_generate=True
    )
    return model


def error(plain: Any, prompt: list[int], tokens: list[int], reported: torch.Tensor) -> float:
    """How far the reported log-probabilities are from those of a plain pass, at most."""
    inputs = {"input_ids": [prompt + tokens[:-1]]}
    if plain.config.is_encoder_decoder:
        inputs = {"input_ids": [prompt], "decoder_input_ids": [[1, *tokens[:-1]]]}
    logits = plain(**{name: torch.tensor(ids) for name, ids in inputs.items()}, use_cache=False).logits
    return float((logits[0, -STEPS:].log_softmax(-1)[range(STEPS), tokens[-STEPS:]] - reported).abs().max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--probe", action="append", choices=PROBES, help="default: all but float8, which is lossy")
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    wrong = False
    for folder in given.folders:
        print(folder)
        for name in given.probe or [name for name in PROBES if name != "float8"]:
            try:
                rows = PROBES[name](load(folder))
                worst = max(error(load(folder, attn_implementation="eager"), *row) for row in rows)
                right = worst <= 1e-3
                outcome = f"{worst:.1g}"
            except Exception as raised:
                right = False
                outcome = f"{type(raised).__name__}: {str(raised).partition(chr(10))[0]}"
            wrong |= not right
            print(f"  {name:10}{'ok   ' if right else 'WRONG'} {outcome}", flush=True)
    return int(wrong)


if __name__ == "__main__":
    raise SystemExit(main())
