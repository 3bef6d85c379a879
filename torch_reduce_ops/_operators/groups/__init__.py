"""`segment_reduce` and `group_reduce`."""
