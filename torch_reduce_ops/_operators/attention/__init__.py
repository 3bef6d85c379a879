"""`scaled_dot_product_attention`, and the private operator that computes its gradients.

`rules.py` defines the two operators, and `shapes.py` checks their calls. `plan.py` turns a call into an
`AttentionProblem` (`problem.py`), which describes its sizes and strides. One of the backends `cpu.py`,
`triton/` and `reference.py` then computes it. docs/products.md gives the steps that all of them follow.
"""
