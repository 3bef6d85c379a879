"""The commands of `python -m torch_reduce_ops`."""
