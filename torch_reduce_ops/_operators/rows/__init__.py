"""The row operators: softmaxes, cross-entropy, variances and norms. docs/rows.md gives their formulas.

A row is a set of elements that are reduced together, such as one sample's logits. Each of these operators
takes a few sums over each row, and uses them for one number or for a new row.

`functions.py` has the public functions. `softmaxes.py`, `statistics.py`, `losses.py` and `norms.py` have the
operators' rules. `plan.py` turns any of their calls into the problem of `problem.py`, which a backend solves.
"""
