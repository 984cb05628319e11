"""Sudoku, learnt from finished grids alone. `sudoku:4x4` is the small puzzle."""

from ml_collections import ConfigDict

from mdlm.configs import base
from mdlm.data.sudoku import units

VARIANTS = ("4x4",)


def get_config(variant: str = "") -> ConfigDict:
    cells = 16 if variant == "4x4" else 81
    config = base.get_config()
    config.data.update(kind="sudoku", length=cells)
    config.model.update(width=96, layers=4, heads=4, mlp_width=192, unroll=True)
    config.model.position_features = tuple(map(tuple, units(cells).tolist()))  # Row, column, box.
    config.objective.max_t = 0.7
    config.train.update(steps=1500, batch_size=32)
    config.sampler.update(name="less")
    if variant == "4x4":
        config.data.grids = 5000
        config.train.steps = 400
    return config
