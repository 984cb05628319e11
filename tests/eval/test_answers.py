"""How the benchmarks read a number, a letter or a program out of a model's text."""

from fractions import Fraction

import pytest

from mdlm.eval.benchmarks import gsm8k, humaneval
from mdlm.eval.benchmarks.letters import final_letter
from mdlm.eval.benchmarks.programs import assembled_program

NUMBERS = {
    24: [
        "It costs $24.00.",
        "#### 1. Add\n5 + 7 = 12\n#### 2. Double\n12 * 2 = 24",
        "### **Step 1**\nIt is 24.\n#### 3. Conclusion\nDone.",
        "#### **24**\nThat took 3 steps.",
        "####\n24 pens in 3 days",
        "#### 12\nOr rather:\n#### 24",
        "#### 24\n\nQuestion: And 3 more?\nAnswer: 27\n#### 27",
        "Question: Twice 12?\nAnswer: 2 packs of 12 are\n2 * 12 = 24",
        r"\boxed{12}. Hmm, I forgot a pack: \boxed {24} in 2 packs",
        r"\boxed{\textbf{\text{24 pens}}} for 3 days",
        r"\boxed{24 \text{ cm}^2}",
        r"\boxed{24^\circ}",
        r"\boxed{24\%}",
        r"\boxed{2 \times 12 = 24}",
        r"\boxed{\dfrac{48}{2}}",
        r"It is 24, to be put in \boxed{}.",
        "<think>So \\boxed{12}?</think>She has 24.",
        "The answer is 12.</think>\n24",
        "<answer>\n24\n</answer> after 3 tries",
        "<answer>With 2 packs, \\boxed{24}</answer>",
        "The answer is 24. Check: 24 / 2 = 12.",
        "The answer is 24, since 24 / 2 = 12.",
        "The answer is 2 * 12 = 24.",
        "The answer is 24 (2 * 12 = 24 - 0).",
        "The answer is 12. Wait, that's wrong. Two packs make 24.",
        "The answer is 20. Wait, let me check: 2 * 12 = 24.",
        "The answer is 24. Wait, let me check: 24 / 2 = 12.",
        "The answer is 12. Actually, it's 24.",
        "**Final Answer:**\n\\[ 24 \\]\nIt took 3 steps.",
        "**Answer:** 24 pens\nIt took 3 steps.",
        "Answer:\n1. Count the packs\n2 * 12 = 24",
        "#### 1 Count the packs\n2 * 12 = 24",
        '{"answer": "24",\n"steps": 3}',
        '{"answer": 24, "steps": 3}',
        '{"final_answer":"24","steps":3}',
        "She pays **$24** for the 2 packs.",
        "**2** packs * 12 = 24",
        "She has 24 pens (2 packs of 12).",
        "She has 24, not 12.",
        "The floor is 24 m^2.",
    ],
    12500: [
        r"\boxed{\$12{,}500}",
        r"$12,\!500$",
        r"\boxed{12\,500}",
        "12 500/day",
        "12.5 thousand",
    ],
    -7: ["\u22127", "-$7", "$-7", r"\boxed{-\$7}", r"\boxed{- 7}", "#### \u20137", "negative 7"],
    Fraction(3, 4): [r"\boxed{\frac{3}{4}}", r"\tfrac34", "#### 3/4", "¾ of it", "It is .75"],
    Fraction(-5, 2): [r"\boxed{-2\frac{1}{2}}", "-2 1/2", r"\frac{-5}{2}", "-2½"],
    None: [
        "<think>It could be 24",
        r"2 * 12 = 24, so \boxed{\text{none}}",
        r"\boxed{12} or \boxed{24}",
        r"\boxed{12, 24}",
        r"\boxed{24 + 1}",
        r"\boxed{24^{2}}",
        r"\boxed{\sqrt{24}}",
        r"\boxed{24\pi}",
        r"\boxed{\frac{24}{x}}",
        r"\boxed{\frac{24}{0}}",
        r"\boxed{x > 24}",
        "The answer is 24 or 25.",
        "It is 23 or 24.",
        "The answer is not 24.",
        "The answer is 24. No, that's wrong.",
        "At 3:24",
        "9" * 5000,
    ],
}
CHOICES = {"A": "a bone", "B": "The lung", "C": "Liver", "D": "B cells"}
LETTERS = {
    "A": ["A", "Answer: A because it is hard.", " a bone", "A. a bone\nOthers:\nA. x\nB. y"],
    "C": [
        " C Liver",
        "**C.** Liver",
        "(c)",
        "I think it's C.",
        "The answer is clearly _C_",
        r"Thus $\boxed{\text{(C)}}$.",
        r"\boxed{\textbf{C. Liver}}",
        "<answer>C</answer>",
        '{"answer": "C"}',
        "**Answer**: c",
        "The correct answer is:\n\n**C) Liver**\n\nOption A is hard.",
        "The best choice is option C.",
        "The answer is liver.",
        "The answer is C, and A is a trap.",
        "The answer is C. The incorrect answer is A.",
        "The answer is A. Hmm, on reflection the answer is C.",
        "B. Wait, that's wrong. It is C.",
        "<think>The answer is A.</think>\nC",
        "A large gland makes bile, so I would choose C.",
        "A is incorrect. B is wrong. C is correct.",
        "A. Hard.\nB. Airy.\nC. Fits.\n\nFinal answer: C",
        "A. Hard - incorrect\nB. Airy - incorrect\nC. Fits - correct",
        "It is not (A). That leaves (C).",
        "Bile comes from:\n\nC. Liver",
        " C\n\nAnd this?\nA. w\nB. x\nC. y\nD. z\nAnswer: B",
    ],
    "D": ["The answer is B cells."],
    None: [
        "A gland makes it.",
        "The answer is A gland.",
        "The answer is not (A).",
        "The answer is A or C.",
        "A, B, C",
        r"\boxed{A} or \boxed{C}",
        "A. Hard.\nB. Airy.\nC. Fi",
        "Compare (A) with (B).",
        "Consider (A). The answer is none of them.",
        "D-glucose",
        "<think>The answer is A",
    ],
}

PROMPT = 'def one():\n    return 1\n\n\ndef add(a, b):\n    """Adds."""\n'
TEST = "def check(f):\n    assert f(one(), 2) == 3 * one()\n"
RIGHT, WRONG = (f"def add(a, b):\n    return a {sign} b\n" for sign in "+-")


def fenced(code):
    return f"```python\n{code}```\n"


PROGRAMS = {
    True: [
        "return a + b",
        "c = a + b\n    return c",
        "\tc = a + b\n# A comment.\n\treturn c\n\nThat's all.",
        "    return a + b\n```\nDone",
        "    return plus(a, b)\n\ndef plus(a, b):\n    return a + b\n\nassert add(1, 1) == 5",
        "Here's the body:\n\n    return a + b\n",
        fenced("c = a + b\nreturn c\n"),
        f"Let's add.\n\n{RIGHT}\nIt's that simple.",
        f"Here: ```Python\n{RIGHT}".replace("\n", "\r\n"),
        f"~~~py\n{RIGHT}~~~",
        f"<answer>{RIGHT}</answer>",
        "1. Write:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        f"```\n1, 2 -> 3\n```\n{fenced(WRONG)}Better:\n{fenced(RIGHT)}",
        f"<think>{fenced(WRONG)}</think>    return a + b",
        fenced(RIGHT) + fenced("from mine import add\nx = int(input())\nprint(add(x, 1))\n"),
        fenced(f"{RIGHT}\n>>> add(1, 2)\n3\n"),
        fenced(f"{RIGHT}assert add(1, 2) == 4\nprint(add(1,"),
        fenced(RIGHT) + "Or else:\n```python\ndef add(a, b):\n    return (a +",
        fenced(RIGHT) + "Do not write:\n" + fenced("return a - b\n"),
        fenced(RIGHT) + "Its signature:\n" + fenced("def add(a, b): ...\n"),
        fenced("import operator\nPLUS = operator.add\n") + fenced("add = PLUS\n"),
        fenced("from __future__ import annotations\ndef add(a: N, b):\n    return a + b\n"),
        fenced('def add(a, b):\n    """As in\n    ```\n    1\n    ```\n"""\n    return a + b\n'),
        "import functools\n@functools.cache\ndef add(\n    a, b\n):\n    return a + b\nThat's it.",
    ],
    False: [
        fenced(RIGHT) + "Better:\n" + fenced(WRONG),
        f"<think>{fenced(RIGHT)}</think>{fenced(WRONG)}",
        f"<think>{fenced(RIGHT)}",
        fenced("def one():\n    return 0\ndef add(a, b):\n    return 0\n"),
        fenced(RIGHT) + fenced("@missing\n" + WRONG),
    ],
    None: [
        "I can't do that.",
        fenced(RIGHT) + "Better:\n" + fenced("def add(a, b):\n    return (a +\n"),
        fenced("c = (\nreturn a + b\n"),
        "    return " + "+".join("a" * 900),
    ],
}


def cases(table):
    return [pytest.param(x, value, id=x[:60]) for value, texts in table.items() for x in texts]


@pytest.mark.parametrize(("text", "number"), cases(NUMBERS))
def test_the_final_number(text, number):
    assert gsm8k.final_number(text) == number


@pytest.mark.parametrize(("text", "letter"), cases(LETTERS))
def test_the_final_letter(text, letter):
    assert final_letter(text, CHOICES) == letter


@pytest.mark.parametrize(("text", "right"), cases(PROGRAMS))
def test_the_final_program(text, right):
    assert humaneval.passes(text, {"code": PROMPT, "entry_point": "add", "test": TEST}) is right


@pytest.mark.parametrize("token", ["\\boxed{", "<answer>", " ", "\n", "*", "#", "`", "(", "\0"])
def test_a_token_that_repeats_for_ever_is_no_answer(token):
    text = token * 20_000
    assert gsm8k.final_number(text) is None and final_letter(text, CHOICES) is None
    assert assembled_program(PROMPT, text, "add", TEST) in (None, PROMPT + text)
