"""Model size presets for `--config.size`. 1b, 8b and 70b have Llama 3's shapes."""

from typing import Any

_FIELDS = "width", "layers", "heads", "kv_heads", "mlp_width"
SIZES = {
    "tiny": (128, 4, 4, 4, 256),
    "30m": (512, 8, 8, 8, 1536),
    "100m": (768, 12, 12, 12, 2048),
    "400m": (1024, 24, 16, 16, 4096),
    "1b": (2048, 16, 32, 8, 8192),
    "8b": (4096, 32, 32, 8, 14336),
    "70b": (8192, 80, 64, 8, 28672),
}


def settings(size: str) -> dict[str, Any]:
    width = SIZES[size][0]
    fields: dict[str, Any] = {f"model.{k}": v for k, v in zip(_FIELDS, SIZES[size], strict=True)}
    fields["model.gated"] = True
    if size != "tiny":  # Muon would have to gather each sharded matrix.
        fields |= {"model.unroll": False, "optimizer.name": "adamw"}
        fields |= {"optimizer.learning_rate": min(6e-4, 1.2288 / width)}
    return fields | memory_settings(width)


def memory_settings(width: int, adapters: bool = False) -> dict[str, Any]:
    """Returns memory-saving settings for a preset or `init` of about 1B parameters or more."""
    if width < SIZES["1b"][0]:
        return {}
    return {"model.remat": True, "model.unroll": False} | ({} if adapters else {"mesh.fsdp": 0})
