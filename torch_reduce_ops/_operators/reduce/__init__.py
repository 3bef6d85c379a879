"""Reductions over whole dims: sums, products, norms, extremes, truth values and bits.

A call passes from functions.py to rules.py, which checks it with shapes.py. plan.py turns it into *problems*
(problem.py), which describe a kernel's work by dtypes and layouts alone. The module of a backend turns each
problem into a *program*, which is the list of launches to make.
"""
