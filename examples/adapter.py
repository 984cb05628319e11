from flax import linen, struct
from jaxtyping import Array, Float, PyTree

from mdlm.sampling import Query


class Adapter(struct.PyTreeNode):
    params: PyTree
    model: linen.Module = struct.field(pytree_node=False)
    mask_id: int = struct.field(pytree_node=False)
    abilities = frozenset({"embeddings", "shadows"})

    @property
    def table(self) -> Float[Array, "V D"]:
        return self.params["params"]["embed"]["embedding"]

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        x = self.table[query.tokens] if query.embeddings is None else query.embeddings
        mask = query.attention_mask()[:, None]  # The same for every head.
        return self.model.bind(self.params)(x, query.positions, mask)[:, -last:]
