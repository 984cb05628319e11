"""LLaDA's and Dream's greedy samplers in NumPy, written from their authors' code.

`forward` gives the logits of one row. The sources are generate.py in github.com/ML-GSAI/LLaDA, and
Dream's generation_utils.py as copied in github.com/ZHZisZZ/dllm.
"""

import numpy as np
from scipy.special import softmax


def llada(forward, prompt, mask, length, steps, block_length):
    row = np.array([*prompt, *[mask] * length])
    steps //= length // block_length
    for end in range(len(prompt) + block_length, len(row) + 1, block_length):
        for step in range(steps):
            probs = softmax(forward(row), axis=1)
            masks = np.flatnonzero(row[:end] == mask)
            count = block_length // steps + (step < block_length % steps)
            chosen = masks[np.argsort(-probs[masks].max(axis=1))[:count]]
            row[chosen] = probs[chosen].argmax(axis=1)
    return row[len(prompt) :].tolist()


def nucleus(logits, temperature, top_p):
    """The distribution that Dream both draws from and ranks by."""
    probs = softmax(logits / (temperature or 1))
    order = np.argsort(-probs)
    probs[order[1:][probs[order].cumsum()[:-1] > top_p]] = 0
    return probs / probs.sum()


def dream(forward, prompt, mask, length, steps, top_p=np.inf):
    """With `alg="entropy"`, the default of its evaluation."""
    row, times = np.array([*prompt, *[mask] * length]), np.linspace(1, 1e-3, steps + 1)
    for step in range(steps):
        masks = np.flatnonzero(row == mask)
        probs = np.array([nucleus(logits, 0, top_p) for logits in forward(row)[masks]])
        share = 1 - times[step + 1] / times[step] if step < steps - 1 else 1
        entropy = -(probs * np.log(probs + 1e-10)).sum(axis=1)
        chosen = np.argsort(entropy, kind="stable")[: int(len(masks) * share)]
        row[masks[chosen]] = probs[chosen].argmax(axis=1)
    return row[len(prompt) :].tolist()
