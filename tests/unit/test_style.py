"""The crudest ways of packing code are refused. Each rule is also tried on code that breaks it."""

import ast

import pytest

from records import ROOT

FOLDERS = ("src", "suites", "scripts", "benchmarks", "examples")
PINNED = ROOT / "src/inferdiff/engines/vllm/build_for_cpu.py"
"""Its bytes name the environment that it builds, so any edit makes every user build vLLM again."""
VAGUE_NAMES = {"each", "said", "theirs", "ours", "found"}


def has_a_vague_name(node):
    if isinstance(node, ast.Name):
        return isinstance(node.ctx, ast.Store) and node.id in VAGUE_NAMES
    return isinstance(node, ast.arg) and node.arg in VAGUE_NAMES


def multiplies_by_a_condition(node):
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    is_text = isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
    is_a_sequence = is_text or isinstance(node.left, ast.List | ast.Tuple | ast.JoinedStr)
    is_a_condition = isinstance(node.right, ast.Compare | ast.BoolOp)
    return is_a_sequence and (is_a_condition or ast.unparse(node.right).startswith(("bool(", "not ")))


def assigns_unrelated_values(node):
    if not (isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple)):
        return False
    computes = any(isinstance(part, ast.Call | ast.NamedExpr | ast.IfExp) for part in ast.walk(node.value))
    return isinstance(node.targets[0], ast.Tuple) and (computes or len(node.value.elts) > 2)


def assigns_within_a_subscript_or_string(node):
    return isinstance(node, ast.Subscript | ast.JoinedStr) and any(
        isinstance(part, ast.NamedExpr) for part in ast.walk(node)
    )


def nests_conditional_expressions(node):
    return isinstance(node, ast.IfExp) and any(
        isinstance(part, ast.IfExp) for part in (node.test, node.body, node.orelse)
    )


RULES = {
    has_a_vague_name: "for each in turns: pass",
    multiplies_by_a_condition: 'paths += ["reasoning"] * bool(reasoning)',
    assigns_unrelated_values: "step, names = steps[0], reply.names()",
    assigns_within_a_subscript_or_string: "step = steps[index := wrong[0]]",
    nests_conditional_expressions: "kind = 1 if a else 2 if b else 3",
}


def broken_rules(code):
    nodes = ast.walk(ast.parse(code))
    return sorted({(node.lineno, rule.__name__) for node in nodes for rule in RULES if rule(node)})


def test_the_source_breaks_no_rule():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py") if path != PINNED]
    broken = {str(path.relative_to(ROOT)): broken_rules(path.read_text()) for path in paths}
    assert {path: places for path, places in broken.items() if places} == {}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_a_broken_rule_is_seen(rule):
    assert broken_rules(RULES[rule]) == [(1, rule.__name__)]
