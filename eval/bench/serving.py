"""The benchmark case on the server: many clients against one, and one against `generate`."""

import functools
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mdlm.eval.bench.setup import PASSAGE, Setup
from mdlm.eval.bench.text import SMOLLM2
from mdlm.eval.bench.timing import Result, race, same_rows
from mdlm.serving.limits import Limits


def serving(setup: Setup) -> Result:
    """Each greedy completion has up to two blocks of tokens, after a prompt of about one."""
    from mdlm.serving.planning import Planner
    from mdlm.serving.server import in_background

    model = setup.model(SMOLLM2)
    clients, block = max(setup.batches), setup.block_of(model)
    ids = model.tokenizer.encode(PASSAGE)
    prompts = [model.tokenizer.decode(ids[i : i + block]) for i in range(clients)]
    count = min(2 * block, model.config.data.length - block - 2)
    options: Any = {"max_tokens": count, "temperature": 0}
    sizes = [each.tokens for each in model.generate(prompts, **options)]

    def ask(url: str, prompt: str) -> str:
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        body = json.dumps({"prompt": prompt, **options})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())["choices"][0]["text"]

    def asked(url: str, prompts: list[str], at_once: int) -> list[str]:
        with ThreadPoolExecutor(at_once) as pool:
            return [*pool.map(functools.partial(ask, url), prompts)]

    timed = functools.partial(
        race, check=functools.partial(same_rows, least=0), repeats=setup.repeats
    )
    with in_background(Planner(model, Limits(batch_size=clients), None, {})) as url:
        together, in_turn = (functools.partial(asked, url, prompts, n) for n in (clients, 1))
        direct = {"generate": lambda: [model.generate(prompts[0], **options)[0].text]}
        one = functools.partial(asked, url, prompts[:1], 1)
        races = [timed("one request", one, direct, work=(sizes[0], "tokens"))]
        work = sum(sizes), "tokens"
        races += [timed(f"{clients} clients", together, {"one at a time": in_turn}, work=work)]
    return {"checkpoint": model.origin, "races": races}
