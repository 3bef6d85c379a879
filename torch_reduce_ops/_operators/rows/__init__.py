"""The row operators: softmaxes, cross-entropy, variances and norms. docs/rows.md gives their formulas.

A row is a set of elements that are reduced together, such as one sample's logits. Each of these operators
takes a few sums over each row, and uses them to compute one number or a new row.

`functions.py` has the public functions. `softmaxes.py`, `statistics.py`, `losses.py` and `norms.py` define
the operators' schemas, checks and derivatives. `plan.py` turns any of their calls into a problem
(`problem.py`), which describes the work for a backend's kernels.
"""
