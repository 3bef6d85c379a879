"""`scaled_dot_product_attention`, and the private operator that computes its gradients.

`rules.py` defines the two operators, and `shapes.py` checks their calls. `plan.py` turns a call into an
`AttentionProblem` (`problem.py`), which `cpu.py`, `triton/` or `reference.py` then computes. docs/products.md
gives the steps that all of them follow.
"""
