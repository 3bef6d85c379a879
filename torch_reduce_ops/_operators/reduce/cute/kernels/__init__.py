"""The reduction kernels, as functions that the CuTe DSL traces (`_backends/cute/dsl/`).

Each takes its compile-time parameters (its *variant*), the thread, a ReduceArguments, and three addresses:
the input, the partial totals of rows that are shared among blocks, and the result.
"""
