"""The kinds of model, as variants of any recipe. Each keeps the recipe's size and budget.

`reflect` post-trains the model in `init` for reflective masking, and keeps its kind.
"""

from ml_collections import ConfigDict

VARIANTS = ("block", "encdec", "uniform", "gemma", "hybrid", "ar", "reflect")


def set_kind(config: ConfigDict, variant: str) -> None:
    model, objective = config.model, config.objective
    if variant in ("block", "encdec", "gemma", "hybrid"):
        model.block_size = 16
    if variant in ("encdec", "gemma"):
        model.decoder_layers = 1
    if variant in ("uniform", "gemma"):
        objective.name = config.sampler.name = "uniform"
        config.sampler.temperature = 1.0
    if variant == "gemma":  # DiffusionGemma's recipe.
        model.self_conditioning = True
        objective.update(uniform_loss="cross_entropy", next_token=True, min_t=1e-4)
        config.sampler.update(name="gemma", gemma={"temperature": 0.8})
    if variant == "hybrid":  # Nemotron-Labs-Diffusion's weights.
        objective.update(next_token=True, diffusion_weight=0.3)
    if variant == "ar":
        model.block_size = 1
        objective.update(name="ar", next_token=True)
        config.sampler.name = "ar"
    if variant == "reflect":
        objective.update(name="reflective", wrong_tokens="model")
        model.history = True
        config.optimizer.learning_rate = 0.002
        config.train.steps = 800
        config.sampler.name = "reflect"
