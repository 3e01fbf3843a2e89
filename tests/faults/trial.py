"""Whether the checks catch one fault on a given device, in a given dtype."""

import functools
from dataclasses import dataclass, field

from faults.running import run
from helpers import result_of
from inferdiff.models.devices import sticky_cuda_error

CAUGHT, MISSED, NOT_RUN = "caught", "missed", "not-run"
ALARM = "finding without the fault"
MASKED = "masked by a known issue"
NO_PLACE = "cannot be planted"

_KERNELS = ("flash", "efficient", "cudnn")
"""A fault in fused attention is in all of torch's kernels. One that does not take the dtype or device is not run."""

HIDDEN_IN_BFLOAT16 = {
    # The slow search is compared in float32 only.
    "best_continuation_is_dropped",
    "search_always_stops_early",
    # These round to 16 bits, as the path does anyway.
    "cache_is_held_in_float16",
    "one_product_runs_in_tf32",
    "one_recurrent_state_is_held_in_bfloat16",
    "last_norm_rounds_to_float16",
    # The error is within the limit.
    "wrong_norm_epsilon",
    "one_gelu_is_the_tanh_approximation",
    "one_attention_scale_10_percent_high",
    "one_key_bias_is_left_out",
    "one_layer_sees_one_token_ahead",
    "kernel_scales_cross_attention",
    "kernel_drops_the_key_after_a_block",
    "first_value_of_a_new_page_is_lost",
    "split_decoding_misweighs_later_splits",
}
"""The faults that their own checks do not catch in bfloat16 on a CPU either."""


@dataclass
class Trial:
    fault: str
    dtype: str
    outcome: str
    reason: str
    checks: dict[str, dict] = field(default_factory=dict)
    """For each check, its verdict with the fault, and without the fault where that was needed."""


def is_expected(fault, dtype):
    """Whether the fault needs no engine but transformers, and shows in this dtype."""
    return fault.engines == ["transformers"] and (dtype == "float32" or fault.name not in HIDDEN_IN_BFLOAT16)


def trial(fault, device, dtype):
    """A fault is caught by a finding in a check that passes without it, and by a crash only if the fault is one."""
    if fault.obstacle:
        return Trial(fault.name, dtype, NO_PLACE, f"This release of transformers cannot have it: {fault.obstacle}.")
    checks = dict.fromkeys(check.replace("[flash]", f"[{kernel}]") for check in fault.checks for kernel in _KERNELS)
    seen, endings = {}, []
    for result in run(fault, *checks, device=device, dtype=dtype, diagnose=0):
        seen[result.check] = {"verdict": result.verdict, "reason": result.reason, "multiples": result.multiples}
        control = _healthy(fault.model, result.name, device, dtype) if result.is_finding else None
        if control:
            seen[result.check]["healthy"] = {"verdict": control.verdict, "reason": control.reason}
        outcome, reason = _ending(fault, result, control)
        endings.append((outcome, f"{result.check}: {reason}"))
    if error := sticky_cuda_error():  # the checks have then gone on in a fresh process, which has no fault
        return Trial(fault.name, dtype, NOT_RUN, f"This process has lost its device: {error}", seen)
    # One check that catches it is enough, since a kernel that takes no mask never meets a fault in the mask.
    order = (ALARM, CAUGHT, MISSED, MASKED, NOT_RUN)
    return Trial(fault.name, dtype, *min(endings, key=lambda ending: order.index(ending[0])), seen)


def _ending(fault, result, control):
    if control is None:
        return MISSED if result.verdict == "pass" else NOT_RUN, result.reason
    if control.is_finding:
        return (MASKED, control.known["id"]) if control.known else (ALARM, control.reason)
    if control.verdict != "pass":
        return NOT_RUN, f"without the fault, {control.reason}"
    if result.verdict != fault.verdict:
        return NOT_RUN, f"it {result.verdict}, which this fault does not explain: {result.reason}"
    return CAUGHT, result.reason


@functools.cache
def _healthy(model, check, device, dtype):
    return result_of(model, check, device=device, dtype=dtype, diagnose=0)
