"""Wraps every private name of torch that the package relies on, in one module for each part of torch.

A later torch may lack any of these names. So each is looked up only by the feature that needs it (lookup.py),
and a plain call of an operator needs none.
"""
