"""Matrix products: `matmul`, `linear`, and the private operators that stand in for torch's other products.

`rules.py`, `torch_forms.py` and `grouped.py` define the operators. Each turns a call into a `Product`
(`problem.py`), which describes its sizes and strides. One of the backends `cublaslt/`, `triton/`,
`cpu.py` and `reference.py` then computes that product. docs/products.md gives the order of the additions.
"""
