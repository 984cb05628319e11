"""The command, other models, other clients, a browser, and a long run of mixed requests."""

import gc
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from commands import ROOT
from servers import CHAT, Server, chat_model, serving

import mdlm
from mdlm.cli import serve
from mdlm.serving.completion import Completion

HOSTILE = "<img src=x onerror=alert(1)></p>&amp;"


def test_an_open_address_needs_a_key_and_a_busy_port_is_named(refused, monkeypatch):
    monkeypatch.delenv("MDLM_API_KEY", raising=False)
    assert "set MDLM_API_KEY" in refused(serve.main, "--checkpoint=none", "--host=0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"--port={taken.getsockname()[1]}"
        assert "choose another --host or --port" in refused(serve.main, "--checkpoint=none", port)


@pytest.mark.slow
def test_the_command_needs_its_key_and_finishes_requests_after_sigterm(pretrained):
    flags = f"--checkpoint={pretrained('llama')}", "--port=0", "--batch_size=1"
    command = [sys.executable, "-c", "from mdlm.cli.serve import main; main()", *flags]
    environment = os.environ | {"MDLM_API_KEY": "secret"}
    options = {"cwd": ROOT, "env": environment, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            url = next(x for line in process.stderr if (x := re.search(r"http://\S+", line)))[0]
            client = Server(url, None).openai
            with pytest.raises(openai.AuthenticationError):
                client.models.list()
            assert Server(url, None).http.get("/metrics").status_code == 401
            ask = {"model": "any", "prompt": "the", "max_tokens": 100, "n": 20, "stream": True}
            stream = client.with_options(api_key="secret").completions.create(**ask)
            next(stream)
            process.send_signal(signal.SIGTERM)
            assert sum(x.choices[0].finish_reason is not None for x in stream) == 20
            assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.slow
def test_a_masked_model_fills_a_gap_and_the_variants_are_bounded(text_run):
    model = mdlm.load(text_run)
    with serving(model, batch_size=1, variants=1) as server:
        ask = {"prompt": "the quick ", "suffix": " fox", "max_tokens": 6, "temperature": 0}
        (whole,) = model.generate("the quick <mask:?> fox", infill=True, max_gap=6, temperature=0)
        assert [f"the quick {x} fox" for x in server.texts(**ask)] == [whole.text]
        assert server.post(sampler="less").json()["error"]["code"] == "too_many_programs"
        assert (
            "no chat template"
            in server.post(CHAT, messages=[{"role": "user", "content": "a"}]).text
        )


@pytest.fixture(scope="module")
def llama(pretrained):
    with serving(mdlm.load(pretrained("llama")), batch_size=2) as server:
        yield server


@pytest.mark.slow
def test_the_answer_matches_a_schema(llama):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    named = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    ask = {"messages": [{"role": "developer", "content": "a"}], "max_tokens": 24, "seed": 0}
    for kind, valid in [(named, schema), ({"type": "json_object"}, {"type": "object"})]:
        reply = llama.openai.chat.completions.create(model="any", response_format=kind, **ask)
        jsonschema.validate(json.loads(reply.choices[0].message.content), valid)


@pytest.mark.slow
def test_lm_eval_gets_the_text_of_generate(llama):
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    client = get_model("local-chat-completions")(model="any", base_url=llama.url + CHAT)
    chat, options = [{"role": "user", "content": "the dog"}], {"until": ["z"], "max_gen_toks": 12}
    request = Instance("generate_until", {}, (client.apply_chat_template(chat), options), 0)
    (expected,) = llama.model.generate([chat], max_tokens=12, stop="z", temperature=0)
    assert expected.text and client.generate_until([request]) == [expected.text]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_page_chats_with_two_samplers_in_a_browser(llama):
    from playwright.sync_api import expect, sync_playwright

    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, asked, errors = browser.new_page(), [], []
        page.on("request", lambda request: asked.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(llama.url)
        page.select_option("#second", "lookup")
        page.fill("#temperature", "0")
        page.fill("#tokens", "8")
        chat = []
        for turn, text in enumerate([HOSTILE, "again"], 1):
            page.fill("#prompt", text)
            page.click("#send")
            expect(page.locator(".final")).to_have_count(2 * turn, timeout=120_000)
            chat.append({"role": "user", "content": text})
            (answer,) = llama.model.generate([chat], max_tokens=8, temperature=0)
            assert page.locator(".final").all_text_contents()[-2:] == [answer.text] * 2
            chat.append({"role": "assistant", "content": answer.text})
        assert page.locator(".question").first.text_content() == HOSTILE
        assert re.fullmatch(r"8 tokens · 8 passes · [\d.]+ tokens/s", page.text_content("footer"))
        assert not (errors or page.locator("img").count())
        assert all(request.url.startswith(llama.url) for request in asked)


@pytest.mark.slow
def test_mixed_requests_leave_no_server_error_and_nothing_behind():
    """A tenth are malformed, and a tenth are dropped in mid-stream."""
    junk = [None, -1, 1e300, 2**70, "", "\0", [], [[]], {}, {"a": []}, True, "é" * 300]
    names = ["prompt", "n", "stop", "seed", "top_p", "max_tokens", "logit_bias", "response_format"]
    names += ["sampler", "sampler_settings", "stream", "stream_options", "suffix", "trace"]

    def ask(number):
        rng = random.Random(number)
        fields = {"prompt": "abc"[: rng.randint(1, 3)] * rng.randint(1, 9), "seed": number}
        fields |= {"max_tokens": rng.randint(1, 12), "temperature": rng.choice([0, 1])}
        if number % 10 == 0:
            with server.connect(**fields | {"max_tokens": 200, "stream": True}) as connection:
                return int(connection.recv(12)[9:])
        if number % 10 == 1:
            fields[rng.choice(names)] = rng.choice(junk)
        response = server.post(**{"stream": rng.random() < 0.5} | fields)
        assert response.status_code == 400 or '"error"' not in response.text
        return response.status_code

    with serving(chat_model("hybrid", sampler="ar"), batch_size=4) as server:
        with ThreadPoolExecutor(16) as pool:
            statuses = [*pool.map(ask, range(1000))]
        assert {*statuses} == {200, 400} and statuses.count(200) >= 900
        server.wait_until("mdlm_completions_accepted", 0)
        server.wait_until("mdlm_completions_running", 0)
        gc.collect()
        assert sum(type(x) is Completion for x in gc.get_objects()) < 20
