"""The requests and replies of vLLM and SGLang. Neither runs here, so a proxy translates for the real llama-server."""

import json

import pytest

from helpers import results_of, session_of, verdicts
from serving import llama_server, proxy, tiny_file

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]
COMPARED = {"reference": "tiny:llama", "dtype": None, "diagnose": 0}
CHECKS = ("streamed_equals_whole", "cached_prefix_equals_cold")


@pytest.fixture(scope="module")
def served_file(tmp_path_factory):
    return tiny_file("llama", tmp_path_factory.mktemp("served"))


def speaking_as(owner, *, reports_cache=True, shift=0.0):
    salts = []

    def name(entry):
        return f"token_id:{entry['id']}" if owner == "vllm" else entry["token"]

    def translated(line):
        head, brace, rest = line.partition("{")
        if not brace:
            return line
        reply = json.loads(brace + rest)
        reply.pop("timings", None)
        [choice] = reply["choices"]
        entries = (choice["logprobs"] or {}).get("content", [])
        choice["token_ids"] = [entry["id"] for entry in entries]
        choice["logprobs"] = {
            "tokens": list(map(name, entries)),
            "token_logprobs": [entry["logprob"] + shift for entry in entries],
            "top_logprobs": [{name(top): top["logprob"] + shift for top in each["top_logprobs"]} for each in entries],
        }
        if "usage" in reply and not reports_cache:
            del reply["usage"]["prompt_tokens_details"]
        return head + json.dumps(reply)

    def tamper(exchange):
        if exchange.path == "/v1/models":
            return 200, json.dumps({"data": [{"id": "tiny", "owned_by": owner, "max_model_len": 512}]}), {}
        if not exchange.body:
            said = {"/version": {"version": "1.2"}, "/server_info": {"version": "1.2", "dtype": "half"}}
            return 200, json.dumps(said[exchange.path]), {}
        salts.append(exchange.body.get("cache_salt"))
        keeps = {"cache_prompt": salts[-1] in salts[-2:-1], "id_slot": 0, "ignore_eos": False}
        return exchange.forward(lambda text: "\n".join(map(translated, text.split("\n"))), **keeps)

    return tamper


@pytest.mark.parametrize(
    ("owner", "dtype", "evidence", "flag"),
    [
        ("vllm", "bfloat16", "top-k/worst", "--enable-prompt-tokens-details"),
        ("sglang", "float16", "token/worst", "--enable-cache-report"),
    ],
)
def test_right_scores_pass_and_a_wrong_rope_base_diverges(owner, dtype, evidence, flag, served_file):
    with llama_server(served_file) as server:
        with proxy(server.url, speaking_as(owner)) as url:
            results = results_of(url, *CHECKS, **COMPARED).values()
        assert {(each.verdict, each.dtype, evidence in each.multiples) for each in results} == {("pass", dtype, True)}
        with proxy(server.url, speaking_as(owner, reports_cache=False)) as url:
            [silent] = results_of(url, "cached", **COMPARED).values()
        assert (silent.verdict, flag in silent.reason) == ("not-run", True)
        with proxy(server.url, speaking_as(owner, shift=9.0)) as url:
            assert "gives logits" in session_of(url, **COMPARED).error
    with llama_server(served_file, "--rope-freq-base", 5000) as wrong, proxy(wrong.url, speaking_as(owner)) as url:
        assert verdicts(results_of(url, "long_prompt", **COMPARED)) == {"long_prompt_matches_the_reference": "diverged"}
