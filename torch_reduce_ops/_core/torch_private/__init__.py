"""Every private name of torch that the package relies on.

A later torch may lack any of them. So each is looked up for the feature that needs it, and a plain call
needs none.
"""
