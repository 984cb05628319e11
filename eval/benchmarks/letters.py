"""Reads which of the choices A to D a text gives as its answer."""

import re
from collections.abc import Mapping

from mdlm.eval.benchmarks.answers import STATEMENT, conclusion, enclosed, without_reasoning

_NEXT_QUESTION = re.compile(
    r"^ ?Question:|\n\n(?=.+\nA\. .*\nB\. .*\nC\. .*\nD\. .*\nAnswer:)", re.MULTILINE
)
_STATED = re.compile(
    rf"(?:{STATEMENT}|(?i:(?<!wrong )(?<!incorrect )\banswer\"? ?[:=-]|final answer$|^ ?answer\b"
    r"(?= \W?[a-d]\W?$)|\b(?:correct|right|best) (?:option|choice|letter|one|statement|response)"
    r"(?: is\b:?|:)|\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with)|(?<!#)####(?= .$)))"
    r"\s*+(?=(.{1,300}))",
    re.MULTILINE,
)
_OPENING = r"[\s(\[{\"':#>]*+(?i:(?:most )?likely |probably )?(?i:(?:option|choice|letter) \(?)?"
# "A" before most words is the article, and a letter that is called wrong is not the answer.
_LETTER = re.compile(
    rf"{_OPENING}(A(?! (?!(?:because|since|as|is|and|or|with|which|given)\b)[a-z])|[B-D]"
    r"|[a-d](?=[.)\]}]| ?$))(?![\w+]|[-'.][a-z]|\)? (?:is|seems) (?:not|incorrect|wrong|false|a ))"
)
_ANOTHER = re.compile(
    r"[ .)\]}]{0,3}(?:[,/&]|,? ?(?:or|and)\b) ?(?:option |\\boxed\{)?\(?[A-D]\b(?!\)? [a-z]{2})"
    r"|[^.\n]{0,40}\bor \(?[A-D][.)]"
)
_OR = re.compile(r"[A-D]\W{1,4}(?:or|and)\W{1,3}boxed ?\{$")
_ITEM = re.compile(r"^[ -]{0,3}\(?([A-D])[.):] \S", re.MULTILINE)
_VERDICT = re.compile(
    r"\b([A-D])\)? is (?:the )?(?:correct|right|best|answer)\b"
    r"|^[ -]{0,3}\(?([A-D])[.):] .*[-.:(] ?(?i:correct)\b",
    re.MULTILINE,
)
_MENTION = re.compile(
    r"\(([A-D])\)|(?i:option|choice) ([A-D])\b"
    r"|(?:^[ -]{0,3}|\bis:? |'s |[:\uff1a] ?|\b(?:Therefore|So|Thus),? )([A-D])(?:[.)](?!\S)|$)"
)
_NEGATION = re.compile(r"(?i)\b(?:not|incorrect|wrong|false|eliminated?|ruled? out|or)\b|n't")


def final_letter(text: str, choices: Mapping[str, str]) -> str | None:
    """Returns the letter that the text gives as its answer, or None if it gives none or several.

    That is the last one that is boxed or called the answer, or else the one that the text begins
    with, or else the only one that it names. The whole text of a choice counts as its letter.
    """
    parts = (_letter(x, choices) for x in _NEXT_QUESTION.split(without_reasoning(text)))
    return next((letter for letter in parts if letter is not None), None) or None


def _letter(text: str, choices: Mapping[str, str]) -> str | None:
    """Returns the letter for one question. It is empty if the text gives several."""
    text = re.sub(" +", " ", re.sub(r"[*_`$]|\\[()\[\] ]", "", conclusion(text))).strip()
    boxes = dict(enclosed(text))
    stated = {x.start(1): x[1] for x in _STATED.finditer(text)} | boxes
    for start in sorted(stated, reverse=True):
        if _OR.search(text, max(start - 20, 0), start):
            return ""
        letter = _leading(stated[start], choices)
        if letter is not None or re.match(r"(?i)none\b|\(?E\b", stated[start]):
            return letter or ""
    items = _ITEM.findall(text)
    is_list = _ITEM.match(text) and len(set(items)) > 1 and items.count(items[0]) == 1
    first = None if is_list else _leading(text.partition("\n")[0], choices)
    if first is not None:
        return first
    named = {"".join(x) for x in _VERDICT.findall(text)}
    if not named and not is_list:
        sentences = (x for x in re.split(r"\n|(?<=[a-z)][.!?]) ", text) if not _NEGATION.search(x))
        named = {"".join(x) for each in sentences for x in _MENTION.findall(each)}
    return named.pop() if len(named) == 1 else None


def _leading(line: str, choices: Mapping[str, str]) -> str | None:
    """Returns the choice that the line spells out, or else the letter that it begins with."""
    words = _words(line)
    spelled = [letter for letter, text in choices.items() if _words(text) == words]
    if len(spelled) == 1 and words not in ("", "a", "b", "c", "d"):
        return spelled[0]
    if found := _LETTER.match(line):
        return "" if _ANOTHER.match(line, found.end()) else found[1].upper()
    return None


def _words(text: str) -> str:
    return " ".join(text.lower().split()).rstrip(". ")
