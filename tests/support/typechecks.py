"""The checker that jaxtyping puts on every function of `mdlm` while the tests run."""

from beartype import BeartypeConf, beartype

_check = beartype(conf=BeartypeConf(is_pep484_tower=True))  # An int will do for a float.


def check(function):
    # Settings check their own fields, with messages that are tested.
    return function if function.__name__ == "__init__" else _check(function)
