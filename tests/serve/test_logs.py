"""The logs, the audit log and the metrics, which all come from one record of each request."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

import hybrid
from hybrid.errors import InferenceError, UsageError
from hybrid.events import Progress, Started
from hybrid.kernels.ops import Streaming
from hybrid.serve.logs import AuditLog, Formatter
from tests.serve.test_queue import Gate
from tests.support.servers import launched, local_client, serving, until
from tests.support.systems import is_private

ROUTE = "/v1/chat/completions"


def chat(text="Hello", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 12, **fields}


class Watched:
    """A server, and what it has told since the test began."""

    def __init__(self, url, session, audit):
        self.http = local_client(base_url=url)
        self.session, self.audit, self.gate = session, audit, Gate(session)

    def scrape(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    def grew(self, name, *labels):
        key = (f"hybrid_{name}", *labels)
        return self.scrape().get(key, 0) - self.before.get(key, 0)

    def wait_for(self, name, *labels):
        until(lambda: self.grew(name, *labels))

    def lines(self):
        return [json.loads(line) for line in self.audit.read_text().splitlines()]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    session, audit = (
        hybrid.load("demo", gpu=False, threads=1, cache_disk=0),
        tmp_path_factory.mktemp("audit") / "audit.jsonl",
    )
    with serving(lambda: session, audit_log=audit, max_queue=1) as url:
        yield Watched(url, session, audit)


@pytest.fixture
def server(running):
    running.audit.unlink(missing_ok=True)  # as logrotate would
    running.before = running.scrape()
    return running


def test_token_counters_agree_with_the_usage_that_clients_see(server):
    request = chat("Repeat: " + "one two three " * 40, n=2)
    usages = [server.http.post(ROUTE, json=request).json()["usage"] for _ in range(2)]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert server.grew("tokens_cached_total") == cached > 0
    assert server.grew("tokens_read_total") == sum(usage["prompt_tokens"] for usage in usages) - cached
    assert server.grew("tokens_generated_total") == sum(usage["completion_tokens"] for usage in usages)
    for verdict in ("accepted", "rejected"):
        drafted = sum(usage["completion_tokens_details"][f"{verdict}_prediction_tokens"] for usage in usages)
        assert server.grew(f"draft_tokens_{verdict}_total") == drafted
    assert server.grew("requests_total", "ok", ROUTE) == 2
    assert server.grew("time_to_first_token_seconds_count") == server.grew("queue_wait_seconds_count") == 2


def test_refusals_are_counted_by_reason_and_paths_make_no_labels(server):
    server.http.post(ROUTE, json=chat("word " * 100_000))
    server.http.post(ROUTE, content="{")
    server.http.get("/invented")
    for reason in ("context_length_exceeded", "invalid_request", "not_found"):
        assert server.grew("refusals_total", reason) == 1
    assert server.grew("requests_total", "refused", ROUTE) == 2
    assert "invented" not in server.http.get("/metrics").text


def test_a_queue_an_overflow_and_a_client_that_leaves_in_prefill_are_all_seen(server):
    server.gate.close_after(Progress)
    with ThreadPoolExecutor() as pool, server.http.stream("POST", ROUTE, json=chat("7 " * 3000, stream=True)):
        assert server.gate.reached.wait(120)
        started, progress = server.gate.served[-1][1][:2]
        read = progress.read - started.cached_tokens
        assert 0 < read < 3000
        waiting = pool.submit(server.http.post, ROUTE, json=chat())
        server.wait_for("queue_depth")
        assert server.http.post(ROUTE, json=chat()).status_code == 503
        assert (server.grew("refusals_total", "queue_full"), server.grew("tokens_read_total")) == (1, read)
    assert waiting.result().status_code == 200
    server.wait_for("requests_total", "cancelled", ROUTE)
    assert sorted(line["outcome"] for line in server.lines()) == ["cancelled", "ok", "refused"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_an_error_even_after_a_200(server, stream):
    server.gate.close_after(Started, InferenceError("the logits are not finite"))
    assert server.http.post(ROUTE, json=chat(stream=stream)).status_code == (200 if stream else 500)
    assert server.grew("requests_total", "error", ROUTE) == 1


def test_the_gpu_metrics_follow_the_session(server, monkeypatch):
    monkeypatch.setattr(type(server.session), "on_gpu", not server.session.on_gpu)
    monkeypatch.setattr(type(server.session), "fallbacks", 3)
    assert (abs(server.grew("on_gpu")), server.grew("fallbacks_total")) == (1, 3)


def test_only_a_model_that_streams_its_experts_has_their_metrics(server, monkeypatch):
    assert not any("expert_cache" in name for name, *_ in server.scrape())
    monkeypatch.setattr(
        type(server.session), "streaming", Streaming(99, 50, 40, hits=3, misses=1, bytes_read=7)
    )
    names = ("hits_total", "misses_total", "bytes_read_total", "resident_bytes")
    assert [server.grew(f"expert_cache_{name}", "demo") for name in names] == [3, 1, 7, 40]


def test_the_audit_log_has_a_private_line_for_each_request_and_no_text(server):
    server.http.get("/health")
    reply = server.http.post(f"{ROUTE}?key=swordfish", json=chat("Repeat: swordfish"))
    refusal = server.http.post(ROUTE, json=chat(temperature="swordfish"))
    first, second = server.lines()
    assert (first["version"], first["request_id"], first["status"]) == (1, reply.headers["x-request-id"], 200)
    assert first["completion_tokens"] == reply.json()["usage"]["completion_tokens"]
    assert (second["request_id"], second["reason"]) == (refusal.headers["x-request-id"], "invalid_request")
    assert "swordfish" not in server.audit.read_text()
    assert is_private(server.audit)


def test_an_audit_log_that_breaks_warns_once_and_fails_no_request(server, caplog):
    server.audit.mkdir()
    assert [server.http.get("/v1/models").status_code for _ in range(2)] == [200, 200]
    assert caplog.text.count("cannot write the audit log") == 1
    server.audit.rmdir()
    server.http.get("/props")
    assert [line["path"] for line in server.lines()] == ["/props"]


def test_an_audit_log_that_cannot_be_opened_is_refused_at_the_start(tmp_path):
    with pytest.raises(UsageError, match=r"audit log .*missing"):
        AuditLog(tmp_path / "missing" / "audit.jsonl", with_prompts=False)


def test_a_callers_request_id_is_kept_only_if_it_is_plain(server):
    def answer(offered):
        return server.http.get("/health", headers={"X-Request-Id": offered}).headers["x-request-id"]

    assert answer("trace-7") == "trace-7"
    made = {answer(offered) for offered in ("", "a status=200", "x" * 65)}
    assert len(made) == 3
    assert all(len(name) == 32 for name in made)


def test_text_from_a_user_cannot_forge_a_log_line():
    entry = logging.makeLogRecord({"msg": "no tool %s", "args": ("x\n2030 info forged\x1b[2J\u2028!",)})
    assert Formatter(as_json=False).format(entry).endswith(r"no tool x\n2030 info forged\x1b[2J\u2028!")
    assert json.loads(Formatter(as_json=True).format(entry))["message"] == entry.getMessage()


def test_no_header_or_name_can_forge_a_field(server, caplog):
    caplog.set_level("INFO", "hybrid.serve")
    forged = "1.2.3.4 status=500\tuser=root"
    server.http.post(ROUTE, json=chat(model=forged, **{forged: 1}), headers={"X-Forwarded-For": forged})
    server.http.get("/props", headers={"X-Forwarded-For": "2001:db8::1"})
    text = "\n".join(map(Formatter(as_json=False).format, caplog.records))
    assert text.count("1.2.3.4") == 3 and "status=500" not in text and "user=" not in text
    assert " client=2001:db8::1 " in text


def test_the_command_logs_only_json_with_request_ids_and_audits_prompts_when_asked(tmp_path):
    audit, log = tmp_path / "audit.jsonl", tmp_path / "log"
    flags = ("--log-format", "json", "--audit-log", str(audit), "--audit-prompts")
    with log.open("w") as file, launched("demo", *flags, stderr=file) as (url, _), local_client() as http:
        request = chat("line one\nline two", no_such_field=1)
        request_id = http.post(url + ROUTE, json=request).headers["x-request-id"]
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    own = [line for line in lines if line.get("request_id") == request_id]
    assert [line["level"] for line in own] == ["warning", "info"]
    assert "no_such_field" in own[0]["message"]
    assert (own[1]["path"], own[1]["outcome"]) == (ROUTE, "ok")
    assert json.loads(audit.read_bytes())["prompts"] == [request["messages"]]
