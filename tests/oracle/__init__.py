"""The promised results, computed with NumPy and no code of the package. Each kind has a module."""

import importlib
import pkgutil

_KINDS = [importlib.import_module(f".{each.name}", __name__) for each in pkgutil.iter_modules(__path__)]
_BY_OP = {op: function for kind in _KINDS for op, function in getattr(kind, "EXPECTED", {}).items()}
GRADIENTS = {op: function for kind in _KINDS for op, function in getattr(kind, "GRADIENTS", {}).items()}
"""Each takes the result's gradient, then the operator's arguments."""


def expected(op, *args, **kwargs):
    """Takes the operator's arguments."""
    return _BY_OP[op](*args, **kwargs)
