"""The interfaces that checks are written against: an engine, its tokenizer and its reference."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeGuard

from inferdiff.core.deferral import Deferral
from inferdiff.core.trace import Beam, Decoding, Floats, Forced, Greedy, Ints, Rescored, Tokens, Trace


@dataclass(frozen=True)
class RopeSwitch:
    """Rotary frequencies that depend on the length of the sequence."""

    length: int
    """The longest sequence that has the original frequencies."""
    continuous: bool
    """Dynamic RoPE changes at every length beyond ``length``. Long RoPE changes once."""

    def comparable_steps(self, start: int, steps: int) -> int:
        """How many steps from ``start`` input tokens share the first step's frequencies, as one pass would."""
        if start <= self.length:
            return min(steps, self.length - start + 1)
        return min(steps, 1) if self.continuous else steps


@dataclass(frozen=True)
class EngineInfo:
    """What an engine says of itself and of the model that it has loaded."""

    version: str
    vocabulary: int
    context: int | None
    encoder_decoder: bool
    end_tokens: Tokens
    """The checkpoint's own end tokens. They apply only where a check passes them."""
    source_vocabulary: int | None = None
    """The size of the encoder's vocabulary, if it has one of its own."""
    rope_switch: RopeSwitch | None = None
    attention_features: tuple[str, ...] = ()
    lacks: dict[str, str] = field(default_factory=dict)
    """Capabilities that do not apply to this model, each with the reason."""
    settings: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """What a session may change, each with its values. The first is the default."""
    calls: tuple[str, ...] = ()
    """What a session can do."""
    caveat: str | None = None
    """A sentence that every result of this engine must carry."""
    most_keys: int | None = None
    """Past this length, attention picks the best keys. Their scores tie, and no engine shows which it took."""
    truncates: bool = False
    """Whether its kernels may round towards zero, which shrinks whatever they store."""


def forced_pass(
    tokens: Sequence[int], scored: int, attention: str | None, encoder_decoder: bool
) -> tuple[Tokens, Tokens, Forced]:
    """The prompt, scored tokens and settings that describe one pass over ``tokens``."""
    fed = tuple(tokens)
    following = (*fed[1:], fed[0])  # any token can stand last: it is scored, but never fed
    targets = following[-scored:]
    if encoder_decoder:  # both stacks get the full length; the start token takes one place
        return fed, targets, Forced(len(targets), prefix=following[:-scored], attention=attention)
    return fed[: len(fed) - len(targets) + 1], targets, Forced(len(targets), attention=attention)


class Engine(Protocol):
    """One loaded model.

    Every call starts from the state that the model had when it was loaded, and ignores the checkpoint's generation
    settings. A call raises ``NotRun`` if the requested path is refused or did not really run, and ``Crash`` if the
    engine fails. An adapter has the methods of the capabilities that its plug-in declares.
    """

    info: EngineInfo

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        """Decode the prompts in one batch, padded as needed."""

    def search(self, prompts: Sequence[Sequence[int]], settings: Beam) -> list[list[Trace]]:
        """Run the real beam code, also at width one. Returns each prompt's beams, best first."""

    def converse(self, turns: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        """Answer each turn, continuing from the cache of the turn before."""

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Trace:
        """Run one pass over the tokens, and return the evidence for the last ``scored`` positions."""

    def beam_divisor(self, length: int, settings: Beam) -> float:
        """The engine's score formula: what it divides the log-probability of ``length`` new tokens by."""


class ReusingEngine(Engine, Protocol):
    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        """Answer prompts that start alike, one after the other, keeping the cache of what they share."""


class TakesForms(Engine, Protocol):
    def in_form(self, form: str, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Trace]:
        """Take the prompts as ``embeddings``, ``packed`` into one row for one pass, or in a ``continuous`` batch.

        ``packed_anyway`` also packs them for a model that does not declare that it takes packed rows.
        """


@dataclass(frozen=True)
class TokenizerInfo:
    vocabulary: int
    bos: int | None
    eos: int | None
    control_ids: Tokens = ()
    """The tokens that the engine leaves out of the text that it prints."""
    has_chat_template: bool = False
    end_tokens: Tokens = ()
    """The tokens at which the engine stops by itself. Only an engine with the capability ``end_tokens`` says."""
    template_for_tools: str | None = None
    """The file's template, if ``chat`` cannot take tools. transformers then renders them with it."""


class Tokenizer(Protocol):
    """An engine's own tokenizer. Special tokens in a text are read as such, and are shown when decoding."""

    info: TokenizerInfo

    def encode(self, texts: Sequence[str], *, framed: bool = False) -> list[Ints]:
        """The ids of each text. ``framed`` adds what the engine puts around a prompt, such as BOS."""

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decode each sequence whole."""

    def stream(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decode each sequence token by token, as while generating, and join what would have been shown.

        Only an engine with the capability ``streamed_text`` has this.
        """

    def chat(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> list[int]:
        """The ids of a conversation under the chat template, up to where the answer starts."""


class Reference(Protocol):
    """Cache-free, unpadded, eager passes. Its failures are ``NotRun``, never findings."""

    def rescore(self, trace: Trace) -> Rescored:
        """Score the trace's tokens in higher precision, and in the trace's own."""

    def totals(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> list[float]:
        """The true summed log-probability of each output. Batched and without a floor, so it is cheap."""

    def best_tokens(self, tokens: Tokens, count: int) -> Ints:
        """What a plain pass would pick in place of each of the last ``count`` tokens."""

    def next_logits(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> tuple[Floats, float]:
        """The true next-token logits after outputs of one length, and the closest call that any router made.

        The closest call is the gap between the last expert chosen and the first one left out, as a share of the
        best score. It is infinite for a model without routers.
        """

    def settings(self) -> dict[str, float]:
        """The settings that ``altered`` can change in this model, with their values."""

    def altered(self, trace: Trace, name: str, value: float, rows: Ints, ids: Ints) -> Floats:
        """The true log-probabilities of some ids at some of a trace's positions, with one suspect changed."""

    def freely_routed(self, trace: Trace) -> Floats:
        """The logits in the trace's own precision, where each router makes its own choices."""


class Streamed(Reference, Protocol):
    """A reference that reads its weights anew in each sweep. Its methods may raise ``Postponed``."""

    deferral: Deferral

    def expect(self, trace: Trace, changes: Iterable[tuple[str, float]]) -> None:
        """Ask for the passes that pooling a trace will need: with these small changes, and with free routers."""


def is_streamed(reference: Reference) -> TypeGuard[Streamed]:
    return hasattr(type(reference), "expect")  # a worker's proxy claims to have any method
