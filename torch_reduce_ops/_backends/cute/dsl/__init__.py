"""The building blocks of CuTe kernels. Importing any of them imports the DSL.

A kernel is a plain Python function that the DSL traces. So Python's `if` and `for` run at compile time, and
only the functions in control.py branch and loop on the GPU.
"""
