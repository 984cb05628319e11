"""The settings of the transformer."""

import dataclasses
import os
from typing import Any

import jax
from jax.sharding import Mesh

from mdlm.core.cpu import multiplies_bfloat16
from mdlm.core.errors import InputError
from mdlm.core.sizes import DTYPES

NARROW = 128  # Up to this width, a pass on a CPU is too quick for storage or precision to matter.
BIASES = ("qkv", "output", "mlp", "norm", "head")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """The config's `drafter` section (see `configs/base.py`)."""

    layers: int
    slots: int
    shift: bool
    features: tuple[int, ...]
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    rope_base: float
    markov_rank: int
    vocab_size: int
    vocabulary: tuple[int, ...]
    lookup: bool
    feature_input: bool
    window: int  # The training length. The drafter attends no further back.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The config's `model` section (see `configs/base.py`), plus values derived from the rest."""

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
    attention: str = ""  # Forces one of `attention.paths` at any length. Empty chooses by size.
    logits_at_once: int = 2**28  # The most logits per device in a loss. 0 is no limit.
    dropout: float = 0.0
    head_width: int = 0
    norm: str = "rms"
    norm_eps: float = 1e-6
    activation: str = "silu"
    gated: bool = True
    biases: tuple[str, ...] = ()
    tied: bool = False
    qk_norm: bool = False
    embedding_norm: bool = False
    head_mlp: bool = False
    rope_scaling: tuple[float, ...] = ()
    learned_positions: int = 0
    local_reach: int = 0
    local_rope_base: float = 10_000.0
    global_every: int = 1
    shift: bool = False
    lora_rank: int = 0
    lora_alpha: float = 16.0
    history: bool = False
    history_decay: float = 0.8
    history_rotation: bool = True
    block_size: int = 0
    decoder_layers: int = 0
    separate_decoder: bool = False
    self_conditioning: bool = False
    reordering: bool = False
    window: int = 0  # A block model attends no further back.
    drafter: DrafterConfig | None = None
    noise: str = "mask"  # The objective determines this and the abilities in `trained`.
    trained: frozenset[str] = frozenset()
    mesh: Mesh | None = None  # None is one device.
    chip: Any = None  # In a dry run, a compile-only device to use in place of this machine's.

    def on(self, mesh: Mesh | None) -> "ModelConfig":
        first = mesh.devices.flat[0] if mesh else None
        chip = first if first and is_compile_only(first) else None
        return dataclasses.replace(self, mesh=mesh if mesh and mesh.size > 1 else None, chip=chip)

    @property
    def device(self) -> Any:
        """A device of the kind that the model is compiled for."""
        return self.chip or jax.local_devices()[0]

    @property
    def precision(self) -> str:
        """The dtype of the inputs of matrix products."""
        return compute_dtype(self.dtype, self.width)

    @property
    def activation_dtype(self) -> str:
        """The dtype of all else. A CPU has no other bfloat16 arithmetic, and would convert."""
        return "float32" if self.device.platform == "cpu" else self.precision

    @property
    def base_dtype(self) -> str:
        """The dtype of the weights that do not train. A drafter's target is not rounded further."""
        return self.activation_dtype if self.drafter else "bfloat16"

    @property
    def on_one_cpu(self) -> bool:
        return self.device.platform == "cpu" and not self.mesh

    @property
    def native_kernels(self) -> bool:
        """Whether the C++ kernels are worth trying, for weights that are stored for sampling."""
        return self.on_one_cpu and self.width > NARROW

    @property
    def residual_gain(self) -> float:
        """The initial scale of a layer's outputs, which keeps their sum alike at any depth."""
        return (2 * self.layers) ** -0.5

    @property
    def causal(self) -> bool:
        return "next_token" in self.trained


# The fields that define the architecture of the weights, whichever model type uses them.
ARCHITECTURE = (
    *("width", "layers", "heads", "kv_heads", "head_width", "mlp_width", "norm", "norm_eps"),
    *("activation", "gated", "biases", "tied", "qk_norm", "embedding_norm", "head_mlp"),
    *("rope_base", "rope_scaling", "learned_positions", "position_features"),
    *("local_reach", "local_rope_base", "global_every"),
)


def is_compile_only(device: Any) -> bool:
    """Returns whether `device` is a compile-only stand-in for a chip that this machine lacks."""
    return device.platform != jax.default_backend()


def compute_dtype(dtype: str, width: int) -> str:
    """Resolves `auto` for a model of this width. `MDLM_DTYPE` sets what it means on a CPU."""
    if dtype != "auto":
        return dtype
    if jax.default_backend() != "cpu":
        return "bfloat16"
    if (dtype := os.environ.get("MDLM_DTYPE") or "auto") not in DTYPES:
        raise InputError(f"MDLM_DTYPE is {dtype!r}; set it to one of {', '.join(DTYPES)}")
    # The hosts of one job may have different CPUs, and must not choose differently.
    fast = width > NARROW and multiplies_bfloat16() and jax.process_count() == 1
    return dtype.replace("auto", "bfloat16" if fast else "float32")


def describe_precision(precision: str, quantize: str | None = None) -> str:
    """Names the arithmetic for a message, and says if this CPU lacks the instructions for it."""
    lacks = jax.default_backend() == "cpu" and not multiplies_bfloat16()
    if precision == "bfloat16" and lacks and not quantize:
        return "bfloat16, which this CPU emulates (--dtype=float32 may be faster)"
    return quantize or precision
