"""The operators. Each folder is one kind, with its public functions, its rules and its backends' kernels.

No kind imports another. What several of them share is in the modules beside the folders.
"""
