"""`segment_reduce`, `group_reduce`, and the scatters, which reduce groups too."""
