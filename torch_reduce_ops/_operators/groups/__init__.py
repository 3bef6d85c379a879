"""The kind `groups`: `segment_reduce`, `group_reduce`, and the scatters, which reduce groups too.

A *group* is a set of positions along one dim. It is reduced in the fixed order, as if it stood alone.
`segment_reduce` is given each group as a range between two *offsets*. `group_reduce` is given an *index*,
which names the group of each position. A stable sort turns an index into offsets and an *order*, so that
group `g` has the positions `order[offsets[g]:offsets[g + 1]]`.
"""
