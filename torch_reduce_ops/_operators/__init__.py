"""A folder for each kind of operator: its public functions, its rules and its kernels for each backend."""
