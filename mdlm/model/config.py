"""The settings of the transformer."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The `model` section that `configs/base.py` explains, and what the rest of a run implies."""

    vocab_size: int
    mask_id: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    rope_base: float
    position_features: tuple[tuple[int, ...], ...]
    dtype: str
    remat: bool
    unroll: bool
    history: bool = False
    history_decay: float = 0.8
    history_rotation: bool = True
    block_size: int = 0
    decoder_layers: int = 0
    separate_decoder: bool = False
    self_conditioning: bool = False
    window: int = 0  # The training length. A block model attends no further back.
    noise: str = "mask"  # This and the abilities below follow from the objective.
    trained: frozenset[str] = frozenset()

    @property
    def causal(self) -> bool:
        return "next_token" in self.trained


def compute_dtype(dtype: str) -> str:
    if dtype != "auto":
        return dtype
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"
