"""What the case loop promises, for every suite: replay, earlier inputs, acceptance, a budget and Ctrl-C."""

import contextlib
import functools
import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import pytest
import transformers

import converted
import faults
import request_faults
from faults.constraints import mask_adds_the_size_of_its_batch
from helpers import session_of
from inferdiff.core.budget import Budget
from inferdiff.core.options import SUITES
from inferdiff.diagnose.needs import Needs
from inferdiff.models.tiny import write_tiny
from records import issue_for
from serving import chat_file, chat_server, free_port, llama_server, tiny_file
from toy_server import faults as server_faults
from toy_server import shared_url

AMPLE = 600
TEMPLATE = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}"


@dataclass(frozen=True)
class Entry:
    suite: str
    check: str
    stage: Callable
    """Takes a folder and whether to plant the fault. Yields the options of a run, under one name of the model."""
    one_finding: str = ""
    """Why the check has no second finding for an accepted one to hide, if it has none."""
    one_input: str = ""
    """Why it has no smaller input and no earlier one, if it has none."""
    second_case: dict = field(default_factory=dict)
    """Options without which the check has only one case."""
    slow: bool = False


def in_transformers(plant, **options):
    def stage(folder, faulty):
        yield {"model": "tiny:llama", "plant": plant if faulty else None, **options}

    return stage


def wrong_translations(folder, faulty):
    files = folder / "source.txt", folder / "target.txt"
    for file in files:
        file.write_text("a ferry\nthe last ferry\n")
    yield {"model": "tiny:llama", "plant": faults.wrong_norm_epsilon if faulty else None, "parallel": files}


def original_in(folder, model_type):
    if not (original := folder / "original").exists():
        write_tiny(model_type, 0, original)
    return original


def wrong_rope_base_in_the_config(folder, faulty):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}} if faulty else {}
    write_tiny("llama", 0, folder / "copy", **rope)
    yield {"model": folder / "copy", "reference": str(original_in(folder, "llama"))}


def in_a_gguf_file(folder, faulty, model_type, **fault):
    converted.worker("llamacpp")
    original = original_in(folder, model_type)
    file = converted.gguf_of(original, folder / "model.gguf", **(fault if faulty else {}))
    return {"model": file, "reference": str(original), "dtype": None}


def missing_merges(folder, faulty):
    yield in_a_gguf_file(folder, faulty, "bpe", metadata={"tokenizer.ggml.merges": lambda merges: merges[:-20]})


def template_without_system_messages(folder, faulty):
    tokenizer = transformers.AutoTokenizer.from_pretrained(original := original_in(folder, "bpe"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(original)
    wrong = TEMPLATE.replace("message['role']", "'user'")
    yield in_a_gguf_file(folder, faulty, "bpe", metadata={"tokenizer.chat_template": wrong})


def quantized(folder, faulty, **fault):
    options, small = in_a_gguf_file(folder, faulty, "bpe", **fault), folder / "small.gguf"
    tool = converted.worker("llamacpp").with_name("llama-quantize")
    subprocess.run([tool, options["model"], small, "Q8_0"], check=True, capture_output=True)
    return options | {"model": small}


def wrong_rope_base_in_a_quantized_file(folder, faulty):
    yield quantized(folder, faulty, metadata={"llama.rope.freq_base": 500.0})


def lossy_quantized_file(folder, faulty):
    options = quantized(folder, faulty, tensor=("blk.0.ffn_down.weight", lambda values: -values))
    (text := folder / "texts").mkdir(exist_ok=True)
    for number in range(12):
        (text / f"{number}.txt").write_text(f"Ferry number {number} leaves the harbour at seven. " * 3)
    yield options | {"texts": [text], "budget": [("kl", 0.01)]}


@functools.cache
def served_in(folder):
    return tiny_file("llama", folder), free_port()


def wrong_rope_base_in_a_server(folder, faulty):
    file, port = served_in(folder)
    with llama_server(file, *["--rope-freq-base", 100] * faulty, port=port) as server:
        yield {"model": server.url, "reference": "tiny:llama", "dtype": None}


@functools.cache
def chat_in(folder):
    return chat_file(folder), free_port()


def wrong_template_in_a_server(folder, faulty):
    file, port = chat_in(folder)
    (template := folder / "wrong.jinja").write_text(TEMPLATE)
    with chat_server(file, *["--chat-template-file", template] * faulty, port=port) as server:
        yield {"model": server.url, "reference": "tiny:chat", "dtype": None}


def in_the_toy_server(fault):
    def stage(folder, faulty):
        served_model = fault if faulty else server_faults.READER
        minutes = 10 if faulty else 0.01  # a soak ends sooner, once it has described its fault
        yield {"model": shared_url(), "served_model": served_model, "dtype": None, "minutes": minutes}

    return stage


ENTRIES = [
    Entry(
        "conversion",
        "metadata_match_the_original",
        wrong_rope_base_in_the_config,
        one_finding="one finding names every field that differs",
        one_input="the input is the file itself",
    ),
    Entry("tokenization", "ids_match[code]", missing_merges, one_finding="one finding counts all texts", slow=True),
    Entry("tokenization", "chat_template_matches", template_without_system_messages, slow=True),
    Entry("decoding", "cache_equals_no_cache[dynamic]", in_transformers(faults.wrong_norm_epsilon)),
    Entry("attention", "prefill_equals_eager[flash]", in_transformers(faults.wrong_norm_epsilon, profile="sweep")),
    Entry(
        "quantization",
        "runtime_equals_dequantized",
        wrong_rope_base_in_a_quantized_file,
        second_case={"profile": "nightly"},
        slow=True,
    ),
    Entry(
        "quantization",
        "loss_on_text",
        lossy_quantized_file,
        one_finding="one finding names every figure that is over its budget",
        one_input="the input is the corpus and the budget that the user gives",
        slow=True,
    ),
    Entry("serving", "long_prompt_matches_the_reference", wrong_rope_base_in_a_server, slow=True),
    Entry("chat", "reply_is_right_at_each_stage", wrong_template_in_a_server, slow=True),
    Entry("sampling", "options_are_applied[alone]", in_transformers(request_faults.processors_run_twice)),
    Entry(
        "sense",
        "start_of_a_long_context_is_kept",
        in_the_toy_server(server_faults.FORGETS_ITS_START),
        one_finding="one finding tells the length",
        one_input="the input is the packaged text",
    ),
    Entry(
        "soak",
        "probes_do_not_drift",
        in_the_toy_server(server_faults.STREAMS_ARE_SCRAMBLED),
        one_finding="one finding counts all wrong answers",
        one_input="each smaller input would be another soak",
    ),
    Entry("lora", "adapter_equals_merged_weights", in_transformers(request_faults.adapter_scale_is_not_applied)),
    Entry("state", "call_order_changes_nothing", in_transformers(faults.first_calls_prompt_length_is_kept)),
    Entry("constrained", "output_satisfies_constraint[choice]", in_transformers(mask_adds_the_size_of_its_batch)),
    Entry("translation", "translations_match_the_reference", wrong_translations),
    Entry("golden", "output_matches_golden", in_transformers(faults.wrong_norm_epsilon)),
]


def test_every_suite_has_an_entry():
    """What the launch suite shrinks and stores is its command, which test_launch_commands.py covers."""
    assert {entry.suite for entry in ENTRIES} == set(SUITES) - {"launch"}


@contextlib.contextmanager
def experiments(error=None):
    """Every experiment asks the budget first. Yields a list with an item for each that may start, or raises there."""
    allows, started = Budget.allows, []

    def asked(budget, keeping=0.0):
        if allowed := allows(budget, keeping):
            started.append(budget)
            if error:
                raise error
        return allowed

    with mock.patch.object(Budget, "allows", asked), mock.patch.object(Needs, "sentence", return_value=None):
        yield started


def size(stored):
    """Of the token ids, texts and steps in a stored input."""
    if isinstance(stored, dict):
        return sum(size(value) for name, value in stored.items() if name not in ("method", "settings"))
    return sum(map(size, stored)) if isinstance(stored, list) else len(stored) if isinstance(stored, str) else 1


def essence(result):
    return result.verdict, result.kind, result.reason, result.input


@pytest.mark.parametrize(
    "entry",
    [pytest.param(each, id=f"{each.suite}/{each.check}", marks=[pytest.mark.slow] * each.slow) for each in ENTRIES],
)
def test_the_contract(entry, tmp_path):
    def run(staged, **more):
        options = {"suites": [entry.suite], "diagnose": 0} | staged | more
        session = session_of(options.pop("model"), entry.check, **options)
        assert session.error is None
        [result] = session.summary.results
        return result

    stage, out = contextlib.contextmanager(entry.stage), tmp_path / "out"
    with stage(tmp_path, True) as faulty:
        # Without a budget no experiment runs. With one, the input gets smaller.
        with experiments() as started:
            found = run(faulty)
            assert (found.is_red, started, "needs" in found.diagnosis) == (True, [], False)
            shrunk = run(faulty, diagnose=AMPLE, out=out)
        assert (shrunk.is_red, shrunk.kind, bool(started)) == (True, found.kind, True)
        if entry.one_input:
            assert essence(shrunk) == essence(found)
        elif entry.suite == "constrained":  # its first case has the simplest value of each argument already
            assert shrunk.input == found.input == {"batched": False, "no_pad": False, "spare": False}
        else:
            assert size(shrunk.input) < size(found.input or found.request["arguments"])

        # Ctrl-C in the first experiment leaves the finding as it was found.
        with experiments(KeyboardInterrupt) as started:
            assert (essence(run(faulty, diagnose=AMPLE)), len(started)) == (essence(found), 1)

        # The stored input shows the fault again, and it alone runs.
        stored = json.loads(shrunk.to_line())["input"] or {}
        again = run(faulty, replay=stored)
        assert (again.verdict, again.kind) == (shrunk.verdict, shrunk.kind)
        assert again.input == shrunk.input or again.input["texts"][0] in stored["texts"]  # it holds one for each cause

        # An accepted finding hides no other. This issue fits the first one alone, by the figures in its reason.
        (issues := tmp_path / "known.toml").write_text(issue_for("*", engine=found.engine, reason=found.reason))
        with experiments() as started:
            other = run(
                faulty | entry.second_case,
                known_issues=[issues],
                accept=["ours"],
                diagnose=AMPLE if entry.one_finding else 0,
            )
        if entry.one_finding:
            assert (other.accepted, essence(other), started) == (True, essence(found), [])
        else:
            assert (other.is_red, other.reason != found.reason) == (True, True)

    with stage(tmp_path, False) as healthy:
        mended = run(healthy, replay=stored)
        assert mended.verdict == "pass"
        assert entry.one_input or mended.cases <= len(stored.get("texts", [0]))

        # The next run in the same folder tries that input first, whatever its seed.
        later = run(healthy, out=out, seed=1)
        assert (later.verdict, later.details.get("replayed")) == ("pass", None if entry.one_input else [stored])
