"""Writes a Hugging Face folder: safetensors with any LoRA merged, the config and the tokenizer."""

from collections.abc import Sequence
from pathlib import Path

from mdlm.cli.common import Parser, add_checkpoint_flags, one_line_errors
from mdlm.core.progress import escaped


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="mdlm-export", description=__doc__)
    add_checkpoint_flags(parser)
    add = parser.add_argument
    add("--output", required=True, type=Path, help="a new folder")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32")
    add("--adapter", action="store_true", help="only the LoRA adapters or the drafter")
    flags = parser.parse_args(argv)

    from mdlm.checkpoints.convert.additions import export_addition
    from mdlm.checkpoints.convert.exporting import check_folder, export, reader_note
    from mdlm.inference.loading import load_stacked

    check_folder(flags.output)
    model = load_stacked(flags.checkpoint, flags.step, flags.weights)
    if flags.adapter:
        base = export_addition(model, flags.output, flags.dtype)
        print(escaped(f"{flags.output} is written. It loads its base model from {base}."))
        return
    kind = export(model, flags.output, flags.dtype)
    written = f"{flags.output} is written, with the model_type {kind}."
    print(escaped(f"{written} {reader_note(kind)}".strip()))
