"""One loss a file."""

from typing import Any, Protocol, runtime_checkable

from jaxtyping import Array, Float, PRNGKeyArray

from mdlm.data.rows import Batch
from mdlm.sampling import Denoiser


@runtime_checkable
class Objective(Protocol):
    """What the training step needs of a loss."""

    @property
    def needs_frozen(self) -> bool:
        """Whether `corrupt` is given a copy of the model as training found it."""

    def corrupt(self, key: PRNGKeyArray, batch: Batch, frozen: Any = None) -> Any:
        """Draws all randomness for the whole batch. Every leaf has the batch's leading axis."""

    def loss(self, model: Denoiser, noised: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """A sum and a count for some of those rows. The step adds them up and divides once."""
