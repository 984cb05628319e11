"""Builds a run's config from a recipe, the fields inherited from its parent, and the overrides."""

import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mdlm import tasks
from mdlm.checkpoints.opening import read_metadata
from mdlm.checkpoints.run_folder import Run
from mdlm.configs import sizes
from mdlm.core.config import complete, flatten, override_fields, recipe_fields, recipe_member
from mdlm.core.errors import InputError
from mdlm.core.paths import Location, location
from mdlm.objectives.choose import objective_class, rounds_of
from mdlm.objectives.drafting import check_target
from mdlm.training.inherit import FIXED, check_masked
from mdlm.training.plugins import plugin_fields

# These are inherited unless the recipe names its own data.
_DEFAULTS = "data.length", "data.path", "data.held_out", "data.largest_term"
_READING = (
    "validation_path",
    "field",
    "columns",
    "encoding",
    "lossy",
    "packing",
    "chat",
    "skip_long",
)
# These define the kind of model. Post-training keeps them, and other recipes may change them.
_KIND = (
    *("model.block_size", "model.decoder_layers", "model.separate_decoder", "model.reordering"),
    *("objective.next_token", "objective.diffusion_weight"),
)


def load_recipe(
    spec: str | ConfigDict | None, overrides: Mapping[str, Any], workdir: Location | None
) -> ConfigDict:
    """Returns the config. It applies the recipe, `size`, inherited fields, then the overrides.

    Without a `spec`, the recipe is the config of the run in `workdir`.
    """
    earlier_run = Run.read(workdir) if workdir and Run.has_begun(workdir) else None
    earlier = earlier_run.config if earlier_run else None
    own = override_fields(overrides)
    if spec is None and earlier is None:
        raise InputError(
            "there is no run to resume; name a recipe with --config, as in --config=text"
        )
    fields = recipe_fields(spec) if isinstance(spec, str) else flatten(spec or earlier)
    complete(fields | own)  # Checks the types of the fields that name code.
    own |= plugin_fields(fields | own, overrides)
    if spec is None:
        return complete(fields | own)
    name = spec if isinstance(spec, str) else "this config"
    if earlier and recipe_member(name, "get_config"):  # A run may predate its recipe's dropout.
        fields["model.dropout"] = earlier.model.dropout
    config = complete(fields | own)
    if config.size:
        if config.size not in sizes.SIZES:
            raise InputError(f"size is {config.size!r}; choose from {', '.join(sizes.SIZES)}")
        if config.init:
            raise InputError("a model has the size of its `init`; leave out --config.size")
        fields |= sizes.settings(config.size)
        config = complete(fields | own)
    if origin := config.init or config.teacher:
        # A started run stores all that it inherited, so it can resume after its parent is deleted.
        orphaned = earlier and not location(origin).exists()  # Also true of a hub name.
        metadata = earlier_run if earlier_run and orphaned else read_metadata(origin)
        described, objective = metadata.config, objective_class(config)
        parent = flatten(described)
        if earlier:  # The parent's weights decided this, and they may contradict its config.
            parent["model.tied"] = earlier.model.tied
        if parent["data.kind"] != config.data.kind:
            raise InputError(
                f"{origin} was trained on {parent['data.kind']}; start it from that recipe, "
                f"and not from {name}"
            )
        inherited = [
            field for field in FIXED if not (config.size and field in sizes.settings(config.size))
        ]
        if adapt := recipe_member(name, "settings_for_parent"):
            fields |= adapt(config, described, None if objective.post_trains else objective.noise)
        if parent["data.path"] or not tasks.built_in_task(config).reads_files:
            inherited += [] if fields.get("data.path") or fields.get("data.source") else _DEFAULTS
            inherited += (
                []
                if config.data.path or config.data.source
                else [f"data.{field}" for field in _READING]
            )
        if config.data.own_answers:
            fields["data.chat"] = bool(metadata.tokenizer.chat_template)
        if config.drafter.layers:
            check_target(described, origin)
            fields["model.window"] = described.model.window or described.data.length
            inherited += [
                x for x in parent if x.startswith("drafter.") and described.drafter.layers
            ]
        if config.data.source:
            own.setdefault("data.path", "")
        if not config.model.block_size and objective.noise != "uniform":
            inherited.append("model.shift")
        if objective.post_trains:
            inherited += _KIND
            check_masked(origin, described)
        config = complete(fields | {field: parent[field] for field in inherited} | own)
    if earlier and not config.drafter.vocabulary:  # Training chose it from the data.
        config.drafter.vocabulary = earlier.drafter.vocabulary
    section = config.objective
    if rounds_of(config) and section.rounds and not section.round_steps:
        even = max(math.ceil(config.train.steps / len(section.rounds)), 1)
        section.round_steps = (earlier and earlier.objective.round_steps) or even
    return config
