"""The numbers that affect only the speed of scatters in Triton. None of them changes a bit."""

# To rank entries, a program takes the first number of them, and compares those with the second number of
# others at a time.
RANK_TILE_ENTRIES = 128, 8
RANK_TILE_ENTRIES_OF_ONE_LINE = 16, 512

# Comparing all pairs of entries is quicker than a radix sort while either the length or the pairs are within
# these limits. Several lines allow fewer pairs, since they take a load for each pair.
LONGEST_RANKED_LINE_ENTRIES = 128
MOST_RANKED_PAIRS_OF_ONE_LINE = 1 << 28
MOST_RANKED_PAIRS_OF_LINES = 1 << 26

SORT_BLOCK_ENTRIES = 1024  # A program of the radix sort puts this many entries in order by itself.
SORT_WARPS = 8
SEARCH_BLOCK_GROUPS = 256  # A program makes the binary searches for this many groups side by side.
LAST_WRITES_BLOCK_ENTRIES = 512
