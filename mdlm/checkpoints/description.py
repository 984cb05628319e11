"""The facts about a trained model that inference needs, which keep it from reading the config."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from ml_collections import ConfigDict

from mdlm.data.tokenizers import Tokenizer
from mdlm.sampling import Denoiser
from mdlm.tasks import Task, built_in_task


class Description(NamedTuple):
    tokenizer: Tokenizer
    task: Task
    sampler: dict[str, Any]  # The default sampler's `name`, and the settings of all samplers.
    length: int  # The tokens in a training row, or in the attention window if that is longer.
    answer_length: int  # How many tokens to generate by default.
    block_size: int
    slides: bool  # Whether a row may exceed `length`, since attention covers a sliding window.
    opening: tuple[int, ...]  # The token that began every training row, if there was one.

    @classmethod
    def of(cls, config: ConfigDict, tokenizer: Tokenizer) -> "Description":
        model, data = config.model, config.data
        return cls(
            tokenizer=tokenizer,
            task=built_in_task(config),
            sampler=config.sampler.to_dict(),
            length=max(data.length, model.window),
            answer_length=data.answer_length or data.length,
            block_size=model.block_size,
            slides=model.block_size > 0
            and not (model.position_features or model.learned_positions),
            opening=(tokenizer.roles.opening,) * (data.packing == "mdlm"),
        )


@runtime_checkable
class Model(Protocol):
    """What inference needs of a `LanguageModel`."""

    @property
    def denoiser(self) -> Denoiser: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def description(self) -> Description: ...
    @property
    def origin(self) -> dict[str, Any]: ...
    @property
    def auto(self) -> dict[str, Any] | None: ...
