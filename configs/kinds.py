"""Model kinds, as variants that any recipe can use. Each keeps the recipe's size and budget.

`reflect`, `distill`, `trajectory` and `grpo` post-train the model in `init`, and keep its kind.
"""

from ml_collections import ConfigDict

VARIANTS: tuple[str, ...] = ("block", "encdec", "uniform", "gemma", "hybrid", "ar")
VARIANTS += ("reflect", "distill", "trajectory", "grpo")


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
    if variant == "hybrid":  # Nemotron-Labs-Diffusion's loss weights.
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
    if variant in ("distill", "trajectory", "grpo"):
        config.optimizer.update(learning_rate=0.001, warmup_steps=10)
    if variant == "distill":
        objective.update(name="progressive", rounds=(64, 32, 32, 32, 32), teacher_steps=4)
        config.optimizer.learning_rate = 0.0006
        config.train.update(
            steps=1250, validate_every=250, checkpoint_every=250, validation_rows=32
        )
    if variant == "trajectory":
        objective.update(name="trajectory", certainty=1.0, data_weight=0.1)
        config.rollout.update(updates=16, steps=64, temperature=0.5)
        config.train.update(steps=60, log_every=5, validate_every=20, checkpoint_every=20)
        config.sampler.name = "threshold"
    if variant == "grpo":
        objective.name = "grpo"
        config.rollout.update(updates=2, steps=16)
        config.optimizer.learning_rate = 0.0003
        config.train.update(steps=300, batch_size=4, log_every=10)
        config.train.update(validate_every=50, checkpoint_every=50)
