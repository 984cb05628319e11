"""The interface of a sampling loop, and the program that chooses one for a model and a sampler."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar, cast, runtime_checkable

from jaxtyping import Array, Bool

from .blocks import Blockwise
from .calls import Canvas
from .causal import Causal
from .denoiser import Denoiser, EditingDenoiser, NextTokenDenoiser, abilities
from .denoising import Denoising, StaticBounds
from .editing import Editing
from .requests import Requests
from .results import Counters, FinalTokens, Frame, Result
from .sampler import Sampler
from .stops import Stops
from .streaming import Streaming


@runtime_checkable
class LoopState(Protocol):
    """The carry of a loop: a pytree with one entry for each row."""

    @property
    def counters(self) -> Counters: ...
    @property
    def requests(self) -> Requests: ...


State = TypeVar("State", bound=LoopState)


@runtime_checkable
class Loop(Protocol[State]):
    """A way of decoding. The scheduler calls `advance` until `counters.done` holds for a row."""

    def begin(self, canvas: Canvas, requests: Requests, /) -> State:
        """Returns the state of rows that have just been submitted."""

    def advance(self, state: State, /) -> State:
        """Decodes a step or a block of every row that is not done."""

    def finish(self, state: State, /) -> Result:
        """Returns the results."""

    def finalized(self, before: State, after: State, /) -> FinalTokens:
        """Returns the tokens that one `advance` made final, for streaming."""

    def frames(self, state: State, /) -> Iterator[Frame]:
        """Decodes to the end, and yields the rows after each step, for a trace."""


class Program(NamedTuple):
    """All that the rows of a job share. It is a `Loop`, which delegates to the one that fits."""

    denoiser: Denoiser
    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]  # Includes the mask.
    bounds: StaticBounds

    @classmethod
    def of(
        cls,
        denoiser: Denoiser,
        sampler: Sampler,
        stops: Stops,
        banned: Bool[Array, " V"],
        most_editable: int | None = None,
        whole: bool = False,
    ) -> "Program":
        """With `whole`, every step predicts the whole window, whatever the rules' `block_span`."""
        sampler.check(denoiser)
        whole |= sampler.approximate or bool({"blocks", "self_conditioning"} & abilities(denoiser))
        bounds = StaticBounds(most_editable, 0 if whole else sampler.block_slots)
        return cls(denoiser, sampler, stops, banned.at[denoiser.mask_id].set(True), bounds)

    def loop(self, requests: Requests) -> Loop:
        """Returns the loop for these rows, with the model wrapped by the rules that wrap it."""
        denoiser, sampler = self.denoiser, self.sampler
        for rule in sampler.overridden(requests.settings).rules:
            denoiser = rule.wrap(denoiser)
        parts = sampler, self.stops, self.banned
        if sampler.committer.loop == "causal":
            return Causal(cast(NextTokenDenoiser, denoiser), *parts)
        if sampler.committer.loop == "streaming":
            return Streaming(cast(NextTokenDenoiser, denoiser), *parts)
        if sampler.committer.loop == "editing":
            return Editing(cast(EditingDenoiser, denoiser), *parts)
        denoising = Denoising(denoiser, *parts, self.bounds)
        by_blocks = sampler.approximate or "blocks" in abilities(denoiser)
        return Blockwise(denoising) if by_blocks else denoising

    def begin(self, canvas: Canvas, requests: Requests) -> LoopState:
        return self.loop(requests).begin(canvas, requests)

    def advance(self, state: LoopState) -> LoopState:
        return self.loop(state.requests).advance(state)

    def finish(self, state: LoopState) -> Result:
        return self.loop(state.requests).finish(state)

    def finalized(self, before: LoopState, after: LoopState) -> FinalTokens:
        return self.loop(after.requests).finalized(before, after)

    def frames(self, state: LoopState) -> Iterator[Frame]:
        return self.loop(state.requests).frames(state)
