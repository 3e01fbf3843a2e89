"""What the tokenization checks compare. Each comparison of many texts gives the cases to run it on."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from inferdiff import cache
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Subject
from inferdiff.checks.tokenization import causes, cost
from inferdiff.checks.tokenization.causes import Side
from inferdiff.checks.tokenization.samples import PACKAGED, Sample, corpus, samples
from inferdiff.checks.tokenization.spaces import Conversations, Texts
from inferdiff.core.budget import SMALL, Budget
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Crash, Finding, NotApplicable, NotRun, UsageError
from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import Reference, Tokenizer
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.results import ASKED_OF, TOKENIZER_CALL
from inferdiff.core.trace import Ints
from inferdiff.core.words import plural, some
from inferdiff.engines.capabilities import FOLDER_TOKENIZER
from inferdiff.engines.mixins import RunsOriginals
from inferdiff.engines.registry import DEFAULT
from inferdiff.inputs.chat_templates import rendered
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.judge.strings import shrink
from inferdiff.models import memory
from inferdiff.models.files import has_tokenizer
from inferdiff.models.standard import AUTO, FILE, Standard, frame_of
from inferdiff.models.text import CheckpointText, Messages
from inferdiff.reference.truth import TransformersReference

_SHARES = (0.75, 0.9, 0.98)
"""Of the context, for prompts that are cut from the corpus to see whether they still fit."""
_LONGEST_CONTEXT = 1 << 15
_PREDICTED = 4
_FOLDER = "AutoTokenizer on the candidate"
_MARKER = re.compile(
    r"<[|\uff5c].*[|\uff5c]>|<(pad|mask|2mass|unused\d+|(start|end)_of_turn|eos|/s|(fim|repo|file)[-\w]+)>|\[@BOS@]"
)
_RARE_CONTROLS, _ONLY_RARE_CONTROLS = re.compile("[\x00\x85]"), "only-nul-or-next-line"
"""The tag says that all of a finding's texts agree without these two characters."""
_TIDIED = re.compile(r" +(?=[?!.,']|n't)|(?<=') +")

Batched = Callable[[Sequence[Any]], list[Any]]


class TokenJudge:
    def __init__(self, subject: Subject, evidence: Evidence) -> None:
        self._subject = subject
        self._evidence = evidence
        self._original = subject.sources.require_original()
        self._standard = subject.part("standard", lambda: Standard(self._original, subject.sources.text))
        self._is_a_folder = FOLDER_TOKENIZER in subject.pairing.offers
        self._blames_the_folder = self._is_a_folder
        self._title = _FOLDER if self._is_a_folder else subject.plugin.title

    @property
    def _original_as_loaded(self) -> Tokenizer | None:
        """For a folder, the original's tokenizer as the same library loads it.

        That library may itself depart from a tokenizer.json. A folder that gives what its original gives has no fault.
        """
        if not self._is_a_folder:
            return None
        return self._subject.part("original as loaded", lambda: self._subject.tokenizer_in(self._original.folder))

    def samples(self, *kinds: str) -> Iterable[Sample]:
        return itertools.chain.from_iterable(map(self._samples, kinds))

    def same_ids(self, texts: Iterable[Sample], *, prompts_from: str | None = None) -> Texts:
        """``prompts_from`` names the corpus from which to cut prompts that nearly fill the context."""
        self._evidence.details[TOKENIZER_CALL] = "encode"
        third = self._auto() if self._standard.name == FILE else None
        return self._compare(self._engine(), third, texts, prompts_from)

    def auto_tokenizer_agrees(self, texts: Iterable[Sample]) -> Texts:
        self._evidence.details[TOKENIZER_CALL] = "auto_encode"
        self._ask_of_the_original()
        third = None
        if not isinstance(self._subject.plugin, RunsOriginals):
            with contextlib.suppress(NotRun):
                third = Side(self._title, self._subject.tokenizer.encode)
        return self._compare(self._auto(), third, texts, "code")

    def auto_tokenizer_decodes(self, texts: Iterable[Sample]) -> Texts:
        self._evidence.details[TOKENIZER_CALL] = "auto_decode"
        self._ask_of_the_original()
        return self._same_text(self._subject.auto_tokenizer.decode, texts, tidies=False)

    def same_text(self, method: str, texts: Iterable[Sample]) -> Texts:
        """The engine's ``decode`` or ``stream`` makes the same text of the same ids."""
        self._evidence.details[TOKENIZER_CALL] = method
        decode = getattr(self._subject.tokenizer, method)
        if original := self._original_as_loaded:
            decode = self._unless_inherited(decode, original.decode, self._standard.decode)
        return self._same_text(decode, texts, tidies=method == "decode" and not self._is_a_folder)

    def _same_text(self, decode: Callable[..., list[str]], texts: Iterable[Sample], *, tidies: bool) -> Texts:
        standard = self._standard
        failing: list[str] = []
        count = 0

        def decoded(some: Sequence[str]) -> list[tuple[str, str]]:
            ids = [each.tolist() for each in standard.encode(some)]
            return list(zip(decode(ids), standard.decode(ids), strict=True))

        def wrong(some: Sequence[str]) -> Iterator[int]:
            return (at for at, pair in enumerate(decoded(some)) if not self._alike(*pair, whole=tidies))

        def compare(some: Sequence[str], _: object) -> None:
            nonlocal count
            failing.extend(some[index] for index in wrong(some))
            count += len(some)
            self._evidence.record(Aspect.TEXT, Against.ORIGINAL, len(some))

        def verdict(budget: Budget) -> Finding | None:
            self._evidence.cases = count
            if not failing:
                self._evidence.summary = f"The ids of {plural(count, 'text')} decode as {standard.name} decodes them."
                return None
            text = shrink(min(failing, key=len), lambda some: next(wrong(some), None) if budget.allows() else None)
            [(ours, theirs)], ids = decoded([text]), standard.encode([text])[0].tolist()
            said = f"{len(failing):,} of {count:,} texts decode differently. The ids {ids} give {ours!r}"
            finding = _finding("text", f"{said}, not {theirs!r}.", [text], output=ours, expected=theirs)
            if not any(True for _ in wrong([_RARE_CONTROLS.sub("", each) for each in failing])):
                finding.tags.add(_ONLY_RARE_CONTROLS)
            return self._laid_to_the_folder(finding)

        return Texts(texts, compare, verdict, self._evidence)

    def same_frame(self) -> None:
        """The engine puts the same tokens around a prompt."""
        self._evidence.details[TOKENIZER_CALL] = "frame"
        tokenizer, standard = self._subject.tokenizer, self._standard
        ours, theirs, auto = frame_of(tokenizer), frame_of(standard), frame_of(self._subject.auto_tokenizer)
        self._evidence.record(Aspect.IDS, Against.ORIGINAL)
        expected, source = theirs, standard.name
        if auto != theirs and self._config_sets_the_frame() and (ours == auto or self._is_a_folder):
            self._evidence.note(f"tokenizer_config.json overrides what {FILE} puts around a prompt.")
            expected, source = auto, "the original"
        elif ours == auto != theirs and self._is_a_folder:
            self._evidence.note(f"Where the folder departs from {standard.name}, its original does too.")
            expected = auto
        if ours != expected:
            shown = [" ".join([*map(standard.piece, a), "TEXT", *map(standard.piece, b)]) for a, b in (ours, expected)]
            finding = Finding("frame", f"{self._title} makes a prompt {shown[0]}; {source} makes it {shown[1]}.")
            odd = self._title if auto == theirs else standard.name if auto == ours else None
            blamed = f"{odd} is the odd one out. " if odd and standard.name == FILE else ""
            finding.hint = blamed + (
                "A folder sets this in the post_processor of tokenizer.json, and a GGUF file in "
                "tokenizer.ggml.add_bos_token and add_eos_token."
            )
            raise finding
        self._evidence.summary = (
            f"Both put {plural(len(ours[0]), 'token')} before a prompt and {len(ours[1])} after it."
        )

    def is_included(self) -> None:
        """Where the original has a tokenizer, so has the folder."""
        self._evidence.record(Aspect.SETTINGS, Against.ORIGINAL)
        if not has_tokenizer(self._subject.sources.given.path):
            finding = Finding("tokenizer-files", "The original has a tokenizer, and the folder has none.")
            finding.hint = "Its users cannot load it as they load the original. Copy the tokenizer's files into it."
            raise finding
        self._evidence.summary = f"The folder has a tokenizer of {self._subject.tokenizer.info.vocabulary:,} tokens."

    def same_hidden_tokens(self) -> None:
        """The engine leaves the same added tokens out of the text that it prints."""
        added, hidden = self._standard.added, set(self._subject.tokenizer.info.control_ids)
        if not added:
            raise NotApplicable("the tokenizer has no added tokens")
        wrong = {token for token in added if added[token].special != (token in hidden)}
        if original := self._original_as_loaded:
            wrong &= hidden ^ set(original.info.control_ids)
        else:  # converters and engines decide for themselves about tokens that look like markers, in both directions
            wrong = {token for token in wrong & hidden if not _MARKER.fullmatch(added[token].content)}
        self._evidence.cases = len(added)
        self._evidence.record(Aspect.TEXT, Against.ORIGINAL, len(added))
        if wrong:
            verbs = {"hides": wrong & hidden, "prints": wrong - hidden}
            listed = {verb: [repr(added[token].content) for token in sorted(verbs[verb])] for verb in verbs}
            said = " and ".join(f"{verb} {some(names)}" for verb, names in listed.items() if names)
            finding = Finding("hidden-tokens", f"In generated text, {self._title} {said}, unlike the original.")
            finding.hint = 'Engines hide a token that is "special" in tokenizer.json, or of the type CONTROL in GGUF.'
            raise finding
        self._evidence.summary = f"Of {plural(len(added), 'added token')}, none is hidden or printed by mistake."

    def same_chats(self, conversations: Iterable[PromptEntry]) -> Conversations:
        """The engine's template makes the original's text. Its own tokenizer reads both, so only templates count."""
        self._evidence.details[TOKENIZER_CALL] = "chat_template"
        text, tokenizer = self._subject.sources.text, self._subject.tokenizer
        if not isinstance(text, CheckpointText) or not text.tokenizer.chat_template:
            raise NotApplicable("the original has no chat template")
        if not tokenizer.info.has_chat_template:
            raise Finding("template", "The original has a chat template, and the candidate has none.")

        def compare(messages: Messages, tools: Any) -> None:
            try:
                expected = rendered(text, ChatPrompt(messages, tools))
            except Exception as error:  # a template may refuse a role
                raise NotRun("the original's chat template refuses the conversation") from error
            assert expected is not None
            if tools and (template := tokenizer.info.template_for_tools):
                ours = tokenizer.encode([_rendered_with(template, text, messages, tools)])[0].tolist()
            else:
                ours = tokenizer.chat(messages, tools)
            self._evidence.record(Aspect.TEMPLATE, Against.ORIGINAL)
            if ours != tokenizer.encode([expected])[0].tolist():
                what = plural(len(messages), "message") + (" with tools" if tools else "")
                reason = f"The chat template makes another prompt of {what}."
                output = getattr(tokenizer, "decode" if self._is_a_folder else "stream")([ours])[0]
                raise _finding("template", reason, None, output=output, expected=expected)
            agreeing = plural(self._evidence.cases + 1, "conversation")
            self._evidence.summary = f"The template makes the same prompt of {agreeing}."

        return Conversations(conversations, compare)

    def _ask_of_the_original(self) -> None:
        """A check of AutoTokenizer is about transformers and the original, whichever engine the run is about."""
        self._blames_the_folder = False
        if self._standard.name != FILE:
            raise NotApplicable(f"the model has no {FILE} to compare AutoTokenizer with")
        if not isinstance(self._subject.plugin, RunsOriginals):
            target = self._subject.target
            self._evidence.details[ASKED_OF] = {"model": target.model, "engine": target.engine}
            self._evidence.about = {"model": self._original.name, "engine": DEFAULT.name, "reference": None}

    def _samples(self, kind: str) -> Iterable[Sample]:
        made = samples(kind, self._subject, self._standard)
        return self._subject.part(f"{kind} texts", lambda: list(made)) if kind in PACKAGED else made

    def _compare(self, side: Side, third: Side | None, texts: Iterable[Sample], prompts_from: str | None) -> Texts:
        tally = cost.Tally(self._subject.context)

        def compare(some: Sequence[str], batch: Sequence[Sample]) -> None:
            with ThreadPoolExecutor(1) as beside:  # the engine works in its own process meanwhile
                expected = beside.submit(self._standard.encode, some)
                for sample, ours, theirs in zip(batch, side.encode(some), expected.result(), strict=True):
                    tally.add(sample, len(ours), len(theirs), same=np.array_equal(ours, theirs))
            self._evidence.record(Aspect.IDS, Against.ORIGINAL, len(some))

        return Texts(texts, compare, functools.partial(self._verdict, tally, side, third, prompts_from), self._evidence)

    def _verdict(
        self, tally: cost.Tally, side: Side, third: Side | None, prompts_from: str | None, budget: Budget
    ) -> Finding | None:
        standard, evidence = self._standard, self._evidence
        tally.end_file()
        evidence.cases = tally.texts
        if not tally.texts:
            raise NotApplicable("the tokenizer has no such tokens")
        if not tally.differing:
            evidence.summary = f"{plural(tally.texts, 'text')} with {tally.tokens:,} tokens get {standard.name}'s ids."
            return None
        found = causes.find_causes(tally.mismatches, side, standard, third, budget)
        if "tokenization" not in evidence.details:  # a diagnosis changes only the causes
            if prompts_from:
                self._fit_long_prompts(side, tally, prompts_from)
            predictions = self._predictions(side, tally.mismatches)
            evidence.details["tokenization"] = tally.details() | {"predictions": predictions}
        evidence.details["tokenization"] |= {"causes": found, "side": side.name, "standard": standard.name}
        first, (right, wrong, *_) = found[0], found[0]["sides"]
        reason = (
            f"{tally.differing:,} of {plural(tally.texts, 'text')} get other ids ({tally.inflation:+.1%} tokens). "
            f"Smallest: {first['text']!r} is {wrong['ids']} in {side.name} and {right['ids']} in {standard.name}."
        )
        if tally.overflow_count:
            reason += (
                f" The context of {tally.context:,} fits {plural(tally.overflow_count, 'prompt')} on one side only."
            )
        finding = _finding("ids", reason, [cause["text"] for cause in found])
        finding.hint = f"{causes.ADVICE[first['cause']]} {causes.blame(first)}".strip()
        plainer = [_RARE_CONTROLS.sub("", sample.text) for sample in tally.mismatches]
        with contextlib.suppress(Crash):
            if len(plainer) == tally.differing and all(map(_equal, side.encode(plainer), standard.encode(plainer))):
                finding.tags.add(_ONLY_RARE_CONTROLS)
        return self._laid_to_the_folder(finding)

    def _laid_to_the_folder(self, finding: Finding) -> Finding:
        """One library reads both folders, so only their files can differ."""
        if self._blames_the_folder:
            finding.hint = "The candidate's tokenizer is not the original's. Copy the original's files over it."
            finding.diagnosis["tensor"] = "the candidate's tokenizer files"
        return finding

    def _fit_long_prompts(self, side: Side, tally: cost.Tally, kind: str) -> None:
        if not tally.context or tally.context > _LONGEST_CONTEXT:
            return
        text = "\n".join(sample.text for sample in corpus(kind))
        text *= tally.context // max(len(self._standard.encode([text])[0]), 1) + 1
        for share in _SHARES:
            prompt = self._standard.start(text, int(share * tally.context))
            with contextlib.suppress(Crash):
                sizes = (len(each.encode([prompt])[0]) for each in (side, self._standard))
                tally.fit(f"the packaged {kind}, cut to {share:.0%} of the context", *sizes)

    def _predictions(self, side: Side, mismatches: Sequence[Sample]) -> dict[str, Any] | None:
        try:
            reference = self._subject.part("weights", self._load_reference)
            texts = [_around_line(sample.text, side, self._standard) for sample in mismatches[:_PREDICTED]]
            encoded = zip(side.encode(texts), self._standard.encode(texts), strict=True)
            pairs = [(tuple(ours.tolist()), tuple(theirs.tolist())) for ours, theirs in encoded]
            usable = [pair for pair in pairs if all(0 < len(each) <= 512 for each in pair) and pair[0] != pair[1]]
            return cost.predictions(reference, usable, tuple(frame_of(self._standard)[0]))
        except (NotRun, UsageError, Crash) as reason:
            self._evidence.note(f"The change in predictions was not measured: {str(reason).rstrip('.')}.")
            return None

    def _alike(self, ours: str, theirs: str, *, whole: bool) -> bool:
        """Equal, but for the spaces that the tokenizer does not keep anyway."""
        if not self._standard.keeps_spaces:
            return ours.replace(" ", "") == theirs.replace(" ", "")
        forms = [ours, ours.removeprefix(" ")] if self._standard.adds_a_space else [ours]
        # llama.cpp's whole decoding drops the spaces before punctuation, as clean_up_tokenization_spaces does.
        return theirs in forms or (whole and any(_TIDIED.sub("", each) == _TIDIED.sub("", theirs) for each in forms))

    def _engine(self) -> Side:
        tokenizer, original = self._subject.tokenizer, self._original_as_loaded
        if original is None:
            return Side(self._title, tokenizer.encode)
        encode = self._unless_inherited(tokenizer.encode, original.encode, self._standard.encode)
        return Side(self._title, encode)

    def _unless_inherited(self, folder: Batched, original: Batched, standard: Batched) -> Batched:
        """``folder``, with the standard's result wherever it departs from that only as the original does."""

        def run(inputs: Sequence[Any]) -> list[Any]:
            actual, expected = folder(inputs), standard(inputs)
            departing = [at for at in range(len(inputs)) if not _equal(actual[at], expected[at])]
            inherited = original([inputs[at] for at in departing]) if departing else []
            for at, result in zip(departing, inherited, strict=True):
                if _equal(actual[at], result):
                    actual[at] = expected[at]
                    self._evidence.note(f"Where the folder departs from {self._standard.name}, its original does too.")
            return actual

        return run

    def _auto(self) -> Side:
        return Side(AUTO, self._subject.auto_tokenizer.encode)

    def _load_reference(self) -> Reference:
        files, device = self._original, self._subject.target.device
        if not files.parameters:
            raise NotRun("the original is not a model that generates text")
        if reason := memory.too_large(files.parameters, device, "float32"):
            raise NotRun(reason)
        files.fetch_weights()
        store = None if files.parameters < SMALL else cache.passes()
        resident = memory.reference_placement(files.parameters, device, "float32")["resident_truth"]
        return TransformersReference(files.folder, device, "float32", resident_truth=resident, store=store)

    def _config_sets_the_frame(self) -> bool:
        file = self._original.folder / "tokenizer_config.json"
        return file.is_file() and bool({"add_bos_token", "add_eos_token"} & json.loads(file.read_bytes()).keys())


def _rendered_with(template: str, text: CheckpointText, messages: Messages, tools: Any) -> str:
    with engine_call("Applying the chat template"):
        apply = text.tokenizer.apply_chat_template
        return str(apply(messages, tools=tools, chat_template=template, add_generation_prompt=True, tokenize=False))


def _equal(one: Ints | str, other: Ints | str) -> bool:
    return one == other if isinstance(one, str) else np.array_equal(one, other)


def _around_line(text: str, side: Side, standard: Standard) -> str:
    """The text up to the end of the first line by which the two sides have parted, from a few lines before."""
    lines = text.splitlines(keepends=True)
    windows = ["".join(lines[max(0, end - 3) : end]) for end in range(1, len(lines) + 1)]
    pairs = zip(windows, side.encode(windows), standard.encode(windows), strict=True)
    return next((window for window, ours, theirs in pairs if not np.array_equal(ours, theirs)), text).rstrip() or text


def _finding(kind: str, reason: str, texts: list[str] | None, **details: str) -> Finding:
    finding = Finding(kind, reason)
    finding.input, finding.details = {"texts": texts} if texts else None, dict(details)
    return finding
