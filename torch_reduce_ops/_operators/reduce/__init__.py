"""Reductions over whole dims: sums, products, norms, extremes, truth values and bits."""
