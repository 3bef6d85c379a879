"""Operators with a sum over each row inside: softmax and its kin, variances, and norms."""
