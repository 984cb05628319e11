"""A tiny chat model, and clients for its server."""

import contextlib
import json
import socket
import time

import httpx
import openai
from models import run_of, tiny
from prometheus_client.parser import text_string_to_metric_families

from mdlm.data.chat import with_template
from mdlm.data.tokenizers import CharTokenizer
from mdlm.inference.language_model import LanguageModel
from mdlm.serving.limits import Limits
from mdlm.serving.planning import Planner
from mdlm.serving.server import in_background

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_TEMPLATE = "{% for m in messages %}{{ 'c' if m.role == 'user' else 'a' }}{{ m.content }}"
_TEMPLATE += "{% endfor %}a"


def chat_model(kind, alphabet="abcd", sampler="confidence", **fields):
    """Random weights over four characters."""
    tokenizer = with_template(CharTokenizer(alphabet), _TEMPLATE)
    config = run_of(kind, sampler__name=sampler, **fields).config
    return LanguageModel(tiny(kind, **fields), tokenizer, config)


class Server:
    def __init__(self, url, model):
        self.url, self.model = url, model
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def post(self, path=TEXT, **fields):
        return self.http.post(path, json=fields)

    def texts(self, **fields):
        response = self.post(**fields)
        assert response.status_code == 200, response.text
        return [choice["text"] for choice in response.json()["choices"]]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )

    def wait_until(self, name, value):
        for _ in range(6000):
            if self.metric(name) == value:
                return
            time.sleep(0.01)
        raise TimeoutError(name)

    def connect(self, path=TEXT, **fields):
        """Sends a request on a bare socket, which the caller may drop at any time."""
        address, body = httpx.URL(self.url), json.dumps(fields).encode()
        connection = socket.create_connection((address.host, address.port), timeout=120)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return connection


@contextlib.contextmanager
def serving(model, key="", **limits):
    with in_background(Planner(model, Limits(**limits), None, {}), key) as url:
        yield Server(url, model)
