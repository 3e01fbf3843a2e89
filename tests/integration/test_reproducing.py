"""The scripts and bug reports of findings in transformers. Each script runs for real, with its fault and without."""

import ast
import copy
from unittest import mock

import pytest
import safetensors.torch
import torch
from markdown_it import MarkdownIt

import faults
from helpers import result_of, session_of
from inferdiff.diagnose import reproduce
from inferdiff.diagnose.reproduce import assembler, literals
from inferdiff.engines.transformers.script import recipe
from inferdiff.models.files import resolve
from records import a_result, stored
from reproducing import exits, planting, script_of

HOSTILE = '=1+1 """ \'\'\' \\ `a` ``` </script><img src=x> [a](b) *c* \x1b[31m\0\ud800\n# {{ 7 * 7 }}\n===\n````\n"'


def finding_of(fault, check, dtype="float32"):
    [result] = faults.run(fault, check, dtype=dtype, diagnose=0)
    return result


@pytest.fixture(scope="module")
def crash():
    return finding_of(faults.crashes_on_long_prompts, "[dynamic]")


@pytest.mark.parametrize(
    ("fault", "check", "kind"),
    [
        (faults.cross_attention_sees_the_encoders_padding, "padded_batch", "scores"),
        (faults.kernel_has_no_window, "prefill_equals_eager[flash]", "scores"),
        (faults.positions_restart_with_each_piece, "continued_conversation", "scores"),
        (faults.rollback_spoils_the_cache, "[assistant]", "scores"),
        (faults.quantized_cache_loses_its_scale, "[float8]", "scores"),
        (faults.encoder_output_is_tiled_across_beams, "beam_scores", "beam-score"),
        (faults.best_continuation_is_dropped, "one_beam", "tokens"),
        (faults.search_always_stops_early, "slow_search", "search"),
        (faults.only_the_first_end_token_counts, "exhaustive", "rule"),
        (faults.first_calls_prompt_length_is_kept, "call_order", "state"),
        (faults.rope_base_is_five_times_too_high, "golden", "drift"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_script_is_red_with_its_fault_and_green_without(fault, check, kind, tmp_path):
    result = finding_of(fault, check)
    assert result.kind == kind
    script = script_of(result, tmp_path)
    assert "Traceback" not in exits(1, script, first=planting(fault))
    exits(0, script)
    if kind == "beam-score":
        exits(0, script, "tiny:mt5")


def test_a_threshold_holds_in_16_bits_on_a_mixture_of_experts(tmp_path):
    script = script_of(finding_of(faults.padding_is_attended, "padded_batch", "bfloat16"), tmp_path)
    assert '"bfloat16"' in script.read_text()
    exits(1, script, first=planting(faults.padding_is_attended))
    exits(0, script, "tiny:mixtral")


def test_a_crash_is_told_from_any_other_failure(crash, tmp_path):
    script = script_of(crash, tmp_path)
    assert "IndexError: index 5" in exits(1, script, first=planting(faults.crashes_on_long_prompts))
    exits(0, script)
    refusal = "import transformers\ntransformers.GenerationMixin.generate = lambda *a, **k: [].pop()"
    assert "IndexError: pop" in exits(2, script, first=refusal)
    assert "numpy" in exits(2, script, first="import sys\nsys.modules['numpy'] = None")
    exits(2, script, tmp_path / "no/such/folder")


@pytest.mark.parametrize("name", ["tiny:t5@3", "tiny:gemma3", "tiny:roformer"])
def test_a_script_builds_the_same_tiny_model(name, crash, tmp_path):
    folder = resolve(name, tmp_path).folder
    result = copy.deepcopy(crash)
    result.details["reproducer"]["tiny"] = tiny = recipe.recipe(folder, 3 * ("@" in name))
    *definitions, _ = ast.parse(script_of(result, tmp_path).read_text()).body
    with mock.patch("sys.excepthook"):
        exec(compile(ast.Module(definitions, []), "", "exec"), built := {})
    built["save_tiny"](tiny["type"], built["TINY"], tmp_path / "again")
    configs = [(each / "config.json").read_text().splitlines() for each in (tmp_path / "again", folder)]
    assert [line for line in configs[0] if "dtype" not in line] == [line for line in configs[1] if "dtype" not in line]
    ours, theirs = (safetensors.torch.load_file(each / "model.safetensors") for each in (tmp_path / "again", folder))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("broken", [(recipe, "recipe"), (assembler.Assembler, "script")])
def test_a_fault_in_writing_a_script_loses_no_finding(broken, tmp_path):
    with mock.patch.object(*broken, side_effect=KeyError("planted")):
        session = session_of("tiny:llama", "[dynamic]", plant=faults.returns_nan, diagnose=0, out=tmp_path)
    assert session.summary.exit_code == 1
    [finding] = stored(tmp_path)
    assert "planted" in (tmp_path / finding["repro"]).read_text()
    assert "It needs inferdiff" in (tmp_path / finding["bug_report"]).read_text()
    assert "needs inferdiff" in exits(2, tmp_path / finding["repro"])


def test_a_checkpoint_is_named_and_not_rebuilt(tiny_folder, tmp_path):
    folder = tiny_folder(name='it\'s "my" `model`\n')
    script = script_of(result_of(folder, "[dynamic]", plant=faults.returns_nan, diagnose=0), tmp_path)
    assert "save_tiny" not in script.read_text()
    exits(1, script, first=planting(faults.returns_nan))
    exits(0, script)


@pytest.mark.parametrize("standalone", [True, False])
def test_users_text_stays_text(standalone, crash):
    result = copy.deepcopy(crash) if standalone else a_result(verdict="diverged", input={"prompt": HOSTILE})
    result.model = result.reason = result.hint = result.promise = result.reference = HOSTILE
    result.details |= dict.fromkeys(("call", "prompt", "output", "expected", "traceback"), HOSTILE)
    result.diagnosis = dict.fromkeys(("needs", "module", "tensor"), HOSTILE)
    result.run["environment"] = {HOSTILE: HOSTILE}
    result.details["reproducer"] = result.details["reproducer"] | {"file": HOSTILE} if standalone else None
    script, report = reproduce.texts(result)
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


@pytest.mark.parametrize("value", [HOSTILE, [[*range(99)], []], {"a": {HOSTILE: [float("inf")] * 30, "b": None}, 1: 2}])
def test_a_value_survives_as_source(value):
    exec(literals.assignment(value, "VALUE"), found := {})
    assert found["VALUE"] == value
