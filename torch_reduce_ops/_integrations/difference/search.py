"""Picks the call to blame, from the recordings of two runs.

A call of the reference run *differs* if its result has a row that the other run never produced. Its
difference *lasts* if a chain of differing calls leads from it to a final result. The first such call is to
blame, unless the other run had changed that call's input by a call of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from .recording import Call, Recording, Site

_CHANGED_ON_THE_WAY = "The other run changes a value here that the reference passes on as it is."


class _Hashes:
    """The hashes of all the rows that some calls have produced."""

    def __init__(self, calls: Iterable[Call]) -> None:
        # The last entry is a bound for the search.
        hashes = [rows.hashes for call in calls for rows in call.rows]
        self._sorted = torch.cat([*hashes, torch.tensor([2**63 - 1], device="cpu")]).sort().values

    def holds(self, hashes: Tensor) -> Tensor:
        return self._sorted[torch.searchsorted(self._sorted, hashes)] == hashes

    def has_result_of(self, call: Call) -> bool:
        return any(self.holds(rows.hashes).all() for rows in call.rows)


def _ancestors(calls: Iterable[Call], among: set[Call]) -> set[Call]:
    """Returns those of the calls that are in `among`, and all that lead to them through calls in it."""
    found: set[Call] = set()
    pending = list(calls)
    while pending:
        if (call := pending.pop()) in among and call not in found:
            found.add(call)
            pending += call.sources
    return found


def _lasting_differences(reference: Recording, produced: _Hashes) -> list[Call]:
    """Returns the calls whose difference lasts, in their order."""
    differing = {call for call in (*reference.calls, *reference.returned) if not produced.has_result_of(call)}
    used = {source for call in reference.calls for source in call.sources}
    final = reference.returned or [call for call in reference.calls if call not in used]
    # Suppose that a call neither reduces nor rounds its input, and its result agrees. Then the input differed
    # only in its layout, as attention's scores do before the mask is added.
    for call in set(reference.calls) - differing:
        for source in call.sources:
            if call.dtype == source.dtype and call.shape.numel() >= source.shape.numel():
                differing.discard(source)
    lasting = _ancestors(final, differing)
    return [call for call in reference.calls if call in lasting]


def _is_comparable(call: Call, counterparts: list[Call]) -> bool:
    """Whether the other run's results at this call's site, if there are any, have rows of its lengths."""
    if not counterparts:
        return True
    lengths = torch.cat([rows.lengths for counterpart in counterparts for rows in counterpart.rows])
    return bool(torch.isin(call.rows[0].lengths, lengths).all())


def _extra_call(call: Call, counterparts: list[Call], other: Recording) -> Call | None:
    """Returns the other run's call that changed one of this call's inputs on its way here, if any did."""
    inputs = [source for counterpart in counterparts for source in counterpart.sources]
    received = _Hashes(inputs)
    for source in call.sources if inputs else ():
        if received.has_result_of(source):
            continue
        wanted = _Hashes([source])
        holders = {each for each in other.calls if wanted.holds(each.rows[0].hashes).any()}
        changed = _ancestors(inputs, set(other.calls) - holders)
        for each in other.calls:
            if each in changed and holders.intersection(each.sources):
                return each
    return None


def _extra_final_call(reference: Recording, other: Recording) -> Call | None:
    """Returns the other run's call that changed a result which it had reproduced, before returning it."""
    returned = _Hashes(other.returned)
    for result in reference.returned:
        counterparts = [each for each in other.returned if each.shape[-1:] == result.shape[-1:]]
        is_whole = any(each.shape == result.shape for each in counterparts)
        # The other run may return only some of the rows, such as those that it has decoded.
        is_returned = returned.holds(result.rows[0].hashes)
        is_changed = not (is_returned.all() if is_whole else is_returned.any())
        if is_changed and (extra := _extra_call(result, counterparts, other)):
            return extra
    return None


def find_culprit(reference: Recording, other: Recording) -> tuple[Call, str] | None:
    """Returns the call to blame and an explanation, or None if the runs agree."""
    produced = _Hashes([*other.calls, *other.returned])
    lasting = _lasting_differences(reference, produced)
    by_site: dict[Site, list[Call]] = defaultdict(list)
    for call in other.calls:
        by_site[call.site].append(call)
    if not lasting:
        extra = _extra_final_call(reference, other)
        return None if extra is None else (extra, _CHANGED_ON_THE_WAY)
    # An earlier result may differ only in the length of its rows, as a bias for each pair of positions does.
    # So a call whose rows have lengths that the other run has too is the likelier cause.
    call = next((call for call in lasting if _is_comparable(call, by_site[call.site])), lasting[0])
    if not set(lasting).intersection(call.sources) and (
        extra := _extra_call(call, by_site[call.site], other)
    ):
        return extra, _CHANGED_ON_THE_WAY
    missing = int((~produced.holds(call.rows[0].hashes)).sum())
    finding = f"Its result has the shape {list(call.shape)}, and the other run lacks {missing} of its rows."
    if by_site[call.site]:
        return call, f"{finding}\nIts float inputs agree. If it reads integers or a mask too, compare those."
    return call, f"{finding}\nThat run does not make this call, so it computes them in another way."
