"""The names of the settings that a wrong score is tried against. Results store them."""

ROPE_BASE, ROPE_SCALE = "RoPE base", "linear RoPE scaling factor"
ATTENTION_SCALE, EPSILON, WINDOW = "attention scale", "norm epsilon", "sliding window"
ATTENTION_CAP, FINAL_CAP = "soft cap on attention", "soft cap on the logits"
BOS, SHIFT = "BOS", "shift"
TEMPERATURE, TOP_K, TOP_P = "temperature", "top_k", "top_p"

DECOYS = {
    f"{kind} of the {which} layers": (kind, half)
    for kind in ("attention", "MLP", "biases")
    for half, which in enumerate(("earlier", "later"))
}
"""Changes that are never named. An error that follows one of them better than a suspect is not that suspect's."""
