"""The greedy samplers as plain NumPy loops, written from their descriptions."""

import math

import numpy as np
from toys import M

ALL = 10**6  # The quota of a block's last step.


def entropy(p):
    return -sum(x * math.log(x) for x in p if x > 0)


def kl(p, q):
    return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True) if a > 0)


def drift(p, q, k):
    tops = [{int(i): d[i] for i in np.argsort(-d, kind="stable")[:k]} for d in (p, q)]
    ids = sorted(tops[0].keys() | tops[1].keys())
    p, q = (np.array([*(t.get(i, 0) for i in ids), max(0, 1 - sum(t.values()))]) for t in tops)
    return (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2


def surest(masks, p):
    return sorted(masks, key=lambda i: -p[i].max())


def confidence(masks, history, k, quota, memory, order="confidence"):
    score = {
        "confidence": max,
        "margin": lambda p: sorted(p)[-1] - sorted(p)[-2],
        "entropy": lambda p: -entropy(p),
    }[order]
    return sorted(masks, key=lambda i: -score(history[-1][i]))[:quota]


def threshold(masks, history, k, quota, memory, threshold=0.9, factor=None):
    order = surest(masks, history[-1])
    c = [history[-1][i].max() for i in order]
    if factor is None:
        return order[:1] + [i for i, x in zip(order[1:], c[1:], strict=True) if x >= threshold]
    fitting = [n for n in range(1, len(c) + 1) if (n + 1) * (1 - c[n - 1]) <= factor]
    return order[: max(fitting, default=1)]


def entropy_bounded(masks, history, k, quota, memory, bound=0.1):
    order = sorted(masks, key=lambda i: entropy(history[-1][i]))
    h = [entropy(history[-1][i]) for i in order]
    return order[: max(n for n in range(1, len(h) + 1) if sum(h[:n]) - max(h[:n]) <= bound)]


def klass(masks, history, k, quota, memory, threshold=0.9, max_kl=0.01, patience=2):
    def ready(i):
        if len(history) <= patience or k < patience - 1:
            return False
        records = [kl(history[-j][i], history[-j - 1][i]) for j in range(1, patience + 1)]
        return max(records) < max_kl and history[-1][i].max() > threshold

    chosen = [i for i in masks if ready(i)]
    return chosen if chosen and quota != ALL else surest(masks, history[-1])[:quota]


def less(masks, history, k, quota, memory, form="block", lookahead=16, **tests):
    p = history[-1]
    ready = [i for i in masks if eligible([h[i] for h in history[-k - 1 :]], **tests)]
    if form == "block":
        return ready if ready and quota != ALL else surest(masks, p)[:quota]
    near = [i for i in ready if i <= masks[0] + lookahead]
    wait, memory["wait"] = memory.get("wait", 0), 0
    if masks[0] in ready:
        return masks[: next((n for n, i in enumerate(masks) if i not in ready), None)]
    if wait < 2 and near:
        memory["wait"] = wait + 1
        return surest(near, p)[:1]
    return masks[:1]


def eligible(past, threshold=0.75, patience=2, max_drift=0.04, drift_top_k=8):
    moved = drift(past[-1], past[-2], drift_top_k) if len(past) > 1 else 1
    stable = len(past) > patience and len({p.argmax() for p in past[-patience - 1 :]}) == 1
    return past[-1].max() >= threshold and stable and moved <= max_drift


def decode(toy, row, choose, block_size=0, steps=0, **settings):
    """The finished row and its passes."""
    row, history = list(row), []
    editable = [i for i, token in enumerate(row) if token == M]
    n = len(editable)
    block_size, steps = block_size or n, steps or n
    for start in range(0, n, block_size):
        block, memory = editable[start : start + block_size], {}
        share = math.ceil(steps * (start + len(block)) / n) - math.ceil(steps * start / n)
        share, k = max(share, 1), 0
        while masks := [i for i in block if row[i] == M]:
            history.append(toy.posterior(row))
            quota = max(1, len(block) // share + (k < len(block) % share))
            if len(history) > steps:
                chosen = [i for i in editable if row[i] == M]
            else:
                quota = ALL if k >= share - 1 else quota
                chosen = choose(masks, history, k, quota, memory, **settings)
            for i in chosen:
                row[i] = int(history[-1][i].argmax())
            k += 1
    return row, len(history)
