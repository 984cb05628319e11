"""The flags of constraints and guidance."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from mdlm.core.errors import InputError

if TYPE_CHECKING:
    from mdlm.inference.control.request import Controls


def _biased_text(text: str) -> tuple[str, float]:
    token, equals, number = text.rpartition("=")
    try:
        return token, float(number if equals else "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not TOKEN=NUMBER") from None


def _biased_id(text: str) -> tuple[int, float]:
    token, number = _biased_text(text)
    if not token.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not ID=NUMBER")
    return int(token), number


def add_control_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("constraints and guidance").add_argument
    add("--regex", help="a Python pattern that all of the output's text matches")
    add("--json_schema", metavar="FILE", help="a schema that the output's text is valid under")
    add("--guidance_scale", type=float, default=0.0, help="of classifier-free guidance")
    add("--negative_prompt", help="what that guides away from (default: a masked prompt)")
    add("--classifier", help="a differentiable reward to guide by, as module:function")
    add("--classifier_scale", type=float, default=1.0, help="default: 1")
    bans: dict[str, Any] = {"action": "append", "default": [], "dest": "ban"}
    add("--ban", metavar="TOKEN", help="a token that is never written; may repeat", **bans)
    add("--ban_id", metavar="ID", type=int, help="the same by its id", **bans)
    biases: dict[str, Any] = {"action": "append", "default": [], "dest": "logit_bias"}
    add("--logit_bias", metavar="TOKEN=X", type=_biased_text, help="adds X to its logit", **biases)
    add("--logit_bias_id", metavar="ID=X", type=_biased_id, help="the same by its id", **biases)


def read_controls(flags: argparse.Namespace) -> "Controls":
    from mdlm.data.files import read_text
    from mdlm.inference.control.request import Controls

    schema = None
    if path := flags.json_schema:
        text = read_text(path, flags.encoding or "utf-8")
        try:
            schema = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON ({error}); mend it") from None
        if not isinstance(schema, dict):
            raise InputError(f"{path} is no schema; write it as a JSON object")
    elif path is not None:
        raise InputError("--json_schema is empty; name a file")
    return Controls.taken_from(
        vars(flags) | {"json_schema": schema, "logit_bias": dict(flags.logit_bias)}
    )
