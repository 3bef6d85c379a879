"""The private operators behind torch's scatters, whose index may name a place more than once.

An *entry* is one element of the index, and its *place* is the position in the target that it names. The
entries of one place are a group. The work is in proportion to the entries, however large the target is.
"""
