"""Has a chat model write prompts for itself, by continuing an empty user's turn.

This is Magpie's method (arxiv.org/abs/2406.08464). Run it as
`python examples/own_prompts.py hf:HuggingFaceTB/SmolLM2-135M-Instruct 1000 > own.jsonl`.
"""

import json
import sys

import mdlm


def own_prompts(model: mdlm.LanguageModel, count: int) -> list[str]:
    """Returns the distinct turns among `count` samples that end within 64 tokens."""
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    one, other = model.batch([".", "."], prompts=chats).tokens.tolist()
    opening = one[: next(i for i, token in enumerate(one) if token != other[i])]
    turns = model.generate([opening] * count, "ar", max_tokens=64, temperature=1.0, top_p=0.9)
    return [*dict.fromkeys(x.text.strip() for x in turns if x.finish == "stop" and x.text.strip())]


if __name__ == "__main__":
    for prompt in own_prompts(mdlm.load(sys.argv[1]), int(sys.argv[2])):
        print(json.dumps({"prompt": prompt}))
