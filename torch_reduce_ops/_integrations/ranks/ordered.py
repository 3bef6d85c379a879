from torch_reduce_ops._operators.across_ranks import subtree_totals as subtree_totals  # LEGACY
