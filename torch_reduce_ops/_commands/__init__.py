"""The commands of `python -m torch_reduce_ops`: a check of the installation, `run`, `audit` and `verify`."""
