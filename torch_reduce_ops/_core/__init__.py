"""Dtypes, layouts, recipes and torch's private names. Nothing here knows an operator or a backend."""
