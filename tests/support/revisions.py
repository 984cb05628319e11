"""The revising samplers as plain NumPy loops over an `Attentive` toy, for one block."""

import numpy as np
import reference
from toys import M


class State:
    """A row, with the toy's memory of it."""

    def __init__(self, toy, row, draft=False):
        self.toy, self.x, self.table = toy, list(row), np.asarray(toy.table, np.float64)
        self.editable = [i for i, token in enumerate(row) if draft or token == M]
        self.memory = np.zeros((len(row), toy.mask_id))
        self.count, self.passes = dict.fromkeys(self.editable, 0), 0

    @property
    def masks(self):
        return [i for i in self.editable if self.x[i] == M]

    @property
    def written(self):
        return [i for i in self.editable if self.x[i] != M]

    def call(self, shift=0, hidden=()):
        """One step's pass: p, and p(mask), at every position."""
        shown = [M if i in hidden else token for i, token in enumerate(self.x)]
        tilts = self.memory * (np.array(shown) == self.x)[:, None] + shift
        p, wrong = zip(*(self.toy.predict(shown, i, t) for i, t in enumerate(tilts)), strict=True)
        self.memory = 0.5 * (self.memory + 0.1 * self.table[self.x])
        self.passes += 1
        return np.array(p), wrong

    def check(self, position, hidden=()):
        shown = [M if i in hidden else token for i, token in enumerate(self.x)]
        return self.toy.predict(shown, position, 0)[0]

    def write(self, p, drafts, back):
        for i in drafts:
            self.x[i] = int(p[i].argmax())
        for i in back:
            self.x[i], self.count[i] = M, self.count[i] + 1


def asrd(s, check="shadow", with_less=False, with_reflect=False, anchor_cache=True, withhold=False):
    """With both flags, the stack less+asrd+reflect."""
    anchors = set(range(len(s.x))) - set(s.editable)
    tops, doubt, seen = {i: [] for i in s.editable}, np.zeros(len(s.x)), {i: [] for i in s.editable}
    while True:
        masks, candidates = s.masks, [i for i in s.written if i not in anchors]
        shift = np.zeros_like(s.memory)
        if anchors:
            a = np.mean([s.table[s.x[i]] for i in anchors], axis=0)
            for i in masks:
                shift[i] = 0.1 * doubt[i] / np.log(s.toy.mask_id) * (a - s.table[M])
            for i in candidates:
                e = s.table[s.x[i]]
                u = a - (a @ e) / (e @ e) * e
                if np.linalg.norm(u) > 1e-6:
                    shift[i] = 0.2 * np.linalg.norm(e) * u / np.linalg.norm(u)
        p, wrong = s.call(shift)
        s.passes += check == "pass" and bool(candidates)
        q = {i: s.check(i, candidates) for i in candidates}
        back = set()
        for i in s.editable:
            tops[i].append(q.get(i, p[i]).argmax())
            doubt[i] = reference.entropy(q.get(i, p[i]))
            seen[i].append(p[i])
        for i in candidates:
            if q[i][s.x[i]] < 0.9:
                (back if s.count[i] < 2 else anchors).add(i)
            elif anchor_cache and len(tops[i]) >= 4 and len(set(tops[i][-4:])) == 1:
                anchors.add(i)
        if with_reflect:
            back |= {i for i in s.written if wrong[i] > p[i][s.x[i]] and s.count[i] < 6}
        if with_less:
            drafts = [i for i in masks if reference.eligible(seen[i])]
        else:
            drafts = [i for i in masks if p[i].max() >= 0.9]
        s.write(p, [] if withhold and back else drafts or reference.surest(masks, p)[:1], back)
        for i in back:
            tops[i], seen[i] = [], []
            anchors.discard(i)
        if not masks and not back:
            return


def reflect(s, reveals=1):
    repairing = bool(s.written)
    while True:
        masks, (p, wrong) = s.masks, s.call()
        back = [i for i in s.written if wrong[i] > p[i][s.x[i]] and s.count[i] < 6]
        s.write(p, masks if repairing else reference.surest(masks, p)[:reveals], back)
        if not masks and not back:
            return


def wino(s):
    before = 30
    while masks := s.masks:
        p, _ = s.call()
        limit = min(max(int(0.7 * len(masks)), 5), 20)
        order = reference.surest(masks, p)
        drafts = [i for i in order if p[i].max() > 0.6][:limit] or order[:1]
        q = {i: s.check(i)[s.x[i]] for i in s.written}
        failed = sorted((i for i in q if q[i] < 0.9), key=q.get)
        s.write(p, drafts, failed[: before - 1] if len(drafts) > 1 else [])
        before = len(drafts)


def revise(s):
    groups, calm = min(8, len(s.editable)), 0
    while calm < groups:
        hidden = s.editable[s.passes % groups :: groups]
        q, _ = s.call(hidden=hidden)
        ratio = {i: q[i].max() / q[i][s.x[i]] for i in hidden if s.count[i] < 6}
        qualified = [i for i in ratio if q[i].max() >= 0.5 and ratio[i] >= 2]
        calm = 0 if qualified else calm + 1
        if qualified:
            i = max(qualified, key=ratio.get)
            s.x[i], s.count[i] = int(q[i].argmax()), s.count[i] + 1
