"""One loss a file."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mdlm.sampling import Denoiser

DISTILLATIONS = ("progressive", "trajectory")
POST_TRAINING = (*DISTILLATIONS, "grpo")  # They teach a trained model to decode better.


class Context(NamedTuple):
    """What an objective may consult as it makes its examples. No gradient reaches any of it."""

    frozen: Any = None  # The teacher, or the model that training started from.
    before: Any = None  # The model as the step found it.
    step: Int[ArrayLike, ""] = 1
    update: Int[ArrayLike, ""] = 0  # Which of the step's updates this is.


class Shared(NamedTuple):
    """Marks a part of the examples that has no batch axis, such as the teacher that scores them."""

    value: Any


@runtime_checkable
class Objective(Protocol):
    """What the training step needs of a loss."""

    @property
    def needs_frozen(self) -> bool:
        """Whether `corrupt` reads `context.frozen`."""

    def corrupt(self, key: PRNGKeyArray, batch: Any, context: Context = ...) -> Any:
        """Draws all randomness for the whole batch.

        Every leaf has the batch's leading axis, unless it is inside a `Shared`.
        """

    def loss(self, model: Denoiser, noised: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """A sum and a count for some of those rows. The step adds them up and divides once."""
