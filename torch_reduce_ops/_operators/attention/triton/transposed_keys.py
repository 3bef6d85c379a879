"""Speeds up a float32 prefill with a copy of the keys in which each key is a column.

float32 does not use the tensor cores. Its threads read neighbouring keys from shared memory at the same time.
If the keys are rows, those reads all hit the same bank, and the forward pass takes two to four times as long.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.dot import dot
from torch_reduce_ops._backends.triton.pdl import begin_launch

from .query_tiles import tile_pointers
from .sequences import head_offset, load_rows

KEYS_PER_PROGRAM = 32
_KEYS_PER_PROGRAM = tl.constexpr(KEYS_PER_PROGRAM)
# A product takes this many elements of a head at a time. With more, its operands spill from the registers.
_PART = tl.constexpr(16)


@triton.jit
def transpose_kernel(
    key, copy, key_strides, keys, copied_heads, SIZE: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr
):
    """Copies some keys of one head to `copy`, which is contiguous and of shape (batch, heads, SIZE, keys)."""
    begin_launch(0, PDL)
    parts = tl.cdiv(keys, _KEYS_PER_PROGRAM)
    matrix = (tl.program_id(0) // parts).to(tl.int64)
    row = tl.program_id(0) % parts * _KEYS_PER_PROGRAM + tl.arange(0, _KEYS_PER_PROGRAM)
    key += matrix // copied_heads * key_strides.batch + matrix % copied_heads * key_strides.head
    values = load_rows(key + row.to(tl.int64) * key_strides.row, row < keys, SIZE, WIDTH)
    element = tl.arange(0, WIDTH)[None, :]
    tl.store(
        copy + (matrix * SIZE + element) * keys + row[:, None],
        values,
        (row < keys)[:, None] & (element < SIZE),
    )


@triton.jit
def load_query_parts(tensors, strides, tile, wanted, OPTIONS: tl.constexpr):
    """Returns what `load_queries` does, cut into a tuple of narrower matrices."""
    pointers, parts = tile_pointers(tensors.query, strides.query, tile, OPTIONS.vector), ()
    WIDTH: tl.constexpr = OPTIONS.head_width
    for first in tl.static_range(0, WIDTH, _PART):
        parts += (load_rows(pointers + first, wanted, OPTIONS.head_size - first, _PART),)
    return parts


@triton.jit
def products_with_columns(query_parts, key_rows, begin, end, OPTIONS: tl.constexpr):
    """Returns the queries' products with the step of keys that starts at `begin`, from the transposed copy.

    In the copy, neighbouring keys lie side by side, and `strides.row` leads to the next element of a key.
    """
    columns = key_rows.tensor + head_offset(key_rows.strides, key_rows.sequence, key_rows.head)
    key = tl.arange(0, OPTIONS.step)[None, :]
    products = tl.full([OPTIONS.height, OPTIONS.step], 0.0, tl.float32)
    for part in tl.static_range(len(query_parts)):
        element = part * _PART + tl.arange(0, _PART)[:, None]
        pointers = columns + (key_rows.start + begin) + element.to(tl.int64) * key_rows.strides.row + key
        keys = tl.load(pointers, (key < end - begin) & (element < OPTIONS.head_size), 0.0)
        products = dot(query_parts[part], keys, products)
    return products
