"""Prints config.md from the fields and comments of configs/base.py."""

import json
import re
from pathlib import Path

from mdlm.configs import base
from mdlm.core.config import flatten

HEAD = """# Config reference

Every training field, as in `--config.train.steps=500`. The defaults are those that a
[recipe](recipes.md) starts from. `python docs/config_page.py > docs/config.md` writes this page
from [`configs/base.py`](../configs/base.py).

The section `sampler` holds the checkpoint's own sampler: see [its settings](sampling.md#settings).
"""


def page() -> str:
    defaults, columns = flatten(base.get_config()), "| Field | Default | Meaning |\n|---|---|---|"
    lines, section, above = [HEAD, columns], "", ""
    for line in Path(base.__file__).read_text().splitlines():
        code, _, comment = line.strip().partition("# ")
        if opened := re.fullmatch(r"config\.(\w+) = create\(", code):
            section = f"{opened[1]}."
            lines.append(f"\n## {opened[1]}\n\n{columns}")
        elif (field := re.match(r"(?:config\.)?(\w+) ?=", code)) and section + field[1] in defaults:
            name = section + field[1]
            value = json.dumps(defaults[name]).replace("[", "(").replace("]", ")")
            meaning = (comment or above).replace("|", "\\|")
            lines.append(f"| `{name}` | `{value}` | {meaning} |")
        above = "" if code else f"{above} {comment}".strip()
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
