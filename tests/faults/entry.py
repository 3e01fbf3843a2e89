"""What the catalogue says of one fault."""

from collections.abc import Callable
from dataclasses import dataclass, field

PROMPTS, GOLDEN = "prompts_match_the_reference", "output_matches_golden"
PADDED, BEAM_SCORES = "padded_batch_equals_alone", "beam_scores_survive_rescoring"
PREFILL, DECODING = "prefill_equals_eager[flash]", "decoding_equals_eager[flash]"


@dataclass(frozen=True, eq=False)
class Fault:
    name: str
    kind: str
    """The file of this package that holds it."""
    model: str
    """The tiny model that it is planted in."""
    checks: tuple[str, ...]
    """Some checks that catch it in float32. Only tests and benchmarks read this."""
    plant: Callable | None = None
    """Takes transformers' engine, and its reference too if the fault is shared."""
    stage: Callable | None = None
    """For another engine: takes a scratch folder and whether to leave the fault out, and returns the run's options."""
    finding: str = "scores"
    """The kind of finding that those checks give."""
    module: str | None = None
    """The one module of the torch model that computes wrongly, if there is one."""
    shared: bool = False
    """Whether the reference has the fault too."""
    options: dict = field(default_factory=dict)
    """Options of a run that it needs, such as a second engine."""
    obstacle: str | None = None
    """Why it cannot be planted in the installed release, if it cannot."""

    def __call__(self, side):
        self.plant(side)

    @property
    def verdict(self):
        return "crashed" if self.finding.startswith("crash") else "diverged"

    @property
    def engines(self):
        return self.options.get("engines", ["transformers"])

    @property
    def needs_a_pinned_engine(self):
        return not {"llamacpp", "autogptq"}.isdisjoint(self.engines)


def fault(model, *checks, staged=False, **facts):
    """Enters a function in the catalogue, under its own name."""

    def enter(function):
        kind = function.__module__.rpartition(".")[2]
        known = {"stage" if staged else "plant": function, "module": getattr(function, "module", None)}
        return Fault(function.__name__, kind, f"tiny:{model}", checks, **known | facts)

    return enter
