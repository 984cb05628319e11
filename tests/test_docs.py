"""The manual's links lead somewhere, its commands parse, and the quick ones run."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ROOT

from mdlm.cli import sample, serve, train
from mdlm.core.config import complete, override_fields, recipe_fields
from mdlm.eval.flags import make_parser

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = {"python train.py": "mdlm-train", "python sample.py": "mdlm-sample"}
SHORT["python -m eval"] = "mdlm-eval"


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.M | re.S)


def commands():
    text = "".join(block for page in PAGES for block in blocks(page, "sh|console"))
    for old, new in [("\\\n", ""), ("$TUNE", ""), ("$lr", "0.1"), *SHORT.items()]:
        text = text.replace(old, new)
    return [shlex.split(x, comments=True) for x in re.findall(r"^(?:\$ )?(mdlm-.*)", text, re.M)]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere_and_the_readme_has_every_page():
    for page in PAGES:
        for link in re.findall(r'(?:\]\(|src=")(?!https:)([^)"\s]+)', page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, link)
        assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def test_every_command_parses():
    parsers = {"mdlm-train": train._parser(), "mdlm-sample": sample._parser()}
    parsers |= {"mdlm-eval": make_parser(""), "mdlm-serve": serve._parser()}
    ours = [words for words in commands() if words[0] in parsers]
    assert len(ours) > 50
    for name, *words in ours:
        flags, fields = parsers[name].parse_with_overrides(words)
        if name == "mdlm-train" and flags.config:
            complete(recipe_fields(flags.config) | override_fields(fields))


def test_the_config_reference_is_current_and_whole():
    page = runpy.run_path(str(ROOT / "docs/config_page.py"))["page"]()
    assert (ROOT / "docs/config.md").read_text() == page + "\n"
    assert "|  |" not in page
    assert {*re.findall(r"^\| `(\S+)` ", page, re.M)} == {*recipe_fields("text")} - {
        name for name in recipe_fields("text") if name.startswith("sampler.")
    }


def test_the_guide_and_the_workflow_match_their_files():
    for name in ("Prophet", "Cloze", "Reverse"):
        shown = next(
            x for x in blocks(ROOT / "docs/extending.md", "python") if f"class {name}" in x
        )
        whole = (ROOT / f"examples/{name.lower()}.py").read_text()
        assert all(
            line in whole for line in shown.splitlines() if not re.search("def |import ", line)
        )
    workflow = (ROOT / "examples/github-actions.yml").read_text()
    assert re.search(r">-\n(.*?)\n +- ", workflow, re.S)[1].split() in commands()


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [x for x in commands() if "--checkpoint=tiny-sudoku" in x], ids=" ".join
)
def test_the_quick_commands_run(words, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    command = [Path(sys.executable).with_name(words[0]), *words[1:]]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    files = [x.partition("=")[2] for x in words if x.startswith(("--output", "--plot", "--trace"))]
    assert all((tmp_path / name).stat().st_size for name in files) and (files or result.stdout)
