"""Which slots attend to which. A pattern is a description, and makes a mask when asked."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Int

from mdlm.sampling.denoiser import Query


class Pattern(NamedTuple):
    """Without blocks, a slot sees everything. With them it sees `window` positions at most.

    A noisy slot sees its own block, and the cache strictly before that. A clean one sees all up to
    the end of its block. Token-causal attention is the clean pattern with blocks of 1.
    """

    query: Query
    block_size: int
    window: int
    clean: bool
    reach: Int[Array, ""] | None = None  # A local layer sees no further to either side.

    def own(self) -> Bool[Array, "B #L L"]:
        """Over the query's slots."""
        mask = self._near(self.query.attention_mask(), self.query.positions)
        if not self.block_size:
            return mask
        end = self._block_end()
        span = self.window if self.clean else self.block_size
        return mask & _within(self.query.positions, end - span, end)

    def cached(self) -> Bool[Array, "B #L S"]:
        """Over the cache's slots."""
        assert self.query.cache is not None
        positions = self.query.cache.positions
        mask = self._near(positions[:, None] >= 0, positions)
        if not self.block_size:
            return mask
        end = self._block_end()
        start = self.query.positions[:, :1] if self.clean else end - self.block_size
        return mask & _within(positions, end - self.window, start)

    def _near(self, mask: Bool[Array, "B #L S"], keys: Int[Array, "B S"]) -> Bool[Array, "B #L S"]:
        query = self.query
        if self.reach is not None:
            mask &= _within(keys, query.positions - self.reach, query.positions + self.reach + 1)
        if query.lookahead is not None:
            mask &= keys[:, None] <= (query.positions + query.lookahead)[..., None]
        if query.documents is not None:
            mask &= query.documents[:, None] == query.documents[..., None]
        return mask

    def _block_end(self) -> Int[Array, "B L"]:
        positions = self.query.positions
        return positions - (positions - positions[:, :1]) % self.block_size + self.block_size


def _within(
    keys: Int[Array, "B S"], start: Int[Array, "B L"], end: Int[Array, "B #L"]
) -> Bool[Array, "B L S"]:
    return (keys[:, None] >= start[..., None]) & (keys[:, None] < end[..., None])
