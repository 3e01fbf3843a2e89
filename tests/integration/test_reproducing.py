"""The scripts and bug reports of findings in transformers. Each script runs for real, with its fault and without."""

import ast
import copy
import json
from unittest import mock

import pytest
import torch
import transformers
from markdown_it import MarkdownIt

import faults
from helpers import result_of, session_of
from inferdiff.checks import expectations
from inferdiff.diagnose import reproduce
from inferdiff.diagnose.reproduce import rendering, source
from inferdiff.report.folder import make_way
from records import a_result, stored
from reproducing import command_in, command_of, exits, planting, require_readable, script_of, shell_exits

HOSTILE = '=1+1 """ \'\'\' \\ `a` ``` </script><img src=x> [a](b) *c* \x1b[31m\0\ud800\n# {{ 7 * 7 }}\n===\n````\n"'


def finding_of(fault, check, dtype="float32"):
    [result] = faults.run(fault, check, dtype=dtype, diagnose=0)
    return result


@pytest.fixture(scope="module")
def crash():
    return finding_of(faults.crashes_on_long_prompts, "[dynamic]")


def name_of(value):
    return getattr(value, "name", "")


@pytest.mark.parametrize(
    ("fault", "check", "kind"),
    [
        (faults.cross_attention_sees_the_encoders_padding, "padded_batch", "scores"),
        (faults.encoder_output_is_tiled_across_beams, "beam_scores", "beam-score"),
        (faults.best_continuation_is_dropped, "one_beam", "tokens"),
        (faults.search_always_stops_early, "slow_search", "search"),
        (faults.only_the_first_end_token_counts, "exhaustive", "rule"),
        (faults.first_calls_prompt_length_is_kept, "call_order", "state"),
        (faults.rope_base_is_five_times_too_high, "golden", "drift"),
        (faults.crashes_on_long_prompts, "[dynamic]", "crash:IndexError"),
    ],
    ids=name_of,
)
def test_the_printed_command_is_red_with_its_fault_and_green_without(fault, check, kind, tmp_path):
    result = finding_of(fault, check)
    assert result.kind == kind
    (folder := tmp_path / "it's a $folder").mkdir()
    command = command_of(result, folder)
    assert ("Traceback" in shell_exits(1, command, first=planting(fault))) == (result.verdict == "crashed")
    shell_exits(0, command)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (faults.kernel_has_no_window, "prefill_equals_eager[flash]"),
        (faults.positions_restart_with_each_piece, "continued_conversation"),
        (faults.rollback_spoils_the_cache, "[assistant]"),
        (faults.rollback_spoils_the_cache, "[lookup]"),
        (faults.quantized_cache_loses_its_scale, "[float8]"),
        (faults.returns_nan, "[dynamic]"),
    ],
    ids=name_of,
)
def test_each_path_of_wrong_scores_has_its_script(fault, check, tmp_path):
    script = script_of(finding_of(fault, check), tmp_path)
    assert "Traceback" not in exits(1, script, first=planting(fault))
    exits(0, script)


def test_a_script_with_its_own_reference_takes_another_model(tiny_folder, tmp_path):
    script = script_of(finding_of(faults.padding_is_attended, "padded_batch"), tmp_path)
    assert "of the same model" not in script.read_text()
    experts = tiny_folder("mixtral")
    exits(1, script, experts, first=planting(faults.padding_is_attended))
    exits(0, script, experts)


def test_in_16_bits_a_script_asks_for_the_model_that_its_tolerance_is_for(tiny_folder, tmp_path):
    script = script_of(finding_of(faults.padding_is_attended, "padded_batch", "bfloat16"), tmp_path)
    assert "torch.bfloat16" in script.read_text()
    assert "of the same model" in script.read_text()
    exits(1, script, first=planting(faults.padding_is_attended))
    exits(0, script)
    exits(0, script, tiny_folder("qwen2"))


def test_a_tolerance_holds_in_16_bits_on_a_mixture_of_experts(tmp_path):
    fault = faults.padding_is_attended
    script = script_of(result_of("tiny:mixtral", "padded_batch", plant=fault, dtype="bfloat16", diagnose=0), tmp_path)
    exits(1, script, first=planting(fault))
    exits(0, script)


def test_a_pass_that_is_not_finite_in_its_own_dtype(tmp_path):
    def overflows(engine):
        engine.model.lm_head.register_forward_hook(
            lambda _, __, logits: logits * torch.inf if logits.dtype == torch.bfloat16 else logits
        )

    options = {"plant": overflows, "plant_in_reference": overflows, "dtype": "bfloat16", "diagnose": 0}
    result = result_of("tiny:llama", "[dynamic]", **options)
    assert result.kind == "floor"
    command = command_of(result, tmp_path)
    shell_exits(1, command, first=planting(faults.returns_nan))
    shell_exits(0, command)


def test_a_wrong_choice_among_right_scores(tmp_path, monkeypatch):
    fault = "from transformers import LogitsProcessorList\n"
    fault += "LogitsProcessorList.__call__ = lambda _, ids, scores: scores.roll(1, -1)\n"
    processors = transformers.LogitsProcessorList
    monkeypatch.setattr(processors, "__call__", processors.__call__)  # so that it is put back
    exec(fault, {})
    result = result_of("tiny:llama", "prompts_match", diagnose=0)
    assert result.kind == "choice"
    command = command_of(result, tmp_path)
    assert "Traceback" not in shell_exits(1, command, first=fault)
    shell_exits(0, command)


def test_a_crash_is_told_from_any_other_failure(crash, tmp_path):
    script = script_of(crash, tmp_path)
    assert "IndexError: index 5" in exits(1, script, first=planting(faults.crashes_on_long_prompts))
    refusal = "import transformers\ntransformers.GenerationMixin.generate = lambda *a, **k: [].pop()"
    assert "IndexError: pop" in exits(2, script, first=refusal)
    assert "torch" in exits(2, script, first="import sys\nsys.modules['torch'] = None")
    exits(2, script, tmp_path / "no/such/folder")


def test_a_run_saves_its_tiny_model_once_and_puts_it_away_with_the_scripts(tmp_path):
    out = tmp_path / "out"
    session = session_of("tiny:llama@3", "[dynamic]", "[static]", plant=faults.returns_nan, diagnose=0, out=out)
    first, second = session.summary.results
    assert [model.name for model in (out / "repro/models").iterdir()] == ["tiny_llama_3"]
    assert first.details["script_files"][-1] == second.details["script_files"][-1] == "models/tiny_llama_3"
    assert command_in(session.text).split()[0] == first.details["python"] != "python"
    require_readable(out / first.repro)

    rebuilt = script_of(first, tmp_path).parent  # the run's own copy is gone
    weights = [(folder / "models/tiny_llama_3/model.safetensors").read_bytes() for folder in (out / "repro", rebuilt)]
    assert weights[0] == weights[1]

    make_way(out)
    assert not (out / "repro").exists()
    [archive] = (out / "earlier").iterdir()
    exits(0, archive / second.repro)


@pytest.mark.parametrize("broken", [(expectations, "steps_of"), (rendering, "standalone")])
def test_a_fault_in_writing_a_script_loses_no_finding(broken, tmp_path):
    with mock.patch.object(*broken, side_effect=KeyError("planted")):
        session = session_of("tiny:llama", "[dynamic]", plant=faults.returns_nan, diagnose=0, out=tmp_path)
    assert session.summary.exit_code == 1
    [finding] = stored(tmp_path)
    assert "planted" in (tmp_path / finding["repro"]).read_text()
    assert "It needs inferdiff" in (tmp_path / finding["bug_report"]).read_text()
    assert "needs inferdiff" in exits(2, tmp_path / finding["repro"])


def test_a_checkpoint_is_named_and_not_copied(tiny_folder, tmp_path):
    folder = tiny_folder(name='it\'s "my" `model`\n')
    script = script_of(result_of(folder, "[dynamic]", plant=faults.returns_nan, diagnose=0), tmp_path)
    assert not (script.parent / "models").exists()
    exits(1, script, first=planting(faults.returns_nan))
    exits(0, script)


def test_a_long_input_goes_to_the_data_file_which_the_script_needs(tmp_path):
    prompt = list(range(5, 95))
    result = result_of("tiny:llama", "[dynamic]", plant=faults.returns_nan, diagnose=0)
    result.details["reproducer"]["engine"]["batch"] |= {"input_ids": [prompt], "start": 90}
    result.details["reproducer"]["steps"]["arguments"]["prompts"] = [prompt]
    script = script_of(result, tmp_path)
    assert json.loads(script.with_suffix(".json").read_text())["input_ids"] == [prompt]
    exits(0, script)
    script.with_suffix(".json").unlink()
    exits(2, script)


@pytest.mark.parametrize("standalone", [True, False])
def test_users_text_stays_text(standalone, crash, tmp_path):
    result = copy.deepcopy(crash) if standalone else a_result(verdict="diverged", input={"prompt": HOSTILE})
    result.model = result.reason = result.hint = result.promise = result.reference = HOSTILE
    result.details |= dict.fromkeys(("call", "prompt", "output", "expected", "traceback"), HOSTILE)
    result.diagnosis = dict.fromkeys(("needs", "module", "tensor"), HOSTILE)
    result.run["environment"] = {HOSTILE: HOSTILE}
    result.details["reproducer"] = result.details["reproducer"] | {"model": {"name": HOSTILE}} if standalone else None
    written = reproduce.reproducer(result, tmp_path / "script.py")
    script, report = written.script, written.bug_report
    assert ("inferdiff import" not in script) == standalone
    assert HOSTILE in {node.value for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Constant)}
    assert script.replace("\n", "").isprintable()

    blocks = MarkdownIt().parse(report)
    assert sum(block.type == "heading_open" for block in blocks) == 5
    assert [block.content for block in blocks if block.info == "python"] == [script]
    assert sum("</script><img src=x>" in block.content for block in blocks if block.info == "text") == 4
    inline = [part for block in blocks for part in block.children or ()]
    assert {part.type for part in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert sum("``` </script><img src=x> [a](b) *c*" in part.content for part in inline) == 12


@pytest.mark.parametrize("value", [HOSTILE, [[*range(99)], []], {HOSTILE: [-1e-7, "\U0001f600", True], 1: None}])
def test_a_value_survives_as_source(value):
    assert ast.literal_eval(source.literal(value)) == value
    assert source.literal(value).isprintable()


@pytest.mark.parametrize("text", [HOSTILE, "\\", '""""""""', "x" * 115 + "\\", "x" * 114 + '"""'])
def test_prose_stays_within_its_docstring(text):
    [statement] = ast.parse(f'"""{source.paragraph(text)}\n"""').body
    assert "".join(statement.value.value.split()) == "".join(source.printable(text).split())
