"""Every threshold of the judge, as multiples of the measured noise floor.

``scripts/calibrate.py`` measures what healthy runs reach; docs/reference/measurements.md has the figures.
"""

LIMITS = {
    # The median position shows a small systematic fault, and the worst position a local one.
    "logits/median": (16.0, 3.0),
    "logits/worst": (40.0, 8.0),
    "top-k/median": (16.0, 4.0),
    "top-k/worst": (40.0, 10.0),
    "token/median": (20.0, 4.0),
    "token/worst": (50.0, 12.0),
    # The median over hundreds of positions or more.
    "pooled/size": (16.0, 2.5),
    # The same between two readings of servers, against the variation of one.
    "variation/median": (4.0, 4.0),
    # Between two paths of one server: the worst median of eight positions in a row, and the fall of a likeliest token.
    "own/median": (5.0, 5.0),
    "own/worst": (6.0, 6.0),
    # A beam's summed log-probability.
    "beam-score": (30.0, 10.0),
    # How far below the best a chosen token, or a chosen expert, may score and still be tied with it.
    "choice": (40.0, 12.0),
    "routing": (20.0, 6.0),
    # How far the floor may grow after a golden pinned it.
    "floor-growth": (16.0, 6.0),
}
"""Each limit, for a path that is all float32 and for a coarser one.

A coarse path's error comes from rounding what it stores, which the floor repeats closely. In float32 the error comes
from the order of summation, which the floor cannot repeat: a BLAS picks it by the shape of each product.
"""

UNUSUAL = {"logits/median": 1.7, "top-k/median": 1.6, "token/median": 2.5, "pooled/size": 1.4}
"""For a coarse path: what healthy runs hardly reach. An error from here to its limit is judged on more positions."""

LAYER_LOSS = 2.0
"""How many times the expected error of round-to-nearest a quantized matrix may cause in its output."""

FLOAT_TENSOR_ERROR = 2.0**-9
"""What stands for that expected error in a tensor that is not quantized: the relative error of bfloat16."""

ROUTER_TIE_ULPS = 1000.0
"""Where only the truth ran: the gap, in float32 units in the last place, within which two experts are tied."""

REPEATED_SHARE = 0.25
"""The share of a token's floor that adds up linearly along a beam: a loop repeats one rounding error at every step."""

LIKELY_TOKENS = 32
"""The floor of one token's score is measured over this many of the likeliest tokens."""

FLOOR_ULPS = 2000.0
"""A floor above this many units in the last place, plus one for each token of context, is not rounding."""

FLOOR_SHARE = 0.5
"""A floor above this share of the logits' size is not rounding, whatever the dtype."""

WORST_GROWTH = 0.35
"""The limit on the worst position grows by this share with each tenfold of positions beyond a hundred."""

BIAS_Z = 4.6
"""A bias is a finding if its interval at this many standard deviations lies beyond what is harmless. One test then
errs at most once in 200,000 times."""

HARMLESS_CHANGE = 2.0**-8
"""How far rounding a setting to bfloat16 can move it, as a share of its value."""

HARMLESS_TRUNCATION = 2.0**-6
"""The harmless change if an engine rounds towards zero. Queries and keys each pass through that up to twice."""

HARMLESS_CHANGE_OF_FEW = 0.03
"""The harmless change where there are too few sequences, and each position has to count as independent."""

HARMLESS_MULTIPLES = {"biases": 0.25, "norm epsilon": 64.0}
"""Factors on the harmless change. The roundings of many biases cancel, and noise before a norm acts as a larger
epsilon does."""

HARMLESS_OFFSET = 0.25
"""The largest harmless constant offset of the log-probabilities, as a multiple of the floor."""

FLOOR_BIAS = 3.0
"""Noise is itself a small bias, which grows with its square. An engine may have this many times the floor's own."""

FLIPPED_SHARE = 0.5
"""Where routing is hidden, the floor grows by this share of the most that flipping tied experts moves a position."""

ASSUMED_LOGIT = 16.0
"""Without a reference, rounding is taken to be at least one unit in the last place of a logit of this size."""

VARIATIONS = (2.0, 8.0)
"""A difference passes without a reference if its mean and its largest are within these multiples of a server's own."""

LEAST_VARIATION = 0.1
"""The least floor between two paths of one server. One may round to bfloat16 or 8 bits where the other does not."""

MOST_VARIATION = 0.6
"""A server that varies by more could be wrong on a path without that showing."""

DOUBTFUL_VARIATION = 4.0
"""Where two outputs part too soon for a median, a gap of this many floors has more positions compared."""

TIED_EXPERTS = 0.4
"""Added to a server's floor for a single position, where other experts may be chosen than on the other path."""

NEARLY_CERTAIN = -0.1
"""Rounding does not make a model choose another token than one with this log-probability."""

DOUBT = 13.82
"""Sampled tokens are a finding if a wrong sampler makes them more likely by this logarithm of a million. A right
sampler gets there at most once in a million tests."""

OWN_SCORES = 1e-3
"""How far the scores that an engine reports may be from those that its sampler got."""

PLAIN_RUN_LIMIT = 2.0
"""Against the engine's plain run: the typical error is a finding if its interval lies above this many floors."""

PLAIN_RUN_LIMIT_IF_ASSUMED = 4.0
"""The same where no flag reorders the plain run's sums, so that its floor could not be measured."""

PLAIN_RUN_LEAST_ULPS = 8.0
"""The least floor, in units in the last place of the KV cache's format. Another kernel may sum in that format."""

PLAIN_RUN_GROWTH = 2.0
"""The most by which the floor of another path may exceed that of short prompts."""

PLAIN_RUN_OUTLIER = 7.0
"""A position is an outlier if its error is above so many floors."""

PLAIN_RUN_OUTLIERS = (5, 4.0)
"""Outliers are a finding from this count on, plus this multiple of the count that the floor's own would give."""

PLAIN_RUN_SINGLE = (30.0, 4.0)
"""One position is a finding if its error is above so many floors, and above so many times the floor's worst."""

TIED_EXPERTS_AT_SEVERAL = 0.3
TIED_EXPERTS_AT_ONE = 3.0
"""How far ties between experts may move several positions, and a single one, however low the floor is."""

UNEVEN_LOSS = 3.0
"""Lossy flags may move the scores on any path by this many times more than on short texts, before limits apply."""

SHIFTED_CONTEXT = 2.5
"""A shift of the context may move the scores so many times more than the dropped tokens did, before limits apply."""

PLAIN_RUN_AGAIN = 0.8
"""The share of a limit from which a fault that was found counts as showing again under other flags."""

NOT_ROUNDING = 1.0
"""A plain run whose own floor is above this size is no reference."""

WORSE_AS_LANGUAGE = 1.2
"""The ratio of perplexities from which the plain run, and not the command under test, is taken to be the wrong one."""

RUINOUS_KL = 0.5
"""A lossy flag ruins the model from this mean KL divergence on. Weights of two or three bits cost about as much."""

RUINOUS_KL_OF_8_BITS = 0.1
"""The same for a cache of 8-bit integers, which costs a healthy model a few thousandths."""

RUINOUS_PERPLEXITY_OF_8_BITS = 1.1
"""Such a cache also ruins the model if it makes the perplexity of natural text so many times larger."""
