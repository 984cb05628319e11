"""Finds where a model's text states its final answer.

Every pattern here and in the scorers takes linear time, since a text may repeat one token for ever.
"""

import re
from collections.abc import Iterator

# The words before a stated answer, in a text without Markdown emphasis.
STATEMENT = (
    r"(?i:(?<!if the )(?<!wrong )(?<!incorrect )\banswer(?: to (?:the|this|your) \w+)?"
    r" (?:is|[a-z]{1,4}(?:ld|st) be)|\b(?:actually|wait|sorry),? it(?:'s| is| should be)|\bI meant)"
    r"(?i: actually| indeed| therefore| still| definitely| clearly)?\b:?"
)
_RETRACTION = re.compile(
    r"\b(?:wait|no|actually|oops|sorry|hmm)\W{1,3}(?:that|this)(?:'s| is| was) "
    r"(?:wrong|incorrect|not (?:right|correct))|\bwait, no[,.!]|\bno, wait\b"
    r"|\bI made (?:a mistake|an error)|\bI was wrong|\bcorrection:",
    re.IGNORECASE,
)
_BRACES = re.compile(r"(\\(?:boxed|fbox) ?\{)|\\[{}]|[{}]")
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*)", re.DOTALL | re.IGNORECASE)
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|it|rm)|mbox) ?\{([^{}]*)\}")


def without_reasoning(text: str) -> str:
    """Returns the text after the last `</think>`, and before any `<think>` that is left open."""
    return re.split("<think(?:ing)?>", re.split("</think(?:ing)?>", text)[-1])[0]


def conclusion(text: str) -> str:
    """Returns the text after the model last took its answer back, without LaTeX's text styles."""
    text = re.sub(r"[ \t]+", " ", text.replace("\r", "").replace("\u2019", "'"))
    text = _RETRACTION.split(text)[-1]
    return _STYLE.sub(r" \1 ", _STYLE.sub(r" \1 ", text))  # Styles may be nested.


def enclosed(text: str) -> Iterator[tuple[int, str]]:
    """Yields the start and the content of each innermost `\\boxed{}` and each `<answer>` tag."""
    start, depth = None, 0
    for brace in _BRACES.finditer(text):
        if brace[1]:
            start, depth = brace.end(), 1
        elif start is not None and not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            if content := text[start : brace.start()].strip():
                yield start, content
            start = None
    for tag in _TAGGED.finditer(text):
        if content := tag[1].strip():
            yield tag.start(1), content
