"""Run `ggrt serve` in this process, on a free port of loopback, and talk to it."""

import json
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import httpx2

from ggrt.cli.actions.serving import Serving
from ggrt.cli.commands.serve import command
from ggrt.sampling.sampler import Sampler
from tests.cli.process import PATIENCE
from tests.tiny.builder import TinyModel

MODEL = TinyModel(context=2048)  # other tests compile its kernels too

# As Qwen's does, it has tools, reasoning and a switch for it, and refuses a late system message.
TEMPLATE = (
    "{% if tools %}<tools>{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}</tools>{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'developer' or (m.role == 'system' and not loop.first) %}"
    "{{ raise_exception('System message must be at the beginning.') }}{% endif %}"
    "[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ reasoning_effort | default('') }}[assistant]"
    "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
)
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'


class Server:
    def __init__(self, url, service, http):
        self.url, self.service, self.engine, self.http = url, service, service.engine, http

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The data of each event of a stream."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    def refusal(self, path, status=400, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def prompt_of(self, path, **body):
        """The text of the tokens that a request for no reply gives the model."""
        with patch.object(self.engine, "submit", wraps=self.engine.submit) as submit:
            self.post(path, **body)
        return self.post("/detokenize", tokens=submit.call_args.args[0][0].tokens)["content"]

    def openai(self, strict=True):
        """OpenAI's client. A `strict` one raises at any answer that does not fit its types."""
        from openai import OpenAI

        return self._client(OpenAI, f"{self.url}/v1", strict)

    def anthropic(self):
        from anthropic import Anthropic

        return self._client(Anthropic, self.url, strict=True)

    def _client(self, kind, url, strict):
        settings = {"api_key": "none", "http_client": self.http, "max_retries": 0}
        return kind(base_url=url, _strict_response_validation=strict, **settings)


@contextmanager
def serving(*flags, model=MODEL):
    """Take the command's own way from its flags to a server, up to where it would wait for a signal."""
    named = ["-m", getattr(model, "path", model)] if model else []
    with ExitStack() as stack:
        started = []
        with patch.object(
            Serving, "run", lambda *both: started.extend(stack.enter_context(Serving.started(*both)))
        ):
            arguments = [*named, "--port", 0, "-t", 1, "-cram", 0, *flags]
            command.main(list(map(str, arguments)), standalone_mode=False)
        listener, service = started
        http = stack.enter_context(httpx2.Client(base_url=listener.url, timeout=PATIENCE, trust_env=False))
        yield Server(listener.url, service, http)


@contextmanager
def reciting(server, text):
    """Have each reply say a text and then end. The model still runs."""
    tokenizer = server.service.model.tokenizer
    of_byte = {tokenizer.piece(token): token for token in range(tokenizer.size)}
    script = [*(of_byte[bytes([byte])] for byte in text.encode()), tokenizer.eos]

    def choose(sampler, logits, history):
        return next(vars(sampler).setdefault("script", iter(script)))

    with patch.object(Sampler, "choose", choose):
        yield


def until(condition):
    while not condition():
        time.sleep(0.005)
