"""An index of the tensors in safetensors files, which reads them one at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
from jaxtyping import Float, Shaped

from mdlm.checkpoints.convert.families import Family, Place
from mdlm.checkpoints.hub import EXTRA, shard_names
from mdlm.core.errors import InputError, explained


class StoredTensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> Shaped[np.ndarray, "..."]:
        # Reopen the file for each tensor, so that its pages do not stay resident.
        with safetensors.safe_open(self.path, "numpy") as file:
            if not file.get_slice(self.name).get_dtype().endswith(("F16", "F32", "F64")):
                raise InputError(
                    f"{self.path}: the tensor {self.name} is quantised; use unquantised weights"
                )
            return file.get_tensor(self.name)


class ComputedTensor(NamedTuple):
    """A tensor that is made from stored ones when it is read."""

    shape: tuple[int, ...]
    read: Callable[[], Shaped[np.ndarray, "..."]]


def stored_tensors(path: Path) -> list[StoredTensor]:
    """Lists a file's tensors, from its header alone."""
    if not path.exists():
        raise InputError(
            f"{path.parent} has no {path.name}; fetch it again, or convert the weights to "
            "safetensors, since pickled ones are never read"
        )
    with (
        explained(f"{path} is cut short or damaged", "fetch it again", safetensors.SafetensorError),
        safetensors.safe_open(path, "numpy") as file,
    ):
        names = file.keys()
        return [StoredTensor(path, x, tuple(file.get_slice(x).get_shape())) for x in names]


class Files:
    """The tensors of a model's folder, by their names without the family's optional prefix."""

    def __init__(self, folder: Path, family: Family) -> None:
        self.folder, self.family = folder, family
        shards = shard_names(folder) + [EXTRA] * (folder / EXTRA).exists()
        self.tensors: dict[str, StoredTensor | ComputedTensor] = {
            self.key(x.name): x for shard in shards for x in stored_tensors(folder / shard)
        }
        # Each function computes what an adapter adds to the tensor of that name.
        self.updates: dict[str, Callable[[], Float[np.ndarray, "m n"]]] = {}
        places = family.place("embedding", None), family.place("head", None)
        # The names of the embedding table and of the head, which a config may tie.
        self.tables = [self.key(place.name) for place in places if place]

    def key(self, name: str) -> str:
        return name.removeprefix(self.family.optional_prefix)

    def read(self, place: Place) -> Shaped[np.ndarray, "..."]:
        key = self.key(place.name)
        tensor = self.tensors[key].read()
        if key in self.updates:
            update = self.updates[key]()
            tensor = np.add(update, tensor, out=update)
        return np.split(tensor.T if place.transposed else tensor, place.parts, axis=-1)[place.part]

    def tie(self) -> bool:
        """Makes the embedding table and the head one tensor, and returns whether they now are.

        As in `transformers`, either stands in for the other, and two that differ stay untied.
        """
        present = [name for name in self.tables if name in self.tensors]
        if len(present) == 2 and not self._equal(*present):
            return False
        if present:
            self.tensors |= dict.fromkeys(self.tables, self.tensors[present[0]])
        return True

    def _equal(self, first: str, second: str) -> bool:
        if self.tensors[first] == self.tensors[second] and not self.updates.keys() & {
            first,
            second,
        }:
            return True
        return np.array_equal(self.read(Place(first)), self.read(Place(second)))
