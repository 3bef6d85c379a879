"""Turns an `AttentionProblem` into the arguments of the large kernels, which arguments.py explains."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import torch

from torch_reduce_ops._backends.gpu import TENSOR_CORE_DEPTH, DeviceInfo, uses_tma
from torch_reduce_ops._backends.triton.builder import Int32, TensorArgument, pointer
from torch_reduce_ops._backends.triton.launch import Tiled, float_bits, tma_layout
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import VECTOR_BYTES

from ..problem import Attention, AttentionProblem
from . import tuning
from .arguments import AllStrides, Factors, Options, Sizes, Tensors, Window
from .tiles import padded_width
from .tuning import Tile


def is_fast(attention: Attention, gpu: DeviceInfo) -> bool:
    """Returns whether the kernels use the GPU's exp2 and 16-bit weights. Triton's interpreter does not."""
    return attention.element in HALVES and gpu.architecture > 0


def tensors_of(problem: AttentionProblem) -> Tensors:
    """Returns the problem's own tensors, and null pointers for the temporaries."""
    attention = problem.attention
    dtypes = dict.fromkeys(Tensors._fields, attention.element)
    dtypes |= dict.fromkeys(("schedule", "spans", "query_order", "runs", "query_ranges"), torch.int32)
    dtypes |= dict.fromkeys(
        ("statistics", "statistics_grad", "sink_terms", "split_totals", "split_scalars", "query_records"),
        torch.float32,
    )
    dtypes["mask"], dtypes["sinks"] = attention.visibility.mask_element, attention.weighting.sinks_element
    dtypes["seeds"], dtypes["page_table"] = torch.int64, torch.int32
    if "page_table" in problem.present:
        dtypes["page_table"] = attention.sequences.index_element
    rows = "query", "key", "value", "out", "grad", "query_grad", "key_grad", "value_grad"
    aligned = "split_totals", "query_records", *(rows if problem.aligned else ())
    return Tensors._make(
        pointer(name if name in problem.present else None, dtype, VECTOR_BYTES if name in aligned else None)
        for name, dtype in dtypes.items()
    )


def strides_of(attention: Attention) -> AllStrides:
    own: Any = [getattr(attention, name) for name in AllStrides._fields[:-1]]
    return AllStrides._make([*own, attention.visibility.mask_column_stride])


def _factors(attention: Attention, gpu: DeviceInfo) -> Factors:
    weighting, unit = attention.weighting, math.log2(math.e) if is_fast(attention, gpu) else 1.0

    def in_score_units(factor: float) -> float:
        return ctypes.c_float(factor).value * ctypes.c_float(unit).value

    scale, softcap = weighting.scale, weighting.softcap
    factors = (
        scale,
        in_score_units(scale),
        softcap and 1 / softcap,
        in_score_units(softcap),
        weighting.dropout_factor,
    )
    return Factors._make(Int32(float_bits(factor)) for factor in factors)


def packed_heads(attention: Attention) -> int:
    """Returns how many heads share a tile. Those that read the same keys do, unless their masks differ."""
    return 1 if attention.mask.head else attention.group_size


def sizes_of(attention: Attention, gpu: DeviceInfo, streamed_rows: int) -> Sizes:
    """Returns the sizes of a launch in which each head streams this many rows. Nothing is spread yet."""
    sequences = attention.sequences
    streamed_bytes = streamed_rows * (attention.head_size + attention.value_size) * attention.element.itemsize
    band = max(int(gpu.cache_bytes * tuning.BAND_SHARE_OF_CACHE) // max(streamed_bytes, 1), 1)
    return Sizes(
        sequences=Int32(sequences.number),
        heads=Int32(attention.heads),
        group_size=Int32(attention.group_size),
        queries=Int32(sequences.queries),
        keys=Int32(sequences.keys),
        table_width=Int32(sequences.table_width),
        window=Window._make(map(Int32, attention.visibility[:3])),
        factors=_factors(attention, gpu),
        dropout_threshold=Int32(ctypes.c_int32(attention.weighting.dropout_threshold).value),
        mask_heads=Int32(attention.heads if attention.mask.head else 1),
        has_query_order=Int32(0),
        band=Int32(band),
        spread_queries=Int32(0),
        splits=Int32(0),
    )


def options_of(problem: AttentionProblem, gpu: DeviceInfo, tile: Tile) -> Options:
    """Returns the options of a kernel with this tile, which reads the tensors as they are, without TMA."""
    attention, fast = problem.attention, is_fast(problem.attention, gpu)
    return Options(
        height=tile.height,
        step=tile.step,
        head_size=attention.head_size,
        head_width=padded_width(attention.head_size),
        value_size=attention.value_size,
        value_width=padded_width(attention.value_size),
        vector=VECTOR_BYTES // attention.element.itemsize if problem.aligned else 1,
        packed_heads=packed_heads(attention),
        backward=attention.backward,
        fast=fast,
        tma=False,
        transposed_keys=False,
        one_query=attention.sequences.most_queries <= 1 and not attention.backward,
        packed=attention.sequences.is_packed,
        page_size=attention.sequences.page_size,
        masked="mask" in problem.present,
        windowed=problem.has_left_limit and "mask" not in problem.present,
        # The backward pass has no blocks. Only the tensor cores' groups of keys must line up there.
        phases=TENSOR_CORE_DEPTH if fast and attention.backward else tile.step,
        softcap=attention.weighting.softcap > 0,
        sinks="sinks" in problem.present,
        dropout="seeds" in problem.present,
        lse_grad="statistics_grad" in problem.present,
    )


def tma_descriptors(
    problem: AttentionProblem, gpu: DeviceInfo, options: Options, names: tuple[str, str]
) -> list[TensorArgument]:
    """Returns descriptors of the two tensors that a loop streams, for TMA, or [] to do without.

    TMA is the copy engine of sm_90. It speeds a prefill up by 4%, or by 23% with a head size of 256. It loads
    whole steps, so a NaN in the next packed sequence would reach this one. Only the forward pass can mend
    that.
    """
    attention = problem.attention
    suits_tma = not (options.page_size or (options.packed and attention.backward))
    takes_wgmma = options.fast and options.height >= tuning.WGMMA_ROWS
    if not (uses_tma(gpu.architecture) and problem.aligned and suits_tma and takes_wgmma):
        return []
    streams_keys, descriptors = names[0] == "key", []
    heads = attention.key_heads if streams_keys else attention.heads
    rows = attention.sequences.keys if streams_keys else attention.sequences.queries
    for name, size in zip(names, (attention.head_size, attention.value_size), strict=True):
        shape = attention.batch, heads, rows, size
        layout = rows and size and tma_layout(shape, (*getattr(attention, name), 1), attention.element)
        if not layout:
            return []
        block = 1, 1, options.step, padded_width(size)
        descriptors.append(TensorArgument(name, Tiled(attention.element, block), layout))
    return descriptors
