"""The private operators behind torch's scatters, whose index may name a position more than once.

A scatter combines *values* into a *target* along one dim. An *entry* is one element of the index, and its
*destination* is the position that it names along that dim of the target. The entries of one destination are a
group. The work is in proportion to the entries, however large the target is.

The other dims are of two sorts. *Lines* each have their own entries, and *slices* share the same ones:

    call                                  index    values   lines   entries per line   slices
    target.scatter_add(1, index, values)  (3, 5)   (3, 5)   3       5                  1
    target.index_add(0, index, values)    (5,)     (5, 8)   1       5                  8
"""
