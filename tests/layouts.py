"""Layouts that between them reach every kernel family of every backend."""

import math
from typing import NamedTuple

import torch
from samples import strided


class Layout(NamedTuple):
    shape: tuple
    dim: object
    strides: tuple | None = None
    offset: int = 0

    def make(self, op, dtype, device):
        dims = (
            range(len(self.shape))
            if self.dim is None
            else [self.dim]
            if isinstance(self.dim, int)
            else self.dim
        )
        length = math.prod(self.shape[dim] for dim in dims)
        return strided(op, dtype, device, self.shape, self.strides, self.offset, length)

    def suits(self, op):
        return not (op.startswith("arg") and isinstance(self.dim, tuple))


LAYOUTS = {
    "rows of 1": Layout((700, 1), 1),
    "rows of 2": Layout((1100, 2), 1),
    "rows of 3": Layout((1500, 3), 1, offset=1),
    "rows of 8": Layout((777, 8), 1),
    "rows of 13": Layout((333, 13), 1),
    "rows of 16": Layout((300, 16), 1),
    "rows of 31": Layout((70, 31), 1),
    "rows of 48": Layout((70, 48), 1),
    "rows of 100": Layout((41, 100), 1),
    "rows of 128": Layout((37, 128), 1),
    "rows of 769": Layout((9, 769), 1),
    "rows of 1024": Layout((9, 1024), 1),
    "rows of 4097": Layout((3, 4097), 1),
    "rows of 8192": Layout((3, 8192), 1),
    "rows of three chunks": Layout((2, 16400), 1),
    "few long rows": Layout((2, 70001), 1),
    "one long row": Layout((3, 30016), None),
    "padded rows": Layout((50, 5), 1, (77, 1), 3),
    "padded aligned rows": Layout((50, 32), 1, (96, 1)),
    "rows in two kept dims": Layout((5, 7, 24), 2, (400, 48, 1)),
    "permuted kept dims": Layout((5, 7, 9), 2, (9, 45, 1)),
    "stepped rows": Layout((9, 300), 1, (600, 2)),
    "one stepped row": Layout((20000,), 0, (3,)),
    "expanded rows": Layout((9, 50), 1, (0, 1)),
    "expanded elements": Layout((9, 50), 1, (1, 0)),
    "overlapping windows": Layout((200, 7), 1, (2, 1)),
    "short columns": Layout((8, 2048), 0),
    "two rows": Layout((2, 1001), 0),
    "three aligned rows": Layout((5, 3, 496), 1),
    "three narrow rows": Layout((400, 3, 5), 1),
    "short middle": Layout((37, 8, 16), 1),
    "short odd middle": Layout((300, 5, 3), 1, offset=1),
    "middle": Layout((3, 100, 80), 1),
    "long columns": Layout((1000, 96), 0),
    "long odd columns": Layout((700, 101), 0),
    "columns of two chunks": Layout((8300, 32), 0),
    "narrow columns": Layout((20000, 8), 0),
    "narrow odd columns": Layout((2, 9001, 3), 1, offset=1),
    "stepped columns": Layout((300, 40), 0, (200, 3)),
    "transposed": Layout((60, 70), 1, (1, 60)),
    "transposed whole": Layout((60, 70), None, (1, 60)),
    "batch norm": Layout((6, 5, 8, 8), (0, 2, 3)),
    "odd batch norm": Layout((200, 3, 7, 7), (0, 2, 3)),
    "overlapping runs": Layout((700, 18), None, (5, 1)),
    "padded whole": Layout((900, 100), None, (104, 1)),
    "channels last": Layout((4, 16, 5, 6), (0, 2, 3), (480, 1, 96, 16)),
    "channels last over rows": Layout((4, 16, 5, 6), 2, (480, 1, 96, 16)),
    "too many dims": Layout((3, 4, 3, 4, 3, 4), (0, 2, 4)),
}


class Family(NamedTuple):
    kernel: str
    op: str
    dtype: torch.dtype
    layout: Layout


_SUM, _XOR = ("sum", torch.bfloat16), ("bitwise_xor_reduce", torch.uint8)

# What only the `cuda` backend tells apart, and the kernel that it takes on SMALL_GPU.
CUDA_FAMILIES = {
    "few rows": Family("few_rows", *_SUM, Layout((3, 1000), 1, (1016, 1))),
    "a row of two chunks": Family("few_rows", *_SUM, Layout((1, 16376), 1)),
    "rows of a few lanes": Family("long_rows", *_SUM, Layout((41, 200), 1)),
    "rows of several warps": Family("long_rows", *_SUM, Layout((17, 9000), 1)),
    "split columns": Family("columns + fold", *_SUM, Layout((9000, 64), 0)),
    "split odd columns": Family("columns_scalar + fold", "sum", torch.float32, Layout((9000, 33), 0)),
    "a cluster": Family("cluster_rows", *_SUM, Layout((1, 16392), 1)),
    "a cluster of many chunks": Family("cluster_rows", *_SUM, Layout((3, 200008), 1)),
    "a cluster with an index": Family("cluster_rows", "argmax", torch.float32, Layout((1, 33004), 1)),
    "a few short runs": Family("rows_in_runs", *_SUM, Layout((6, 5, 7, 7), (0, 2, 3))),
    "many short runs": Family("strided", *_SUM, Layout((20, 35, 7, 7), (0, 2, 3))),
    "one row in short runs": Family("strided + fold", *_SUM, Layout((1500, 17), None, (21, 1))),
    "a flat tile": Family("staged_columns", *_XOR, Layout((1500, 7, 5), 1)),
    "two ordered subtrees": Family("staged_columns", *_SUM, Layout((40, 101, 5), 1)),
    "an ordered tile": Family("staged_columns", *_SUM, Layout((70, 23, 11), 1)),
    "several subtrees": Family("staged_columns", *_XOR, Layout((9, 700, 7), 1)),
    "a tile of outers": Family("staged_columns", *_SUM, Layout((150, 16, 8), 1)),
    "a tile of far outers": Family("staged_columns", *_XOR, Layout((300, 9, 13), 1, (401, 13, 1))),
    "a tile of rows": Family("staged_columns", *_SUM, Layout((2, 13, 1301), 1)),
    "many tiles of rows": Family("staged_columns", *_XOR, Layout((101, 4001), 0)),
    "many flat tiles": Family("staged_columns + fold", *_XOR, Layout((5000, 59), 0)),
}

# Each walk of the `cuda` backend's strided kernel, in one launch and with a fold.
STRIDED_VIEWS = {
    "along short rows": Layout((70, 13), 1, (40, 3)),
    "along rows of whole subtrees": Layout((9, 320), 1, (700, 2)),
    "along a long row": Layout((20001,), 0, (2,), 1),
    "along cropped images": Layout((3, 5, 41, 75), (1, 2, 3), (17000, 3400, 80, 1), 3),
    "along tiny runs": Layout((99, 3, 2, 5), None, (101, 29, 7, 1)),
    "along a broadcast": Layout((70, 301), None, (1, 0)),
    "across tiny columns": Layout((3, 7, 5, 9), 1, (500, 70, 13, 1)),
    "across short columns": Layout((3, 5, 7, 130), (0, 2)),
    "across long columns": Layout((101, 3, 97, 11), (0, 2)),
    "across permuted columns": Layout((4, 7, 3, 5, 6, 9), (1, 4), (9, 900, 36, 6300, 108, 1)),
    "transposed within a chunk": Layout((2, 61, 71), (1, 2), (4400, 1, 61)),
    "transposed and narrow": Layout((3001, 7), None, (1, 3001)),
    "transposed in periods": Layout((33, 777), None, (1, 33)),
    "transposed in bands": Layout((19, 1501), None, (1, 19)),
    "channels last in bands": Layout((2, 2, 18, 32, 64), (1, 2, 3, 4), (73728, 36864, 1, 1152, 18)),
}
