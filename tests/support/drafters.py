"""A drafter in NumPy, one block at a time, and n-gram lookup by brute force."""

import numpy as np
from scipy.special import expit, softmax


def lookup(tokens):
    """The token after the latest of the longest earlier matches of the end, and their length."""
    for length in range(min(8, len(tokens) - 1), 0, -1):
        for place in range(len(tokens) - 1, length - 1, -1):
            if tokens[place - length : place] == tokens[-length:]:
                return tokens[place], length
    return None, 0


def norm(x, scale=1.0):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale


def block_states(w, features, block, rope_base, feature_input=False):
    """The final states of a block's inputs, after the target's `features` [L, F D]."""
    context = norm(features @ w["fuse.kernel"], w["feature_norm.scale"])
    x = block[1]
    if feature_input:
        x = x + np.hstack([context[-1], norm(block[0])]) @ w["input.kernel"]
    width = w["layers.query_norm.scale"].shape[1]

    def heads(y, scale, first):
        y, half = norm(y.reshape(len(y), -1, width), scale), width // 2
        angles = np.outer(first + np.arange(len(y)), rope_base ** (-np.arange(half) / half))
        turned = (y[..., :half] + 1j * y[..., half:]) * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    for index in range(len(w["layers.query.kernel"])):
        p = {name.split(".")[1]: y[index] for name, y in w.items() if name.startswith("layers.")}
        seen = np.vstack([context, h := norm(x, p["attention_norm"])])
        q = heads(h @ p["query"], p["query_norm"], len(context))
        k = heads(seen @ p["key"], p["key_norm"], 0)
        k, v = (
            y.repeat(q.shape[1] // k.shape[1], 1) for y in (k, (seen @ p["value"]).reshape(k.shape))
        )
        weights = softmax(np.einsum("ihk,jhk->hij", q, k) / width**0.5, -1)
        x = x + np.einsum("hij,jhk->ihk", weights, v).reshape(len(x), -1) @ p["output"]
        h = norm(x, p["mlp_norm"])
        x = x + ((h @ p["gate"]) * expit(h @ p["gate"]) * (h @ p["up"])) @ p["down"]
    return norm(x, w["norm.scale"])
