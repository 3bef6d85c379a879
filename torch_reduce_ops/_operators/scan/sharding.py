"""On DTensors, `cumsum` gathers the dim that it scans, and leaves every other dim sharded."""

from torch_reduce_ops._runtime.sharding import label_all_but_dim, register_labels

register_labels(label_all_but_dim, "cumsum")
