"""The operators. Each folder holds one *kind*, which is a group of operators that share their kernels.

A folder has the kind's public functions, its operator definitions and each backend's kernels. No kind imports
another. What several of them share is in the modules beside the folders.
"""
