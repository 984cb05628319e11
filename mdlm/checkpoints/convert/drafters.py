"""Reads a drafter's folder: our own export, or DFlash's or DeepSpec's published layout."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped
from ml_collections import ConfigDict

from mdlm.checkpoints import hub
from mdlm.checkpoints.checksums import verify_checksums
from mdlm.checkpoints.convert.configs import Fields, read_llama, require
from mdlm.checkpoints.convert.families import FAMILIES, Place
from mdlm.checkpoints.convert.stored import ComputedTensor, Files
from mdlm.checkpoints.run_folder import FORMAT
from mdlm.core.config import complete, flatten
from mdlm.core.errors import InputError, check_format, explained
from mdlm.model.config import ModelConfig
from mdlm.model.drafter import REDUCED_HEAD, reduced_vocabulary
from mdlm.model.params import abstract_params, stacked
from mdlm.objectives.drafting import check_target

MODEL_TYPE = "mdlm_drafter"
_OURS = FAMILIES["qwen3"]._replace(modules={}, optional_prefix="")
_LAYERS = FAMILIES["qwen3"]._replace(layer="layers.{}.")
_PUBLISHED = {
    "drafter.fuse.kernel": Place("fc.weight", transposed=True),
    "drafter.feature_norm.scale": Place("hidden_norm.weight"),
    "drafter.norm.scale": Place("norm.weight"),
    "drafter.markov_in": Place("markov_head.markov_w1.weight"),
    "drafter.markov_out.kernel": Place("markov_head.markov_w2.weight", transposed=True),
}
# Copies of the target's weights, and the head with which a server shortens a draft.
_UNUSED = "embed_tokens.", "lm_head.", "confidence_head."


class StoredDrafter(NamedTuple):
    name: str
    repository: hub.Repository
    theirs: Mapping[str, Any]  # Its config.json, with any `dflash_config` merged in.
    own: Mapping[str, Any]  # Its mdlm.json. A published drafter has none.

    @classmethod
    def find(cls, name: str, repository: hub.Repository) -> "StoredDrafter | None":
        theirs = hub.read_json(repository.folder / hub.CONFIG)
        theirs |= theirs.get("dflash_config") or {}
        if theirs.get("model_type") != MODEL_TYPE and "target_layer_ids" not in theirs:
            return None
        repository.fetch(hub.OWN)
        if own := hub.read_json(repository.folder / hub.OWN):
            check_format(repository.folder, own.get("format", FORMAT), FORMAT)
        return cls(name, repository, theirs, own)

    def config(self, target: ConfigDict, name: str) -> ConfigDict:
        """Returns the config of the model `name` with this drafter, once they are seen to fit."""
        check_target(target, name)
        damage = f"the config of {self.name} is incomplete or damaged", "fetch it again"
        with explained(*damage, KeyError, TypeError, ValueError, AttributeError):
            fields, shape = self._own_fields() if self.own else self._published_fields(target)
        if shape != (found := (target.model.layers, target.model.width)):
            sizes = (f"{layers} layers of width {width}" for layers, width in (shape, found))
            raise self.mismatch(name, "it is for {}, and that model has {}".format(*sizes))
        fields |= {"model.window": target.model.window or target.data.length, "init": name}
        fields |= {"objective.name": "drafter", "sampler.name": "speculative"}
        return complete(flatten(target) | {"model.block_size": 1} | fields)

    def mismatch(self, name: str, cause: str) -> InputError:
        right = self.own["base"]["name"] if self.own else "the model that it was trained for"
        return InputError(
            f"the drafter {self.name} does not fit {name}: {cause}; use it with {right}, or train "
            "one for this model with --config=text:drafter"
        )

    def _own_fields(self) -> tuple[Fields, tuple[int, int]]:
        fields = flatten(self.own["config"])
        kept = "drafter.", "sampler.speculative.", "data.length"
        shape = fields["model.layers"], fields["model.width"]
        return {name: x for name, x in fields.items() if name.startswith(kept)}, shape

    def _published_fields(self, target: ConfigDict) -> tuple[Fields, tuple[int, int]]:
        theirs = self.theirs
        try:
            require(theirs, model_type="qwen3", attention_bias=False, hidden_act="silu")
            require(theirs, markov_head_type="vanilla", is_causal=False, conv_kernel_size=None)
            require(theirs, input_embedding_scale=1, output_multiplier=1)
            require(theirs, final_logit_softcapping=0, draft_vocab_size=theirs["vocab_size"])
            model, most = read_llama(theirs), theirs.get("num_target_layers", target.model.layers)
            # The authors' code would read the last layer after the final norm, unlike the others.
            if not (ids := theirs["target_layer_ids"]) or not {*ids} <= {*range(most - 1)}:
                raise InputError(f"target_layer_ids={ids} is not supported")
        except InputError as error:
            raise InputError(f"the config.json of {self.name}: {error}; use another") from None
        own = {name: model[name] for name in ("layers", "heads", "head_width", "mlp_width")}
        own |= {"kv_heads": model["kv_heads"] or model["heads"], "rope_base": model["rope_base"]}
        own |= {"slots": theirs["block_size"], "features": theirs["target_layer_ids"]}
        own |= {"shift": "dflash_config" not in theirs, "markov_rank": theirs.get("markov_rank", 0)}
        own |= {"vocab_size": 0, "vocabulary": (), "lookup": False, "feature_input": False}
        shape = most, model["width"]
        return {f"drafter.{name}": value for name, value in own.items()}, shape

    def add_to(self, files: Files, model: ModelConfig, target: str) -> None:
        """Makes the target's `files` give the drafter's weights too, in place of any they have."""
        folder = self.repository.fetch_weights()
        verify_checksums(folder, hub.shard_names(folder), "export or fetch it again")
        own = Files(folder, _OURS)
        wanted = {k: x.shape for k, x in abstract_params(model).items() if k.startswith("drafter.")}
        files.tensors = {k: x for k, x in files.tensors.items() if not k.startswith("drafter.")}
        if (ids := reduced_vocabulary(model)) is not None:
            head = functools.partial(_rows, files, "embedding" if model.tied else "head", ids)
            files.tensors[REDUCED_HEAD] = ComputedTensor(wanted[REDUCED_HEAD], lambda: head().T)
        if self.own:
            files.tensors |= own.tensors
            return
        if not model.vocab_size - 1 <= (size := self.theirs["vocab_size"]) <= model.vocab_size:
            raise self.mismatch(target, f"it has another vocabulary, of {size} tokens")
        slots = functools.partial(self._slots, files, wanted["drafter.slots"])
        files.tensors["drafter.slots"] = ComputedTensor(wanted.pop("drafter.slots"), slots)
        places = {name: _places(name, shape) for name, shape in wanted.items()}
        expected = {place.name for each in places.values() for place in each}
        if odd := expected ^ {name for name in own.tensors if not name.startswith(_UNUSED)}:
            cause = "is missing" if min(odd) in expected else "has no place in the drafter"
            raise InputError(
                f"{folder}: the tensor {min(odd)} {cause}; use a plain DFlash or DSpark"
            )
        for name, shape in wanted.items():
            read = functools.partial(_gathered, own, places[name], name, shape)
            files.tensors[name] = ComputedTensor(shape, read)

    def _slots(self, files: Files, shape: tuple[int, ...]) -> Shaped[np.ndarray, "n D"]:
        """Every slot after the lead's holds the target's embedding of the drafter's mask token."""
        with explained(f"{self.name} has no usable mask_token_id", "set it in its config.json"):
            slots = _rows(files, "embedding", np.full(shape[0], self.theirs["mask_token_id"]))
        slots[0] = 0
        return slots


def _rows(files: Files, weight: str, ids: np.ndarray) -> Shaped[np.ndarray, "n D"]:
    """Returns the tokens' vectors in the target's embedding table or its head."""
    tensor = files.read(files.family.place(weight, None) or Place(weight))
    return (tensor.T if weight == "head" else tensor)[ids]


def _places(name: str, shape: tuple[int, ...]) -> list[Place]:
    if not stacked(name):
        return [_PUBLISHED[name]]
    return [*filter(None, (_LAYERS.place(name.partition(".")[2], i) for i in range(shape[0])))]


def _gathered(
    files: Files, places: list[Place], name: str, shape: tuple[int, ...]
) -> Shaped[np.ndarray, "..."]:
    x = np.stack([files.read(place) for place in places]) if stacked(name) else files.read(*places)
    lacking = [size - own for size, own in zip(shape, x.shape, strict=False)]
    # The Markov head has no entry for a mask token that we add to the vocabulary.
    if x.ndim != len(shape) or not {*lacking} <= {0, int("markov" in name)}:
        raise InputError(
            f"{files.folder}: the tensor {places[0].name} does not have the shape that config.json "
            "implies; use the drafter's own config and weights"
        )
    return np.pad(x, [(0, count) for count in lacking])
