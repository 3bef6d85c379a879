"""The commands of `python -m torch_reduce_ops`: a check (check.py), `run` and `audit` (scripts.py)."""
