"""The names of pytest-xdist that are no part of its API are there, and a run says so at its start if they are not."""

import pytest
from xdist.dsession import DSession
from xdist.workermanage import NodeManager

from inferdiff.core.errors import UsageError
from inferdiff.plugin.scale.gateways import require_internals


@pytest.fixture
def dsession(pytester):
    """As xdist has it before it starts any worker."""
    session = DSession(config := pytester.parseconfig("--tx=popen"))
    session.nodemanager = NodeManager(config)
    return session


def test_the_installed_xdist_has_them(dsession):
    assert require_internals(dsession) is dsession


@pytest.mark.parametrize("name", ["_clone_node", "_max_worker_restart", "report_line", "nodemanager.roots"])
def test_an_xdist_without_one_is_refused(name, dsession, monkeypatch):
    holder = dsession.nodemanager if "." in name else dsession if name in vars(dsession) else DSession
    monkeypatch.delattr(holder, name.rpartition(".")[2])
    with pytest.raises(UsageError, match=rf"pytest-xdist \d\S+ lacks DSession\.{name}, .* Install pytest-xdist==3\.9"):
        require_internals(dsession)
