"""`distributed.accumulate`, which sums microbatches' gradients with the same bits on any number of ranks.

accumulate.py runs the loop. replicated.py sums the gradients of a plain or DDP model, and sharded.py those of
a model under FSDP2. Both keep their running sums in an `OpenTree` (open_tree.py), which always adds the
microbatches as the same binary tree.
"""
