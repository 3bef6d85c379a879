"""The kind `scan`, whose one operator is `cumsum`.

Each prefix has the bits of `sum` over the same elements. In the fixed order (docs/order.md), that is its last
element added to the finished subtrees before it in its chunk, smallest first, and then to the earlier chunks.
"""
