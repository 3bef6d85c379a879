from torch_reduce_ops._core.subtrees import split as split  # LEGACY
