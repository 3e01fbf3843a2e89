"""What the packaged checks declare."""

import pytest

from inferdiff.engines.mixins import Serves
from inferdiff.engines.registry import BUILT_IN
from inferdiff.plugin import declarations
from inferdiff.plugin.declarations import costs, declaration_of, needs, slow_kernel
from inferdiff.runner.cost import LAST

FOR_SOME_SERVERS = {"baseline", "own_scores", "soak", "lora"}


def test_each_check_that_a_server_can_take_says_what_it_sends():
    servers = [plugin for plugin in BUILT_IN.values() if isinstance(plugin, Serves)]
    offered = FOR_SOME_SERVERS.union(*(plugin.offers for plugin in servers))
    taken = {
        name: declaration
        for name, declaration in declarations.packaged().items()
        if offered.issuperset(declaration.needs) and not (declaration.weightless or declaration.variants)
    }
    assert len(taken) > 25
    assert [name for name, declaration in taken.items() if not declaration.sends] == []


@pytest.mark.parametrize("option", ["prompts", "text", "code", "parallel", "goldens", "lora"])
def test_each_of_the_users_files_is_meant_for_a_check(option):
    assert declarations.readers().meant[option]


def test_needs_add_up_and_a_variant_overrides_the_cost():
    marks = [decorator.mark for decorator in (costs(3, rank=7), needs("batches"), needs("attention"))]
    marks.append(slow_kernel("flex", "it compiles").mark)
    usual, slow = declaration_of(marks, ["sdpa"]), declaration_of(marks, ["flex"])
    assert usual.needs == slow.needs == ("batches", "attention")
    assert (usual.cost.rank, usual.slow_path) == (7, None)
    assert (slow.cost.rank, slow.slow_path.name) == (LAST, "flex")
