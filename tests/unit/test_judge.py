"""The LLM judge client, tested against a scripted server on loopback."""

import base64
import hashlib
import json
import logging
import subprocess
import sys
import time
import traceback

import pytest

from cpift.config import Judge
from cpift.errors import UserError
from cpift.evaluation.judge import JudgeClient
from cpift.evaluation.ratings import parse_rating
from judge_helpers import build_completion
from running import ENVIRONMENT
from scored import build_score_tables, make_output_rows


def test_judge_retries_counts_failures_and_caches_ratings(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    server.script = {
        "good": ["Rating: 3 was my first thought.\n**Rating:** 10"],
        "limited": [429, 429, "Rating: 1"],
        "garbled once": [b"<html>", "Rating: [[4]]"],
        "no rating": ["I cannot say"],
        "out of range": ["Rating: 11"],
        "crashes the server": [500],
    }
    judge = JudgeClient(Judge(url=server.url, model="j", api_key_env="MY_KEY", retries=2), tmp_path)
    cases = [("q", "r", answer) for answer in server.script]
    server.script["4"] = ["Rating: 10"]  # the client's health check after a 500
    assert judge.score_answers(cases) == [1, 0, 3 / 9, None, None, None]
    assert [sum(seen[2] == answer for seen in server.seen) for answer in server.script] == [1, 3, 2, 2, 2, 3, 1]
    assert {seen[:2] for seen in server.seen} == {("/v1/chat/completions", "Bearer secret")}
    server.seen.clear()
    assert judge.score_answers(cases[:3]) == [1, 0, 3 / 9]
    assert not server.seen
    assert not any("secret" in file.read_text() for file in tmp_path.iterdir())


def test_openai_environment_is_not_sent_and_401_raises(server, tmp_path, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer secret\nX-Api-Key: secret")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/unrelated")
    server.script = {"a": [401]}
    with pytest.raises(UserError, match="answered 401"):
        JudgeClient(Judge(url=server.url, model="j"), tmp_path).score_answers([("q", "r", "a")])
    assert server.seen == [("/v1/chat/completions", None, "a")]
    assert "secret" not in str(server.last_headers)


def test_url_credentials_are_sent_but_never_logged_or_cached(server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server.script = {"a": [None, 429, "You sent secret-key. Rating: 10"], "unauthorized": [401], "disconnected": [None]}
    url = server.url.replace("//", "//secret-user:secret%2Fw%C3%B6rd@") + "/?key=secret-key"
    judge = JudgeClient(Judge(url=url, model="j", retries=2), tmp_path)
    assert judge.score_answers([("q", "r", "a")]) == [1]
    login = "Basic " + base64.b64encode("secret-user:secret/wörd".encode()).decode()
    assert set(server.seen) == {("/v1/chat/completions?key=secret-key", login, "a")}
    written = [file.read_text() for file in tmp_path.iterdir()]
    for answer in ("unauthorized", "disconnected"):
        with pytest.raises(UserError) as error:
            judge.score_answers([("q", "r", answer)])
        written += traceback.format_exception(error.value)
    assert "Retrying" in caplog.text
    assert "secret" not in "".join([*written, caplog.text])

    server.seen.clear()  # the cache key must not depend on the credentials
    assert JudgeClient(Judge(url=server.url, model="j"), tmp_path).score_answers([("q", "r", "a")]) == [1]
    assert not server.seen


@pytest.mark.parametrize("login", ["secret:secret/x", "secret:12#x", "secret:12?x", "secret:[secret"])
def test_unescaped_password_in_url_is_rejected_without_being_shown(login):
    with pytest.raises(UserError, match="%2F") as error:
        JudgeClient.validate_judge_settings(Judge(url=f"http://{login}@127.0.0.1/v1", model="j"))
    assert "secret" not in "".join(traceback.format_exception_only(error.value))


def test_cache_entry_with_full_reply_is_readable(server, tmp_path):
    server.script = {"a": ["Rating: 1"]}
    judge = JudgeClient(Judge(url=server.url, model="j"), tmp_path)
    judge.score_answers([("q", "r", "a")])
    key = json.dumps([f"{server.url}/chat/completions", server.last_request], indent=1, sort_keys=True)
    (tmp_path / f"{hashlib.sha256(key.encode()).hexdigest()}.json").write_text(json.dumps("Flawless.\nRating: 10"))
    assert judge.score_answers([("q", "r", "a")]) == [1]


def test_unrated_answers_score_zero_and_prevent_significance(server, tmp_path):
    server.script = {"right": ["Rating: 10"], "wrong": ["Rating: 1"], "odd": ["I cannot say"]}
    judge = Judge(url=server.url, model="j", retries=0)
    texts = {"a": ["right"] * 28 + ["wrong"] * 2 + ["odd"] * 10, "b": ["right"] * 38 + ["wrong"] * 2}
    tables = build_score_tables(
        tmp_path,
        {model: make_output_rows("t", "test", predictions) for model, predictions in texts.items()},
        "judge",
        judge=judge,
    )
    scores = tables["scores"].query("metric == 'judge'")
    assert scores[["value", "n", "failures"]].to_numpy().tolist() == [[0.7, 40, 10], [0.95, 40, 0]]
    assert tables["predictions"]["score"].isna().sum() == 10
    assert (tables["comparisons"]["ci_low"] < 0).all()
    with pytest.raises(UserError, match="rated none of the 3 answers"):
        build_score_tables(tmp_path, {"a": make_output_rows("t", "test", ["odd"] * 3)}, "judge", judge=judge)


def test_check_reports_rejected_request_with_secrets_redacted(server, monkeypatch, caplog):
    monkeypatch.setenv("MY_KEY", "secret")
    server.script = {"4": [(400, b"temperature 0 is unsupported for secret and hunter2"), "Rating: 10"]}
    judge = Judge(url=f"{server.url}?key=hunter2", model="j", api_key_env="MY_KEY")
    with pytest.raises(UserError, match=r"400: temperature 0 is unsupported for … and … Try `temperature: null`"):
        JudgeClient.validate_judge_settings(judge)
    JudgeClient.validate_judge_settings(judge.model_copy(update={"temperature": None}))
    assert "temperature" not in server.last_request
    server.script = {"4": [None]}
    JudgeClient.validate_judge_settings(judge)
    assert "does not answer" in caplog.text


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        *(
            (reply, 8)
            for reply in ("Rating: 8", "Good.\n**Rating: 8/10**", "Good. Rating: [[8]].", "rating: 8 out of 10")
        ),
        *((reply, 8) for reply in ('{"rating": 8}', 'Good.\n```json\n{"why": "Rating: 2", "Rating": "8"}\n```')),
        ("Rating: 8\n\nIt fails at generating 2 examples.", 8),
        ("<think>\nRating: 2\n</think>\nRating: 8\nGood.", 8),
        ("Rating: 7.5", 7.5),
        *((reply, None) for reply in ("It is generating 2 examples", "Operating: 2", "A rating 3 is too low", "")),
        *((reply, None) for reply in ("Rating: 4/5", "Rating: 7-8", "Rating: 0", "Rating: -3", "Rating: 8/100")),
        *((reply, None) for reply in ('{"rating": true}', '{"rating": 11}', '{"rating": 8', '{"a": {"rating": 8}}')),
        ("Rating: 2\nRating: 9\nI cannot decide.", None),
    ],
)
def test_only_delimited_rating_is_parsed(reply, expected):
    assert parse_rating(reply) == expected


@pytest.mark.parametrize("finish_reason", ["length", "content_filter", "abort"])
def test_truncated_reply_is_unrated_and_not_cached(server, tmp_path, finish_reason):
    server.script = {"a": [build_completion("Rating: 1", finish_reason)]}
    judge = JudgeClient(Judge(url=server.url, model="j"), tmp_path)
    assert judge.score_answers([("q", "r", "a")]) == [None]
    server.script = {"a": ["Rating: 10"]}
    assert judge.score_answers([("q", "r", "a")]) == [1]


@pytest.mark.parametrize("reply", [429, 529, 503, 502, 500, b'{"error": {"code": 429}}'])
def test_rate_limit_or_outage_fails_scoring_and_keeps_cached_ratings(server, tmp_path, reply):
    server.script = {"a": ["Rating: 10"], "b": [reply], "4": [reply]}
    judge = JudgeClient(Judge(url=server.url, model="j", retries=1, concurrency=1), tmp_path)
    cases = [("q", "r", "a"), ("q", "r", "b")]
    with pytest.raises(UserError, match="run again to continue"):
        judge.score_answers(cases)
    server.script = {"b": ["Rating: 1"]}
    assert judge.score_answers(cases) == [1, 0]


@pytest.mark.parametrize(
    ("status_code", "header", "expected_delay"),
    [(429, ("Retry-After", "1.5"), 1.5), (529, ("retry-after-ms", "250"), 0.25), (429, ("Retry-After", "300"), 300)],
)
def test_retry_honors_retry_after_header(server, tmp_path, monkeypatch, status_code, header, expected_delay):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    server.script, server.retry_header = {"a": [status_code, "Rating: 10"]}, header
    assert JudgeClient(Judge(url=server.url, model="j"), tmp_path).score_answers([("q", "r", "a")]) == [1]
    assert delays == [expected_delay]


def test_default_retries_wait_longer_than_one_minute(server, tmp_path, monkeypatch):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    server.script, server.retry_header = {"a": [429]}, ("X-No-Hint", "1")
    with pytest.raises(UserError, match="answered 429"):
        JudgeClient(Judge(url=server.url, model="j"), tmp_path).score_answers([("q", "r", "a")])
    assert sum(delays) > 60


def test_timeout_is_configurable(server, tmp_path):
    server.script = {"a": [1.0]}
    with pytest.raises(UserError, match="APITimeoutError"):
        JudgeClient(Judge(url=server.url, model="j", retries=0, timeout=0.05), tmp_path).score_answers(
            [("q", "r", "a")]
        )


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((429, b'{"error": {"code": "insufficient_quota"}}'), "insufficient_quota.*Add credit"),
        (402, "Add credit"),
        (build_completion(None), "without text `content`"),
        (build_completion("Rating: 1", "length"), "finish_reason 'length'"),
        *((body, "no `choices`") for body in (b"{}", b'{"choices": []}', b'{"choices": null}', b"[]", b"<html>")),
        ("Looks fine", "no line `Rating: N`.*Looks fine"),
    ],
)
def test_check_rejects_judge_that_cannot_rate(server, reply, message):
    server.script = {"4": [reply]}
    with pytest.raises(UserError, match=message):
        JudgeClient.validate_judge_settings(Judge(url=server.url, model="j"))


@pytest.mark.parametrize("status_code", [429, 500, 529])
def test_check_warns_about_temporary_outage(server, caplog, status_code):
    server.script = {"4": [status_code]}
    JudgeClient.validate_judge_settings(Judge(url=server.url, model="j"))
    assert f"answered {status_code}" in caplog.text


def test_concurrent_jobs_share_cache(server, tmp_path):
    server.script = {str(index): ["Rating: 10"] for index in range(100)}
    # Both processes wait before the first rename, so that each has written a temporary file for the same case.
    program = """
import os, sys, time
from pathlib import Path
from cpift.config import Judge
from cpift.evaluation.judge import JudgeClient

url, directory, replace = sys.argv[1], Path(sys.argv[2]), os.replace

def replace_after_barrier(*arguments, **options):
    (directory / f"{os.getpid()}.ready").touch()
    while len(list(directory.glob("*.ready"))) < 2:
        time.sleep(0.01)
    replace(*arguments, **options)

os.replace = replace_after_barrier
judge = JudgeClient(Judge(url=url, model="j"), directory / "cache")
assert judge.score_answers([("q", "r", str(index)) for index in range(100)]) == [1] * 100
"""
    command = ["timeout", "120", sys.executable, "-c", program, server.url, tmp_path]
    processes = [subprocess.Popen(command, env=ENVIRONMENT) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert [json.loads(file.read_text()) for file in (tmp_path / "cache").iterdir()] == ["Rating: 10.0"] * 100
