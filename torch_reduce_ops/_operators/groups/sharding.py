"""The sharding rule of `segment_reduce` and `group_reduce` on DTensors.

The input is gathered along the dim that holds the groups, and so is the index or the offsets. Every other dim
stays sharded. The private scatter operators have no rule, so their inputs are replicated.
"""

from torch_reduce_ops._runtime.sharding import label_all_but_dim, register_labels

register_labels(label_all_but_dim, "segment_reduce", "group_reduce")
