"""Linear attention: `gated_delta_rule`, which runs a recurrence over the tokens with a matrix as its state.

`rules.py` defines the operators, and `derivatives.py` composes the gradients from further passes over the
tokens. Every pass is one `Recurrence` (`problem.py`), which the backends `cuda.py`, `triton/`, `cpu.py` and
`reference.py` each compute with a single kernel. docs/linear-attention.md gives the order of the operations.
"""
