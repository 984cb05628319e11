"""Sudoku recipe that trains on solved grids only. `sudoku:4x4` uses the small puzzle.

`sudoku:long` trains four times as long. `:reflect`, `:distill`, `:trajectory` and `:grpo`
post-train the model in `init`.
"""

import math

from ml_collections import ConfigDict

from mdlm.configs import base

VARIANTS = ("4x4", "long", "reflect", "distill", "trajectory", "grpo")


def _position_features(cells: int) -> tuple[tuple[int, int, int], ...]:
    """Returns, for each cell, the ids of the learned vectors for its row, column and box."""
    side = math.isqrt(cells)
    box = math.isqrt(side)
    places = (divmod(cell, side) for cell in range(cells))
    return tuple((r, side + c, 2 * side + r // box * box + c // box) for r, c in places)


def get_config(variant: str = "") -> ConfigDict:
    cells = 16 if variant == "4x4" else 81
    config = base.get_config()
    config.data.update(kind="sudoku", length=cells, grids=50_000)
    config.model.update(width=64, layers=8, heads=4, mlp_width=128, unroll=True)
    config.model.position_features = _position_features(cells)
    # Nearly full grids teach nothing, and nearly empty ones leave nothing to deduce.
    config.objective.update(min_t=0.2, max_t=0.7, weighted=False)
    config.optimizer.update(learning_rate=0.004, cooldown=0.8)
    config.train.update(steps=2800, batch_size=16, validate_every=700, checkpoint_every=700)
    # These were tuned on validation grids. LESS's published thresholds solve far fewer.
    config.sampler.update(name="less", less={"threshold": 0.997, "patience": 0, "max_drift": 0.6})
    if variant != "reflect":
        config.sampler.asrd = {"verify_threshold": 0.99, "anchor_after": 2, "withhold": True}
    if variant == "4x4":
        config.data.grids = 5000
        config.train.steps = 700
        config.model.layers = 4
    if variant == "long":
        config.data.grids = 200_000
        config.sampler.less.update(threshold=0.99, max_drift=0.7)
        config.train.update(steps=12_000, validate_every=3000, checkpoint_every=3000)
    if variant == "reflect":
        config.objective.update(name="reflective", generation=0.4)
        config.model.history = True
        config.data.grids = 120_000
        config.optimizer.learning_rate = 0.003
        config.train.update(steps=7500, validate_every=2500, checkpoint_every=2500)
        config.sampler.update(name="reflect", reflect={"reveals": 1, "last_odds": 0.02})
    if variant in ("distill", "trajectory", "grpo"):
        config.task.scorer = "sudoku"
        config.optimizer.update(learning_rate=0.002, warmup_steps=10, cooldown=0.5)
        config.train.update(validation_rows=256, log_every=20)
    if variant == "distill":
        config.objective.update(name="progressive", divergence="forward")
        config.objective.update(rounds=(8, *[4] * 8), teacher_steps=0)
        config.rollout.update(sampler="tiebreak", steps=14, temperature=0.0)
        config.rollout.update(updates=4, only_right=True)
        config.optimizer.update(learning_rate=0.003, cooldown=0.9)
        config.train.update(steps=1350, validate_every=150, checkpoint_every=150)
        config.sampler.name = "confidence"
    if variant == "trajectory":
        config.objective.update(name="trajectory", span=16, certainty=1.0, data_weight=0.1)
        config.rollout.update(updates=4, steps=12, temperature=0.5, only_right=True)
        config.train.update(steps=300, validate_every=100, checkpoint_every=100)
        config.sampler.name = "threshold"
    if variant == "grpo":
        # Masking clues would change the puzzle.
        config.objective.update(name="grpo", prompt_mask=0.0)
        config.rollout.update(updates=2, steps=8)
        config.optimizer.learning_rate = 0.0003
        config.train.update(steps=400, validate_every=40, checkpoint_every=100)
        config.sampler.update(name="confidence", confidence={"steps": 8})
    return config
