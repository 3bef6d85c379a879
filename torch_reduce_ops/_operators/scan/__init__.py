"""The operator `cumsum`, each of whose prefixes is bitwise equal to `sum` over the same elements.

Sums follow the fixed order of docs/order.md: each chunk of 8192 elements is added as a binary tree, and the
chunks' totals are added from left to right. A subtree is an aligned power of two of a chunk's elements, or
their sum.

So a prefix starts from its last element, and adds the finished subtrees before it in its chunk, smallest
first. It adds the total of the earlier chunks last. For example, prefix 6 of a chunk is `(x6 + (x4 + x5)) +
((x0 + x1) + (x2 + x3))`.
"""
