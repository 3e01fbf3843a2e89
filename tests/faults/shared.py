"""The model's code is wrong, so the reference is too. Only a golden or another engine can tell."""

import torch

from faults.entry import GOLDEN, PREFILL, PROMPTS, fault
from faults.planting import after, before, in_the_model
from faults.positions import ROTARY, change_positions


def pinned(model, **facts):
    return fault(model, GOLDEN, finding="drift", shared=True, **facts)


def beside(engine, model, check):
    return fault(model, check, shared=True, options={"engines": ["transformers", engine]})


@pinned("llama", module=ROTARY)
@in_the_model
def rope_base_is_five_times_too_high(model):
    rotary = model.model.rotary_emb
    rotary.inv_freq = rotary.inv_freq / 5 ** torch.linspace(0, 1, len(rotary.inv_freq) + 1)[:-1].to(rotary.inv_freq)


@pinned("mistral")
@in_the_model
def window_is_one_too_narrow(model):
    model.config.sliding_window -= 1


@pinned("mixtral")
@after("model.layers.3.mlp.gate")
def one_routers_weights_are_not_normalised(module, arguments, output):
    logits, _, chosen = output
    return logits, logits.float().softmax(-1).gather(-1, chosen), chosen


@pinned("t5")
@in_the_model
def decoder_output_is_not_scaled(model):
    model.config.scale_decoder_outputs = False


@pinned("llama")
@after("model.norm")
def last_norm_rounds_to_float16(module, arguments, output):
    """The truth promotes this cast as it does any other, so the floor grows with the error."""
    return output.half().to(output.dtype)


@beside("ctranslate2", "gpt2", PROMPTS)
@before("transformer.wpe")
def learned_positions_start_at_one(module, arguments, call):
    return (arguments[0] + 1,)


@beside("llamacpp", "llama", PREFILL)
@before(ROTARY)
def positions_have_the_8_bits_of_bfloat16(module, arguments, call):
    """Exact up to 256. They are rounded as integers, or the truth would promote the cast."""

    def rounded(positions):
        step = 2 ** (torch.frexp(positions.float()).exponent - 8).clamp(min=0)
        return (positions / step).round().long() * step

    return change_positions(arguments, call, rounded)
