"""The routes, through the official client, against `generate`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from servers import CHAT, TEXT, chat_model, serving

from mdlm.serving import batches

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's `completions`.
ASK = [{"role": "user", "content": "abd"}]
ENDLESS = {"prompt": "ab", "max_tokens": 200, "logit_bias": {"2": 100}}


@pytest.fixture(scope="module")
def server():
    model = chat_model("hybrid", sampler="ar")
    with serving(model, batch_size=4, max_queue=12, max_prompt_tokens=200) as running:
        yield running


@pytest.fixture
def stepped(server, monkeypatch):
    """Lets the batches advance only as often as the semaphore is released."""
    server.texts(**ENDLESS | {"max_tokens": 2})  # Compiles.
    steps, advance = threading.Semaphore(0), batches.Batch.advance

    def waiting(batch):
        steps.acquire()
        advance(batch)

    monkeypatch.setattr(batches.Batch, "advance", waiting)
    yield steps
    steps.release(10**6)


def test_the_usual_requests_compile_nothing(server, compiles):
    assert server.http.get("/health").json() == {"status": "ready"}
    server.texts(prompt="abc" * 9, max_tokens=7, temperature=0.7, top_p=0.9, stop="abca", n=4)
    server.texts(prompt=[0, 1], max_tokens=130, seed=-5)
    assert not [name for name in compiles if "advance" in name or "begin" in name]


def test_a_chat_equals_generate_whole_and_streamed(server):
    options = {"max_tokens": 20, "temperature": 1.5, "top_p": 0.95, "seed": 3}
    expected = server.model.generate([ASK] * 2, **options)
    assert expected[0].text != expected[1].text
    raw = server.post(CHAT, messages=ASK, n=2, frequency_penalty=0, tools=None, **options).json()
    reply = ChatCompletion.model_validate(raw)
    assert [x.message.content for x in reply.choices] == [x.text for x in expected]
    assert [x.finish_reason for x in reply.choices] == [x.finish for x in expected]
    assert reply.usage.completion_tokens == sum(x.tokens for x in expected)
    assert (reply.usage.prompt_tokens, reply.usage.passes) == (5, sum(x.passes for x in expected))

    parts = [{"role": "user", "content": [{"type": "text", "text": x} for x in ("a", "bd")]}]
    options["max_completion_tokens"] = options.pop("max_tokens")
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.openai.chat.completions.create(
        model="any", messages=parts, n=2, **stream, **options
    )
    for index, each in enumerate(expected):
        own = [x.choices[0] for x in chunks if x.choices[0].index == index]
        assert "".join(x.delta.content for x in own) == each.text
        assert [x.delta.role for x in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [each.finish]
    assert ChatCompletionChunk.model_validate(last.to_dict()).usage == reply.usage


@pytest.mark.parametrize(
    "sampler", ["ar", pytest.param("speculative", marks=pytest.mark.slow), "threshold"]
)
def test_concurrent_requests_get_the_answers_of_generate(server, sampler):
    prompts = ["abcd"[i % 4 :] * (1 + i) for i in range(12)]
    lists = {"max_tokens": [1 + 5 * i for i in range(12)], "seed": [*range(12)]}
    lists |= {"temperature": [0.0, 0.8, 2.0] * 4, "top_p": [1.0, 0.8] * 6}
    lists["stop"] = [[], ["ab"], ["cc", "bad"], ["d"]] * 3
    expected = server.model.generate(prompts, sampler, **lists)
    assert {x.finish for x in expected} == {"stop", "length"}

    def ask(i):
        own = {name: values[i] for name, values in lists.items()} | {"prompt": prompts[i]}
        reply = Completion.model_validate(server.post(sampler=sampler, **own).json())
        extra = {"model": "any", "extra_body": {"sampler": sampler}, "stream": True}
        pieces = [x.choices[0].text for x in server.openai.completions.create(**own, **extra)]
        assert "".join(pieces) == reply.choices[0].text
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens

    with ThreadPoolExecutor(12) as pool:
        assert [*pool.map(ask, range(12))] == [(x.text, x.finish, x.tokens) for x in expected]


def test_a_bias_and_the_samplers_settings_take_effect(server):
    assert server.texts(prompt="a", max_tokens=6, logit_bias={"2": 100}) == ["cccccc"]
    fields = {"prompt": "abcd", "max_tokens": 8, "sampler": "threshold", "temperature": 0}
    slow, fast = (
        server.post(**fields, sampler_settings={"threshold": x}).json()["usage"] for x in (1, 0.0)
    )
    assert fast["passes"] < slow["passes"]


def test_a_trace_ends_in_the_same_text(server):
    fields = {"prompt": "abc", "max_tokens": 9, "temperature": 1, "seed": 1, "sampler": "threshold"}
    lines = server.post(**fields, stream=True, trace=True).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines[:-2]]
    first, *_, last = (x["trace"] for x in choices if "trace" in x)
    assert first == {"cells": [["", "masked", None]] * 9, "passes": 0}
    (text,) = server.texts(**fields)
    assert "".join(x["text"] for x in choices) == text
    assert "".join(cell[0] for cell in last["cells"]).removesuffix("<eos>") == text


def test_a_short_request_overtakes_a_long_one_and_a_dropped_one_frees_its_row(server, stepped):
    dropped = server.metric("mdlm_requests_total", status="499")
    with server.connect(**ENDLESS), server.connect(**ENDLESS, stream=True):
        server.wait_until("mdlm_completions_accepted", 2)
        with server.connect(**ENDLESS | {"max_tokens": 3}) as short:
            short.settimeout(0.2)
            for _ in range(190):
                stepped.release()
                try:
                    assert short.recv(100).startswith(b"HTTP/1.1 200")
                    break
                except TimeoutError:
                    continue
            else:
                pytest.fail("the short request is still waiting")
        server.wait_until("mdlm_completions_running", 2)
    server.wait_until("mdlm_completions_accepted", 0)
    stepped.release(6)  # A batch frees them in its next turn.
    server.wait_until("mdlm_completions_running", 0)
    assert server.metric("mdlm_requests_total", status="499") == dropped + 2


def test_a_full_queue_is_refused_at_once(server, stepped):
    with server.connect(**ENDLESS, n=16):
        server.wait_until("mdlm_completions_accepted", 16)
        with pytest.raises(openai.RateLimitError, match="the queue is full"):
            server.openai.completions.create(model="any", prompt="a")
        assert server.metric("mdlm_completions_running") <= 4
    server.wait_until("mdlm_completions_accepted", 0)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"presence_penalty": 0.5}, "`presence_penalty` is not supported"),
        ({"logprobs": 0}, "`logprobs` is not supported"),
        ({"tools": [{}]}, "`tools` is not supported"),
        ({"temprature": 1}, "`temprature` is not supported"),
        ({"temperature": "1"}, "`temperature`: Input should be a valid number"),
        ({"prompt": []}, "`prompt`"),
        ({"prompt": [99]}, "99"),
        ({"prompt": "a" * 201}, "the prompt has 201 tokens, and the limit is 200"),
        ({"max_tokens": 1025}, "use 1024 or fewer"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "limits differ"),
        ({"n": 17}, "ask for 16 or fewer"),
        ({"stop": ["a" * 200] * 2}, "`stop` takes 400 bytes"),
        ({"logit_bias": {"77": 1}}, "the id 77 is no token"),
        ({"sampler": "os:getcwd"}, "not a built-in sampler"),
        ({"sampler": "less+examples/prophet.py:Prophet"}, "not a built-in sampler"),
        ({"sampler": "auto"}, "no `auto` sampler"),
        ({"sampler": "uniform"}, "needs a model"),
        ({"sampler_settings": {"classifier": "os:getcwd"}}, "classifier"),
        ({"sampler_settings": {"steps": 3}}, "ar cannot take steps=3"),
        ({"sampler": "lookup", "sampler_settings": {"draft_length": 10**6}}, "1024 or less"),
        ({"response_format": {"type": "json_schema"}}, "give `json_schema`"),
        ({"suffix": "b", "max_tokens": 2}, "ar sees nothing after a gap"),
        ({"trace": True}, "set `stream`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, said):
    response = server.post(**{"prompt": "a"} | fields)
    assert response.status_code == 400
    error = response.json()["error"]
    assert said in error["message"] and error.keys() == {"message", "type", "param", "code"}


def test_bad_bodies_routes_and_hosts_get_error_bodies(server):
    def status(method, path, content=None, **headers):
        headers = {"content-type": "application/json"} | headers
        response = server.http.request(method, path, content=content, headers=headers)
        assert response.json()["error"]["message"]
        return response.status_code

    for content in (b"", b"[1]", b"{", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 5000):
        assert status("POST", TEXT, content) == 400
    for messages in ([], [{}], [{"role": "user", "content": [{"type": "image_url"}]}]):
        assert status("POST", CHAT, json.dumps({"messages": messages})) == 400
    large = {"type": "json_schema", "json_schema": {"schema": {"const": "a" * 2**14}}}
    assert status("POST", TEXT, json.dumps({"response_format": large})) == 400
    assert status("POST", TEXT, b"{}", **{"content-type": "text/plain"}) == 400
    assert status("POST", TEXT, b" " * (2**20 + 1)) == 413
    assert status("POST", TEXT, iter([b" " * 2**19] * 3)) == 413
    assert (status("GET", "/docs"), status("GET", CHAT)) == (404, 405)
    assert status("GET", "/v1/models", host="elsewhere.example") == 403


def test_the_model_and_the_page_are_listed(server):
    (model,) = server.openai.models.list()
    assert Model.model_validate(model.to_dict()) == server.openai.models.retrieve("a/b")
    assert {"ar", "less"} <= {*model.samplers} and "uniform" not in model.samplers
    page = server.http.get("/")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assert "drawCells" in server.http.get("/cells.js").text
