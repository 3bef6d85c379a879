"""The numbers that affect only the speed of scatters in Triton. None of them changes a bit."""

# An *entry* is one element of the index, and a *line* is the entries along the dim that is scattered. A short
# line is sorted by *ranking*, which compares all pairs of its entries. These pairs of numbers are the entries
# that one thread block ranks, and how many other entries it compares them with at a time.
RANK_TILE_ENTRIES = 128, 8
RANK_TILE_ENTRIES_OF_ONE_LINE = 16, 512

# Ranking is quicker than a radix sort if either a line's length or the total number of pairs is within its
# limit. The limit is lower for several lines, since each pair then needs a load of its own.
LONGEST_RANKED_LINE_ENTRIES = 128
MOST_RANKED_PAIRS_OF_ONE_LINE = 1 << 28
MOST_RANKED_PAIRS_OF_LINES = 1 << 26

SORT_BLOCK_ENTRIES = 1024  # Each thread block of the radix sort takes this many entries.
SORT_WARPS = 8
SEARCH_BLOCK_GROUPS = 256  # Each thread block finds this many offsets in the sorted entries.
LAST_WRITES_BLOCK_ENTRIES = 512  # Each thread block of `last_writes_kernel` takes this many entries.
