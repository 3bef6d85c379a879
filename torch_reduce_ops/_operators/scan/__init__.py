"""`cumsum`."""
