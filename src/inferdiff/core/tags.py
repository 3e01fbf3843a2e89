"""Tags say what is known of a finding's cause. Reports group by them, and known issues match on them.

Results and files of known issues store the tags under the key ``signs``. docs/reference/results.md lists all of them.
"""

from collections.abc import Mapping
from typing import Any

NEEDS_FEATURE = "needs-feature"
"""The same input is right without the feature under test."""
WITHOUT_FEATURE = "without-feature"
"""It is wrong without the feature too, and nothing shows that the feature adds to that."""
SECOND_FAULT = "second-fault"
"""It is wrong without the feature too, but the two paths also disagree with each other."""
OF_THE_FEATURE = frozenset((NEEDS_FEATURE, SECOND_FAULT))
POOLED = "pooled"
"""The finding comes from many sequences together, on the plain path."""
PLAIN_RUN = "plain-run"
"""The reference of the finding is the same program with its optimisations off."""
LOSSY_FLAGS = "lossy-flags"
"""It shows under the command with its lossy flags, which the other checks leave out."""
OTHER_MODEL = "other-model"
"""A flag of the launch command makes it another model than its files describe."""

WRONG_METADATA = "wrong-metadata"
"""The converted files differ from the original in a setting that changes the logits."""
ADAPTER_STRENGTH = "adapter-strength"
"""The scores are those of the LoRA adapter at another scale."""
CLIPPED = "clipped"
"""The model's activations exceed the fixed range of the compute type."""
DRIFTED = "drifted-tokenizer"
"""The original's tokenizer.json does not split text as its own vocabulary was trained to."""
STARTS_WITHIN_A_CHARACTER = "starts-within-a-character"
"""A stream without a role starts with a character that may take several tokens."""
DEVICE_FAILED = "device-failed"
"""A server ran out of memory or lost its GPU, so no request is to blame."""


def of_the_causes(details: Mapping[str, Any]) -> set[str]:
    """The tag of a tokenizer's finding, if every mismatch that was examined has the same one."""
    causes = details.get("tokenization", {}).get("causes", ())
    tags = {cause.get("sign") for cause in causes}
    return tags - {None} if len(tags) == 1 else set()
