"""Turns each `Operator` (rules.py) into an operator of torch, plans its calls and selects their backends."""
