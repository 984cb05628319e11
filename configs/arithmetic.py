"""Recipe for multi-step sums with worked solutions. Its variants are in `kinds.py`."""

from ml_collections import ConfigDict

from mdlm.configs import base, kinds

VARIANTS = kinds.VARIANTS


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.data.update(kind="arithmetic", length=64, problems=50_000)
    config.model.update(width=96, layers=4, heads=6, mlp_width=192, unroll=True)
    config.optimizer.learning_rate = 0.004
    config.train.update(steps=2000, batch_size=16, validate_every=1000, checkpoint_every=1000)
    config.sampler.update(name="confidence", stop_last=True)
    kinds.set_kind(config, variant)
    # Speculative drafts start from a fully masked block, so train on high noise levels.
    if variant == "hybrid":
        config.objective.update(min_t=0.6, diffusion_weight=1.0)
        config.sampler.name = "speculative"
    if variant in ("distill", "trajectory", "grpo"):
        config.task.scorer = "exact"
    if variant == "distill":
        config.objective.update(rounds=(32, 16, 8), teacher_steps=2, divergence="forward")
        config.rollout.updates = 8
        config.train.update(steps=150, log_every=10, validate_every=50, checkpoint_every=50)
    return config
