"""Who gets which checks, GPUs and threads."""

import os
from pathlib import Path
from types import SimpleNamespace

import execnet
import pytest

from inferdiff import plugin
from inferdiff.core.options import Options
from inferdiff.plugin.scale.gateways import host_of, places
from inferdiff.plugin.scale.scheduler import Scheduler
from inferdiff.plugin.scale.wire import Orders
from inferdiff.runner import groups, machine

PATHS = {
    f"{model} {dtype} {check}": (original, model, dtype)
    for original, model, dtypes in (("a", "a", "32 16 8"), ("of b", "b::4", "4"), ("of b", "b::8", "8"))
    for dtype in dtypes.split()
    for check in range(2)
}


def test_a_model_is_split_only_if_a_worker_would_idle():
    def kept_together(workers):
        return [sorted({check[:-2] for check in group}) for group in groups.split(PATHS, workers)]

    assert kept_together(1) == kept_together(2) == [["a 16", "a 32", "a 8"], ["b::4 4", "b::8 8"]]
    assert kept_together(3) == [["a 32"], ["a 16"], ["a 8"], ["b::4 4", "b::8 8"]]
    assert kept_together(5) == kept_together(99) == [["a 32"], ["a 16"], ["a 8"], ["b::4 4"], ["b::8 8"]]


@pytest.mark.parametrize("shards", [1, 2, 3, 5, 10**9])
def test_every_check_has_one_shard_and_the_empty_ones_are_last(shards):
    dealt = groups.deal(PATHS, shards)
    assert dealt.keys() == PATHS.keys()
    assert set(dealt.values()) == set(range(min(shards, 5)))


def test_each_host_deals_out_its_own_gpus_and_cores():
    specs = ["popen", "ssh=me@a", "popen//via=b", "ssh=-p 22 a//python=x", "popen", "socket=a:8888"]
    hosts = [host_of(execnet.XSpec(spec)) for spec in specs]
    assert places(hosts) == [(0, 2), (0, 3), (0, 1), (1, 3), (1, 2), (2, 3)]
    shares = [machine.share(place, 3, ["5", "2"], 8, {}) for place in range(3)]
    assert shares == [{"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": "2"} for gpu in "525"]
    assert machine.share(0, 4, [], 2, {}) == {"OMP_NUM_THREADS": "1"}
    assert machine.share(0, 2, [], 8, {"OMP_NUM_THREADS": "3"}) == machine.share(0, 1, [], 8, {}) == {}


@pytest.mark.parametrize(("named", "gpus"), [("3, GPU-8932f937", ["3", "GPU-8932f937"]), ("", []), ("0,-1,1", ["0"])])
def test_only_the_gpus_that_the_user_left_visible_count(named, gpus):
    assert machine.visible_gpus({"CUDA_VISIBLE_DEVICES": named}) == gpus


def test_a_worker_has_its_share_before_it_imports_anything(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    group = execnet.Group()
    try:
        channel = (gateway := group.makegateway("popen")).remote_exec(machine)
        channel.send({"place": 1, "workers": 2, "takes_gpu": True, "folder": None, "arguments": None})
        channel.waitclose()
        found = gateway.remote_exec("import os; channel.send(dict(os.environ))").receive()
    finally:
        group.terminate(10)
    assert (found["CUDA_VISIBLE_DEVICES"], found["OMP_NUM_THREADS"]) == ("6", str(max(1, machine.cores() // 2)))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,6"


@pytest.mark.parametrize(
    ("arguments", "workers"),
    [(["--inferdiff", "-m", "gpu"], 3), (["--inferdiff", "-m", "cpu"], None), ([], None)],
)
def test_auto_means_a_worker_for_each_gpu(arguments, workers, pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    monkeypatch.delenv("PYTEST_XDIST_AUTO_NUM_WORKERS", raising=False)
    assert plugin.pytest_xdist_auto_num_workers(pytester.parseconfig(*arguments)) == workers


def test_options_and_earlier_inputs_arrive_as_they_were_sent():
    options = Options(prompts=Path("a \udcff.txt"), texts=(Path("b"),), budget=(("kl", 0.1),), shard=(1, 2))
    orders = Orders(options, {("suite", "check"): [{"prompt": [1, 2]}]})
    arrived = Orders.decode(execnet.loads(execnet.dumps(orders.encode())))
    assert arrived == orders
    assert not arrived.options.names("quantization")


class Worker:
    shutting_down = False

    def __init__(self):
        self.given = []

    def send_runtest_some(self, indices):
        self.given.append(list(indices))

    def shutdown(self):
        self.shutting_down = True


@pytest.mark.parametrize(("dist", "handed_out"), [("loadfile", [[0, 1, 2], [3, 4]]), ("load", [[0, 1, 2], [3], [4]])])
def test_other_tests_keep_their_own_scheduling(dist, handed_out):
    ids = ["one.py::check", "two.py::check", "three.py::check", "own.py::first", "own.py::second"]
    checks = SimpleNamespace(group_of=lambda nodeid: 0 if "check" in nodeid else None)
    scheduler, workers = Scheduler(checks, 2, dist, keeps_workers=False), [Worker(), Worker()]
    for worker in workers:
        scheduler.add_node(worker)
        scheduler.add_node_collection(worker, ids)
    scheduler.schedule()
    assert workers[0].given + workers[1].given == handed_out
    assert scheduler.remove_node(workers[1]) == "own.py::first"  # xdist reports its crash, and it does not run again
    for index in (0, 1):
        scheduler.mark_test_complete(workers[0], index)
    assert (workers[0].given[1:], workers[0].shutting_down) == ([[4]], False)
