"""What the modules below `LanguageModel` need from a loaded model."""

from typing import Protocol, runtime_checkable

from ml_collections import ConfigDict

from mdlm.data.tokenizers import Tokenizer
from mdlm.sampling import Denoiser


@runtime_checkable
class Model(Protocol):
    """A denoiser with its tokenizer and config."""

    @property
    def denoiser(self) -> Denoiser: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def config(self) -> ConfigDict: ...
