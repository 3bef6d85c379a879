"""Elementwise addition, the simplest kind of operator that has a kernel on every backend.

A call passes from functions.py to rules.py, which checks it with shapes.py. plan.py reduces it to a *problem*
(problem.py), which is a dtype and a layout without any tensor. The module of a backend turns the problem into
a *program*, which is the list of launches to make.
"""
