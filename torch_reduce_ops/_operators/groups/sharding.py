"""On DTensors, a reduction over groups gathers the dim that holds the groups, and its index or offsets.

Every other dim stays sharded. The private scatters have no rule, so their inputs are replicated.
"""

from torch_reduce_ops._runtime.sharding import label_all_but_dim, register_labels

register_labels(label_all_but_dim, "segment_reduce", "group_reduce")
