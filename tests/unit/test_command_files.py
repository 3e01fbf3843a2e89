"""A stopped run's answers are stale once a file of its launch command has changed, however the command names it."""

import pytest

from inferdiff.core.launch import Launch, Role, Setting, Use
from inferdiff.engines.server.command_files import states_of_its_files


def files_of(flag, value, role, use=Use.ANY):
    launch = Launch(("no-such-server",), (Setting(flag, (flag, value), role, use),))
    return [path for path, _, _ in states_of_its_files(launch)]


@pytest.mark.parametrize("value", ["PATH", "PATH:0.5", "other.gguf,PATH", "name=PATH", '{"path": "PATH"}'])
def test_an_adapter_counts(value, tmp_path):
    adapter = tmp_path / "adapter.gguf"
    adapter.touch()
    assert files_of("--lora", value.replace("PATH", str(adapter)), Role.INERT, Use.ADAPTER) == [str(adapter)]


def test_a_log_does_not_count(tmp_path):
    log = tmp_path / "server.log"
    log.touch()
    assert files_of("--log-file", str(log), Role.INERT) == []
