"""The private operators behind torch's scatters, whose index may name a position more than once.

A scatter combines *values* into a *target* along one dim. An *entry* is one element of the index, and its
*destination* is the position along that dim of the target that it names. The entries of one destination are a
group. The work is in proportion to the entries, however large the target is.

The other dims are of two sorts. Each of the *lines* has an index of its own. The *slices* share theirs, as
the columns do when whole rows are added to a table.
"""
