"""Elementwise addition, the simplest kind of operator that has a kernel on every backend.

A call passes from functions.py to rules.py, which checks it with shapes.py. plan.py collapses it to a problem
(problem.py), and the module of a backend turns that into a program.
"""
