"""What the commands share: flags, config overrides and one-line errors."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from mdlm.cli.process import (
    keep_compiled_programs,
    keep_freed_memory,
    require_shared_compile_cache,
)
from mdlm.core.errors import NO_ROOM, InputError, out_of_memory, suggest, write_failure
from mdlm.core.progress import escaped, say
from mdlm.core.sizes import DTYPES

if TYPE_CHECKING:
    from mdlm.inference.language_model import LanguageModel


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")

    def parse_with_overrides(
        self, argv: Sequence[str] | None
    ) -> tuple[argparse.Namespace, dict[str, str]]:
        """Returns the flags, and every `--config.a.b=value` as `{"a.b": "value"}`."""
        words = iter(sys.argv[1:] if argv is None else argv)
        others, overrides = [], {}
        for word in words:
            if not word.startswith("--config."):
                others.append(word)
                continue
            field, equals, text = word.removeprefix("--config.").partition("=")
            overrides[field] = text if equals else next(words, "--")
            if not equals and overrides[field].startswith("--"):
                raise InputError(f"{word} has no value; write {word}=VALUE")
        flags, unknown = self.parse_known_args(others)
        if unknown:
            name = unknown[0].partition("=")[0]
            known = [f"--{flag}" for flag in vars(flags)]
            raise InputError(
                f"unknown argument {name}; {suggest(name, known, otherwise='see --help')}"
            )
        return flags, overrides


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _step(text: str) -> int | str:
    return text if text == "best" else count(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^32 - 1")
    return int(text)


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--checkpoint",
        required=True,
        help="a run or model folder, hf:NAME[@REV], tiny-sudoku or smollm2-drafter",
    )
    add("--step", type=_step, help="the checkpoint's step, or best (default: the newest)")
    add("--weights", choices=["ema", "raw"], help="default: ema, if the run kept it")


def add_precision_flags(parser: argparse.ArgumentParser, quantize: bool = True) -> None:
    add = parser.add_argument
    add("--dtype", choices=DTYPES, help="of matrix products (default: the model's, usually auto)")
    if quantize:
        add("--quantize", choices=["int8"], help="8-bit weights and integer products")


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several processes, started by hand").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--num_processes", type=count)
    add("--process_id", type=int, help="from 0")
    add(
        "--peer_timeout",
        type=count,
        default=60,
        help="seconds until a silent process counts as dead",
    )


def add_dry_run_flags(parser: argparse.ArgumentParser, figures: str) -> None:
    add = parser.add_argument_group("dry runs").add_argument
    add("--dry_run", action="store_true", help=f"only compile, and print {figures}")
    add("--devices", type=count, help="simulate this many (default: those here, or one --chip)")
    add("--chip", type=str.lower, choices=["h100"], help="compile for it, without having one")


def check_dry_run_flags(flags: argparse.Namespace, *others: str) -> None:
    given = [name for name in ("devices", "chip", *others) if getattr(flags, name)]
    if given and not flags.dry_run:
        raise InputError(f"--{given[0]} is for a --dry_run; add that, or leave it out")


@contextlib.contextmanager
def job(flags: argparse.Namespace, cluster: str, preemptible: bool = False) -> Iterator[None]:
    keep_freed_memory()  # This must run before JAX starts a thread.
    keep_compiled_programs()
    if getattr(flags, "devices", None) or getattr(flags, "chip", None):
        yield  # A dry run simulates these devices, which it must do before JAX starts.
        return

    import jax

    from mdlm.parallel.hosts import Launch, joined

    by_hand = (getattr(flags, name) for name in Launch._fields[1:])
    with joined(Launch(cluster, *by_hand), preemptible and not flags.dry_run):
        if jax.process_count() > 1:
            require_shared_compile_cache()
        yield


def job_on_mesh(
    flags: argparse.Namespace, overrides: dict[str, str]
) -> contextlib.AbstractContextManager[None]:
    """Returns the `job` context, after moving `mesh.*` from `overrides` to `flags.mesh`."""
    flags.mesh = take_mesh(overrides)
    return job(flags, str(flags.mesh.pop("cluster", "")))


def take_mesh(overrides: dict[str, str]) -> dict[str, Any]:
    """Removes the fields `mesh.*` from `overrides`, and returns their values."""
    from mdlm.core.config import parse_value

    names = [name for name in overrides if name.startswith("mesh.")]
    return {name.removeprefix("mesh."): parse_value(overrides.pop(name)) for name in names}


def add_loading_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `load_model` reads."""
    add_checkpoint_flags(parser)
    add_precision_flags(parser)
    add = parser.add_argument
    add("--drafter", help="a drafter's folder or hf:NAME, for speculative decoding")
    add("--chat_template", metavar="FILE", help="a Jinja template in place of the model's own")
    add(
        "--chat_template_kwargs",
        metavar="JSON",
        help="its variables, as in '{\"enable_thinking\": false}'",
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_loading_flags(parser)
    add_job_flags(parser)
    add = parser.add_argument
    add("--chat", action="store_true", help="each prompt is a user's turn in the model's template")
    add("--encoding", help="of the input files (default: utf-8)")
    add("--columns", help="their names for the standard fields, as in prompt=query,answer=gold")
    add(
        "--batch_size",
        type=count,
        help="rows in a batch (default: 32; sampling takes what fits)",
    )
    add("--seed", type=seed, default=0, help="default: 0")


def load_model(
    flags: argparse.Namespace, inputs: Sequence[str | None], dry_run_on: Sequence[Any] = ()
) -> "LanguageModel":
    """Loads the model that the flags name, and checks that `--output` overwrites no input.

    If `dry_run_on` lists devices, the model has only the shapes of its weights.
    """
    from mdlm.checkpoints.hub import MODEL_FILES
    from mdlm.checkpoints.opening import Checkpoint
    from mdlm.checkpoints.run_folder import CONTENTS
    from mdlm.core.writing import check_output
    from mdlm.data.files import read_text
    from mdlm.inference.language_model import LanguageModel, with_chat_template
    from mdlm.inference.loading import load

    if dry_run_on:
        which = flags.checkpoint, flags.step, flags.weights, flags.mesh
        checkpoint = Checkpoint.open(*which, dry_run_on, flags.drafter)
        checkpoint = checkpoint.in_dtype(flags.dtype, flags.quantize)
        model = LanguageModel(*checkpoint.narrowed().planned())
    else:
        options = "step", "weights", "mesh", "dtype", "quantize", "drafter"
        model = load(flags.checkpoint, **{name: getattr(flags, name) for name in options})
    template = read_text(flags.chat_template) if flags.chat_template else None
    model = with_chat_template(model, template, flags.chat_template_kwargs)
    if flags.chat_template or flags.chat_template_kwargs:
        flags.chat = True
    if getattr(flags, "output", None):
        run_files = [Path(flags.checkpoint, name) for name in (*CONTENTS, *MODEL_FILES)]
        data = model.config.data.path, model.config.data.validation_path
        check_output(flags.output, [*inputs, *run_files, flags.chat_template, *data])
    return model


def add_length_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max_tokens", type=count, help="longest continuation (default: the recipe's)")
    repeated: dict[str, Any] = {"action": "append", "default": [], "dest": "stop"}
    add("--stop", metavar="TEXT", help="a string that ends a continuation; may repeat", **repeated)
    add("--stop_id", metavar="ID", type=int, help="a token id that does; may repeat", **repeated)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Reports bad input in one line and exits with status 2. Bugs keep their full traceback."""
    # Orbax warns about its own defaults, and logs what it raises once for each of its threads.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    # After a failure, Orbax leaves other operations in flight, whose errors would be printed too.
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = lambda _: None
    try:
        with out_of_memory("lower --batch_size, or use a smaller model"):
            yield
        sys.stdout.flush()  # At exit, a failure would go unreported.
    except InputError as error:
        _fail(str(error))
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        sys.stdout = None
        sys.exit(141)
    except OSError as error:
        _fail(_system_failure(error))
    except KeyboardInterrupt:
        sys.exit(130)


def _system_failure(error: OSError) -> str:
    try:
        sys.stdout.flush()
    except OSError as failure:
        sys.stdout = None  # Python would try again at exit.
        return write_failure("the standard output", failure)
    if error.errno in NO_ROOM and error.filename:
        return write_failure(error.filename, error)
    return f"{error}; check the path, its permissions and the free space"


def _fail(message: str) -> NoReturn:
    say(f"error: {' '.join(escaped(message).splitlines())}")
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(2)  # JAX's exit handler would wait for the other processes.
    sys.exit(2)
