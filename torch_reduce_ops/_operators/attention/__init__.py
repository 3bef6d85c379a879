"""Attention over padded, packed and paged sequences, with its gradients.

`functions.py` has the two public functions. Each calls a private operator of `rules.py`, which also returns
the statistics that the backward pass needs. `shapes.py` checks a call, and `plan.py` turns it into an
`AttentionProblem` (`problem.py`). One of the backends `cpu.py`, `triton/` and `reference.py` then computes
it. docs/attention.md gives the steps that all of them follow.
"""
