"""What a run is asked to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class Default(tuple[str, ...]):
    """A list that the user did not choose. Its type says so, which also holds for a copy in another process."""


_SUITES = (
    "conversion",
    "tokenization",
    "decoding",
    "attention",
    "quantization",
    "launch",
    "serving",
    "chat",
    "sampling",
    "sense",
    "soak",
    "lora",
    "state",
    "constrained",
    "translation",
    "golden",
)
SUITES = Default(_SUITES)
DTYPES = ("float32", "float16", "bfloat16")
DTYPE_NAMES = {"half": "float16", "float": "float32"} | {name: name for name in DTYPES}
"""The dtypes by the names that torch and the servers built on it take."""
INTEGER_DTYPES = ("int8", "int8_float16", "int8_bfloat16", "int16")
"""CTranslate2's further compute types."""
FLOAT8 = "float8"
"""The dtype of a server that has quantized the model itself."""
BUDGETS = ("kl", "kl99", "flips", "perplexity", "exact")
AGAINST_MODEL = "model"
AGAINST_ENGINE = "engine"
AGAINST_ITSELF = "itself"
REFERENCES = (AGAINST_MODEL, AGAINST_ENGINE, AGAINST_ITSELF)
"""What a server can be checked against, the sharpest first."""
ACCEPTED_FLAG = "flag:"
"""In ``--accept``, what comes before the name of a flag of the launch command."""
PROFILES = ("quick", "nightly", "sweep")
_MODELS = (
    *("tiny:llama", "tiny:mistral", "tiny:mixtral", "tiny:t5"),
    *("tiny:heads64", "tiny:heads128", "tiny:heads256"),
    *("tiny:bpe::q4_0", "tiny:bpe::gptq4"),
)
DEFAULT_MODELS = Default(_MODELS)
"""What pytest checks by default: grouped heads, a window, experts, cross-attention; real heads; two quantizations."""


@dataclass(frozen=True)
class Options:
    """The options of a run, from flags and settings. docs/reference/command-line.md describes the flags."""

    models: Sequence[str] = DEFAULT_MODELS
    reference: str | None = None
    """The original that the models were converted from."""
    suites: Sequence[str] = SUITES
    checks: Sequence[str] = ()
    engines: Sequence[str] = ()
    """Empty means the engine that each model's files are for."""
    python: str | None = None
    timeout: float = 600.0
    device: str | None = None
    """``None`` makes a CPU and a GPU instance of each check."""
    memory: int | None = None
    """The most bytes that the reference may take on its device. ``None`` allows what is free beside the engine."""
    dtypes: Sequence[str] = ()
    """Empty means each dtype that fits in memory."""
    prompts: Path | None = None
    texts: Sequence[Path] = ()
    parallel: Sequence[Path] = ()
    source_template: str = "{}"
    quantize: Sequence[str] = ()
    code: Path | None = None
    windows: int | None = None
    budget: Sequence[tuple[str, float]] = ()
    profile: str = "quick"
    minutes: float | None = None
    started: float | None = None
    """When the command began, by the clock of the day. ``minutes`` count from there, or else from the run's start."""
    seed: int = 0
    diagnose: float | None = None
    """Seconds for shrinking and localising each finding. ``None`` leaves it to the profile."""
    goldens: Path | None = None
    update_goldens: bool = False
    known_issues: Sequence[Path] = ()
    accept: Sequence[str] = ()
    """Ids of known issues whose findings are not red."""
    served_model: str | None = None
    """Which of a server's models to ask for."""
    server_args: str | None = None
    """More arguments for a server that inferdiff starts, as one line of a shell."""
    command: Sequence[str] = ()
    """The words of the user's own launch command. They may hold a key, so no output has them as they are."""
    against: str | None = None
    """One of ``REFERENCES``. ``None`` takes the best that can be had."""
    against_because: str | None = None
    """Why inferdiff chose that reference, if the choice was left to it."""
    temperature: float | None = None
    """Recorded log-probabilities are meant to be those after this temperature."""
    lora: Path | None = None
    trust_remote_code: bool = False
    shard: tuple[int, int] | None = None
    """Which part of the checks to run, from 1, and of how many."""
    out: Path = Path("reports/latest")
    resume: bool = False
    """Whether the user vouches that a server has not been restarted since the stopped run in ``out``."""
    records: bool = False
    """Whether the run only sends the checks' requests, for ``inferdiff record``. It then reads no weights."""
    replay: dict[str, Any] | None = None
    """The stored input of a finding, which then is the only case that runs."""
    from_settings: Sequence[str] = ()
    """The keys of ``settings_file`` that decided an option."""
    settings_file: Path | None = None

    @property
    def settings_note(self) -> str | None:
        """A line that names the settings in use. They can narrow a run, so the user is told of them."""
        return f"From {self.settings_file}: {', '.join(self.from_settings)}." if self.from_settings else None

    @property
    def accepted_flags(self) -> list[str]:
        """The flags of the launch command whose effect on the model the user accepts."""
        return [name.removeprefix(ACCEPTED_FLAG) for name in self.accept if name.startswith(ACCEPTED_FLAG)]

    @property
    def names_models(self) -> bool:
        """Whether the user chose the models, by an argument or a setting."""
        return not isinstance(self.models, Default)

    @property
    def names_suites(self) -> bool:
        """Whether the user chose the suites, by a flag or a setting."""
        return not isinstance(self.suites, Default)

    @property
    def chooses_checks(self) -> bool:
        """Whether ``--suite`` or ``--check`` narrows the run."""
        return self.names_suites or bool(self.checks)

    def names(self, suite: str) -> bool:
        """Whether the user asked for this suite, and did not only leave it in."""
        return self.names_suites and suite in self.suites
