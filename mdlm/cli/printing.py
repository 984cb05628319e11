"""Shows generations as they are made."""

from collections.abc import Sequence

from tqdm import tqdm

from mdlm.decoding import Decoder, Generation
from mdlm.prompts import Template


def stream(decoder: Decoder, template: Template) -> Generation:
    for part in decoder.stream(template):
        print(part if isinstance(part, str) else "\n", end="", flush=True)
    assert isinstance(part, Generation)
    return part


def in_batches(
    decoder: Decoder, templates: Sequence[Template], batch_size: int, echo: bool
) -> list[Generation]:
    results = []
    with tqdm(total=len(templates), unit="row", leave=False, delay=0.1) as bar:
        for batch in decoder.batches(templates, batch_size):
            results += batch.generations
            bar.update(len(batch.generations))
            if echo:
                tqdm.write("\n".join(result.text for result in batch.generations))
    return results
