"""`first_difference`, which finds the call at which two ways of running a program part.

The two runs make different calls on tensors of different shapes, so their results cannot be paired. Instead,
every row of every float result is hashed (rows.py). A result of the reference run *differs* if the other run
never produced one of its rows. Some results differ only by their layout, such as attention's scores before
the mask. So the search (search.py) keeps those whose difference lasts until the end.

    rows.py       hashes the rows of a tensor, leaving padding out
    recording.py  runs a callable, and lists its calls with their hashes
    search.py     picks the call to blame
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .recording import record
from .search import find_culprit


@dataclass(frozen=True, repr=False)
class Difference:
    """The first call whose results differ although its inputs agree. It prints as a short explanation."""

    operator: str
    """The operator's name, such as "aten::addmm"."""
    module: str
    """The path of the innermost module that was running, such as "layers.1.mlp", or "" if there was none."""
    location: str
    """The "file:line" of the call, outside torch and this package."""
    explanation: str

    def __repr__(self) -> str:
        rows = {"operator": self.operator, "module": self.module or "(none)", "location": self.location}
        return "\n".join(
            ["The runs first differ at:", *(f"  {key:<8}  {rows[key]}" for key in rows), self.explanation]
        )


def first_difference(reference: Callable[[], object], other: Callable[[], object]) -> Difference | None:
    """Runs two callables, and finds the first call whose results differ although its inputs agree.

    Each is run once, in eager mode and on the calling thread. It works inside `invariant` and outside.

    Args:
        reference: A function of no arguments, which runs the smaller computation, such as one sequence alone.
            It should return the float tensors that matter. If it returns none, all its final results count.
        other: A function that computes the same, perhaps in a batch, padded, packed or in steps.

    Returns:
        None if `other` reproduces the reference's results. Otherwise an object whose `operator`, `module` and
        `location` are strings that name the call, and which prints as a short explanation.

    Example:
        >>> x = torch.randn(4, 8)
        >>> def center(x):
        ...     return x.relu() - x.mean(0)
        >>> redux.first_difference(lambda: center(x[:2]), lambda: center(x)).operator
        'aten::mean'
    """
    for name, function in ("reference", reference), ("other", other):
        if not callable(function):
            raise TypeError(
                f"first_difference: {name} must be a function such as `lambda: model(x)`, "
                f"but got {type(function).__name__}"
            )
    culprit = find_culprit(record("reference", reference), record("other", other))
    if culprit is None:
        return None
    call, explanation = culprit
    return Difference(*call.site, explanation)
