"""The reduction kernels, as functions that the CuTe DSL traces."""
