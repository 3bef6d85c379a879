"""Convolutions in one to three dims, with both of their gradients.

A convolution is a matrix product whose left factor is never stored. Each of its rows is a *patch*, which is
the part of the input that one position of the result reads. So this kind builds on `products/`: it has the
same arithmetic, and hands a convolution with a kernel of one element to that kind's backends.

`rules.py` defines the operators, and `plan.py` turns a call into a problem (`problem.py`). One of the
backends `triton/`, `cpu.py` and `reference.py` then computes it. docs/convolution.md gives the order of the
additions.
"""
