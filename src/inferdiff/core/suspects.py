"""The names of the settings that a wrong score is tried against. Results store them."""

ROPE_BASE = "RoPE base"
ROPE_SCALE = "linear RoPE scaling factor"
ATTENTION_SCALE = "attention scale"
EPSILON = "norm epsilon"
WINDOW = "sliding window"
ATTENTION_CAP = "soft cap on attention"
FINAL_CAP = "soft cap on the logits"
BOS = "BOS"
SHIFT = "shift"
TEMPERATURE = "temperature"
TOP_K = "top_k"
TOP_P = "top_p"

DECOYS = {
    f"{kind} of the {half_name} layers": (kind, half)
    for kind in ("attention", "MLP", "biases")
    for half, half_name in enumerate(("earlier", "later"))
}
"""Changes that are never named. An error that follows one of them better than a suspect is not that suspect's."""
