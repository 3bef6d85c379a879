"""The reduction kernels, as functions that the CuTe DSL traces (`_backends/cute/dsl/`).

Each takes its variant, the thread, a ReduceArguments, and the addresses of the input, the partials and out.
"""
