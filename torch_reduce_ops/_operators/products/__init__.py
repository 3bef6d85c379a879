"""Matrix products: `matmul`, `linear`, and the private operators that stand in for torch's other products.

`rules.py`, `torch_forms.py` and `grouped.py` define the operators. Each turns a call into a `Product`
(`problem.py`), which `cpu.py`, `triton/` or `reference.py` then computes. docs/products.md gives the order of
the additions.
"""
