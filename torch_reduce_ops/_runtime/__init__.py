"""Turns a kind's rules into operators: registers them, plans their calls and selects their backends."""
