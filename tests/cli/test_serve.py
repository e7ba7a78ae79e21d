"""`ggrt serve` as a command: what it refuses, what it warns of, and how it ends."""

import json
import re
import shlex
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from tests.cli.process import PATIENCE
from tests.server.serving import MODEL, serving


def test_a_port_in_use_is_one_line_before_the_model_is_read(ggrt):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = ggrt("serve", "-m", "absent.gguf", "--port", port)
    assert result.err == f"error: 127.0.0.1 port {port} is in use; give another --port\n"
    assert result.status == 1


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("--api-key ''", 2, "a key is empty"),
        ("--api-key secret,", 2, "a key is empty"),
        ("--api-key-file comments.txt", 1, "comments.txt is not a list of keys"),
        ("--api-key-file absent.txt", 1, "absent.txt"),
        ("--cors-origins chat.example", 2, "such as https://example.com"),
        ("--ssl-key-file comments.txt", 2, "--ssl-cert-file"),
        ("--ssl-cert-file comments.txt", 1, "as PEM files"),
        ("--reasoning on --reasoning-budget 0", 2, "needs some budget"),
        ("""-rea off --chat-template-kwargs '{"enable_thinking": true}'""", 2, "contradicts"),
        ("--chat-template-kwargs []", 2, "not a JSON object"),
        ("""--chat-template-kwargs '{"messages": []}'""", 1, "cannot set messages"),
        ("--chat-template '{% if %}'", 1, "chat template failed"),
        ("--rerank", 1, "no classifier"),
        ("--rerank --pooling mean", 2, "rules out"),
        ("-l 9999+1", 1, "token 9999"),
        ("--context-shift", 2, "--context-shift"),
    ],
)
def test_refusals(ggrt, tmp_path, monkeypatch, line, status, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comments.txt").write_text("# none yet\n")
    refusal = ggrt("serve", "-m", MODEL.path, "--port", 0, *shlex.split(line)).refusal(status)
    assert cause in refusal and "secret" not in refusal


def test_plan_shows_the_memory_that_the_server_takes(ggrt):
    flags = "-np", 3, "-c", 256, "-t", 1, "-cram", 1, "-dev", "none"
    planned = json.loads(ggrt("plan", "--for", "serve", "-m", MODEL.path, "--json", *flags).out)["devices"][0]
    with serving(*flags) as server:
        (held,) = server.engine.loop.runner.plan.footprints.values()
    assert (planned["cache"], planned["scratch"]) == (held.cache, held.scratch)


def test_a_budget_ends_the_reasoning_of_each_reply():
    template = "{{ messages[0].content }}{# </think> #}<think>"
    with serving(
        "--chat-template", template, "--reasoning-budget", 0, "--reasoning-budget-message", "No"
    ) as server:
        body = {
            "messages": [{"role": "user", "content": "a"}],
            "max_tokens": 24,
            "seed": 1,
            "ignore_eos": True,
        }
        message = server.post("/v1/chat/completions", **body)["choices"][0]["message"]
    assert message["reasoning_content"] == "No" and message["content"]


def test_an_empty_variable_does_not_open_the_server(ggrt, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "")
    assert "LLAMA_API_KEY: a key is empty" in ggrt("serve", "-m", MODEL.path, "--port", 0).refusal(1)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("", None),
        ("--host 0.0.0.0", "anyone who can reach"),
        ("--host 0.0.0.0 --api-key secret", None),
        ("--cors-origins *", "any web page"),
    ],
)
def test_it_warns_when_open_to_others(ggrt, flags, warning):
    """The model is missing, so nothing is ever served."""
    said = ggrt("serve", "-m", "absent.gguf", "--port", 0, *flags.split()).err
    assert f"warning: {warning}" in said if warning else "warning" not in said


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's signals")
@pytest.mark.parametrize("name", ["SIGTERM", pytest.param("SIGINT", marks=pytest.mark.slow)])
def test_a_signal_lets_a_running_reply_finish(name):
    # The grace is made endless, so that a busy machine cannot outlast it.
    program = (
        "import sys, ggrt.cli, ggrt.cli.actions.serving as serving; "
        f"serving.GRACE_SECONDS = {PATIENCE}; sys.exit(ggrt.cli.run())"
    )
    line = [sys.executable, "-c", program, "serve", "-m", MODEL.path, "--port", "0", "-t", "1", "--jinja"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(
                match[1] for said in process.stderr if (match := re.match(r"serving .* at (.*)", said))
            )
            body = {"prompt": "a", "n_predict": 1000, "ignore_eos": True, "stream": True}
            with httpx2.stream(
                "POST", f"{url}/completion", json=body, timeout=PATIENCE, trust_env=False
            ) as reply:
                process.send_signal(signal.Signals[name])
                last = json.loads(reply.read().split(b"data: ")[-1])
            assert (last["stop"], last["tokens_predicted"]) == (True, 1000)
            assert "Traceback" not in process.stderr.read() and process.wait() == 0
        finally:
            process.kill()
