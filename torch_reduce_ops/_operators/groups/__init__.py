"""Reductions over groups: `segment_reduce`, `group_reduce`, and the scatters, which reduce groups too.

A *group* is a set of positions along one dim. It is reduced as if it stood alone, in the package's fixed
order: neighbours first, then neighbouring pairs, and so on (docs/order.md).

`segment_reduce` is given each group as a range between two *offsets*. `group_reduce` is given an *index*,
which names the group of each position. A stable sort turns an index into offsets and an *order*, so that
group `g` has the positions `order[offsets[g]:offsets[g + 1]]`. For three groups, the index [2, 0, 2, 0] gives
the offsets [0, 2, 2, 4] and the order [1, 3, 0, 2].
"""
