"""The lowest layer: dtypes, layouts, programs, recipes, exchanges between ranks, and torch's private names.

Nothing here knows about a particular operator or backend.
"""
