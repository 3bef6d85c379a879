"""Building blocks of CuTe kernels. Importing any of them imports the DSL.

A kernel is a plain function that the DSL traces: Python's `if` and `for` run at compile time, and `when`
and `loop` run on the GPU.
"""
