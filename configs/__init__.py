"""Training recipes, as ml-collections files, and the parts that they share."""

import pkgutil


def recipe_names() -> list[str]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return [x for x in names if x not in ("base", "kinds", "papers", "pretrained", "sizes")]
