"""Reductions over whole dims: sums, products, norms, extremes, truth values and bits.

A call passes from functions.py to rules.py, which checks it with shapes.py. plan.py turns it into problems
(problem.py), and the module of a backend turns each of those into a program.
"""
