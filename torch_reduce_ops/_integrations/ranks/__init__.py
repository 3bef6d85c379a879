"""Reductions over a dim that is cut across ranks."""
