"""Draws calls of `scaled_dot_product_attention` and `varlen_attn`.

A call is drawn in two steps. Its `Variant` is all that makes a GPU compile a new kernel, which takes seconds.
So a machine with a GPU draws only from `FEW_VARIANTS`. The lengths, layouts and values are then drawn freely.
"""

import math
from typing import NamedTuple

import torch
from attention_cases import Case, in_a_cache, in_pages, offsets_of
from support import ATTENTION, FLOATS, VARLEN

from . import draw_normal

WEIGHT = 1


class Variant(NamedTuple):
    storage: str = "padded"  # Or "packed", "cache" (packed, with `seqused_k`) or "paged".
    options: tuple = ()  # The names of the options that are on.
    mask: str | None = None  # "boolean", "float32", or "own" for the dtype of the queries.
    page_size: int = 0
    index_dtype: torch.dtype = torch.int32
    dtype: torch.dtype = torch.float32
    sizes: tuple = (16, 16)  # Of a head of keys, and of a head of values.
    group_size: int = 2
    stays_aligned: bool = True  # Whether to draw only the layouts whose rows start on 16 bytes.


EVERYTHING = "window_size", "softcap", "sinks", "return_lse"
FEATURES = [
    Variant(),
    Variant(options=("window_size",)),
    Variant(mask="boolean"),
    Variant("packed"),
    Variant("paged", EVERYTHING, page_size=7, index_dtype=torch.int64),
    Variant(options=(*EVERYTHING, "dropout_p"), mask="float32"),
    Variant("packed", EVERYTHING),
    Variant(mask="own"),
    Variant("paged", page_size=16),
    Variant(options=("dropout_p",)),
    Variant("cache", ("window_size",)),
    Variant(options=EVERYTHING),
]
ODD_SIZES = {"sizes": (3, 17), "group_size": 3, "stays_aligned": False}
FEW_VARIANTS = [
    *FEATURES,
    *(variant._replace(dtype=torch.bfloat16, sizes=(64, 64)) for variant in FEATURES),
    *(variant._replace(**ODD_SIZES) for variant in FEATURES[2:7:2]),
    *(variant._replace(dtype=torch.float16, **ODD_SIZES) for variant in FEATURES[1:6:2]),
    *(variant._replace(dtype=torch.float16, sizes=(128, 128), group_size=1) for variant in FEATURES[:5]),
]


def draw_variant(rng):
    if rng.randrange(3) == 0 or torch.cuda.device_count():
        return rng.choice(FEW_VARIANTS)
    storage, dtype = rng.choice(["padded"] * 4 + ["packed", "packed", "cache", "paged"]), rng.choice(FLOATS)
    names = (*EVERYTHING, "dropout_p") if storage == "padded" else EVERYTHING
    return Variant(
        storage,
        options=tuple(name for name in names if rng.randrange(3) == 2),
        mask=rng.choice([None, "boolean", "boolean", "float32", "own"]) if storage == "padded" else None,
        page_size=rng.choice([1, 3, 16, 50, 64, 257]),
        index_dtype=rng.choice([torch.int32, torch.int64]),
        dtype=dtype,
        sizes=(3, 2) if dtype == torch.float64 else rng.choice([(8, 8), (1, 1), (3, 17), (24, 16), (33, 40)]),
        group_size=rng.choice([1, 1, 2, 3, 8]),
        stays_aligned=False,
    )


def draw_length(rng):
    return rng.choice([1, rng.randint(1, 20), rng.randint(1, 20), rng.randint(60, 140)])


def draw_lengths(rng, most_scores):
    """Returns a sequence's numbers of queries and keys. A few cross the edges of pieces or of splits."""
    queries, keys = draw_length(rng), draw_length(rng)
    shape = rng.choice(["any"] * 14 + ["square"] * 4 + ["many queries", "many keys"])
    if shape == "many queries":
        queries = rng.choice([256, 512]) + rng.randint(-1, 70)
        return queries, max(min(rng.choice([keys, queries]), most_scores // queries), 1)
    if shape == "many keys":
        keys = rng.choice([256, 1024, 1024, 2048]) + rng.choice([rng.randint(-1, 2), rng.randint(3, 200)])
    if shape == "square":
        return [max(min(keys, math.isqrt(most_scores)), 1)] * 2
    return max(min(queries, most_scores // keys), 1), keys


def draw_tensor(rng, variant, shape):
    if not variant.stays_aligned:
        return draw_normal(rng, variant.dtype, shape)
    # Any order of the leading dims, as a part of a larger tensor.
    order = [*rng.sample(range(len(shape) - 1), len(shape) - 1), len(shape) - 1]
    spare = [rng.choice([0, 0, 1]) for _ in shape[:-1]] + [rng.choice([0, 0, 16])]
    larger = torch.randn([shape[dim] + spare[dim] for dim in order]).to(variant.dtype)
    return larger.permute([order.index(dim) for dim in range(len(shape))])[tuple(map(slice, shape))]


def draw_options(rng, variant, heads, keys):
    def side():
        return rng.choice([0, rng.randint(0, 70), rng.randint(0, keys), max(keys - rng.randint(1, 70), 0)])

    sinks_dtype = torch.float32 if variant in FEW_VARIANTS else rng.choice(FLOATS)
    optional = {
        "window_size": (side(), rng.choice([0, 0, -1, side()])),
        "softcap": rng.choice([0.7, 3.0, 30.0]),
        "sinks": (torch.randn(heads) * rng.choice([1, 10])).to(sinks_dtype),
        "return_lse": True,
        "dropout_p": rng.choice([0.1, 0.1, 0.5, 0.5, 1.0]),
    }
    return {
        "scale": rng.choice([None, None, None, -0.7, 9.0]),
        "enable_gqa": True,
        "window_size": (-1, rng.choice([-1, -1, 0, side()])),
        **{name: optional[name] for name in variant.options},
    }


def draw_visible(rng, shape, has_holes):
    """Returns a boolean mask. Without `has_holes`, the keys that a query sees are all neighbours."""
    batch, heads, query_count, key_count = shape
    queries, keys = torch.arange(query_count)[:, None], torch.arange(key_count)
    own_place = queries + max(key_count - query_count, 0)
    first = torch.randint(min(key_count, rng.choice([70, key_count])), (batch, heads, 1, 1))
    pattern = rng.choice(["padded", "window", "packed", "packed", "any spans"])
    if pattern == "padded":
        visible = (keys >= first) & (keys < key_count - rng.randint(0, 9))
    elif pattern == "window":
        visible = (keys >= first) & (keys <= own_place) & (keys > own_place - rng.choice([3, 70, 1030]))
    elif pattern == "packed":
        places = max(query_count, key_count)
        sequence = (torch.rand(batch, heads, places) < rng.choice([1, 3, 20]) / places).cumsum(-1)
        visible = sequence[..., own_place] == sequence[..., None, :key_count]
        visible = visible & (keys <= own_place) if rng.randrange(3) else visible
    else:
        start, end = torch.randint(key_count + 1, (2, batch, heads, query_count, 1)).sort(0).values
        visible = (keys >= start) & (keys < end)
    if has_holes:
        kept = torch.rand(shape) < rng.choice([0.9, 0.3, 3 / key_count])
        return kept & visible if rng.randrange(2) else kept
    return visible.expand(shape).contiguous()


def draw_mask(rng, variant, scores_shape, has_holes):
    shape = [
        rng.choice([size] * chances + [1]) for size, chances in zip(scores_shape, (2, 1, 4, 12), strict=True)
    ]
    mask = draw_visible(rng, shape, has_holes)
    if variant.mask != "boolean":
        dtype = variant.dtype if variant.mask == "own" else torch.float32
        hiding = max(rng.choice([-1e4, -1e9, -1e300]), torch.finfo(dtype).min)
        bias = torch.randn(shape).to(dtype) * rng.randrange(2)
        mask = bias.masked_fill(~mask, rng.choice([-math.inf, hiding, hiding]))
    return mask if variant.stays_aligned or rng.randrange(3) else mask.mT.contiguous().mT


def draw_padded(rng, variant, key_heads, most_scores):
    batch, heads = rng.choice([1, 1, 2, 3]), key_heads * variant.group_size
    queries, keys = draw_lengths(rng, most_scores // (batch * heads))
    head_size, value_size = variant.sizes
    shapes = (heads, queries, head_size), (key_heads, keys, head_size), (key_heads, keys, value_size)
    inputs = [draw_tensor(rng, variant, [batch, *shape]) for shape in shapes]
    options = {**draw_options(rng, variant, heads, keys), "is_causal": rng.randrange(5) == 4}
    has_holes = variant.mask is not None and rng.randrange(3) == 2
    if variant.mask:
        options["attn_mask"] = draw_mask(rng, variant, (batch, heads, queries, keys), has_holes)
    if not has_holes and rng.randrange(10) == 9:  # It must reach only the queries that see it.
        special = rng.choice([math.nan, math.inf, -math.inf])
        rng.choice(inputs[1:])[0, 0, rng.choice([0, keys - 1, rng.randrange(keys)]), 0] = special
    return Case(ATTENTION, inputs, options)


def draw_packed(rng, variant, key_heads, most_scores):
    count, heads = rng.choice([1, 2, 3, 6]), key_heads * variant.group_size
    lengths = [draw_lengths(rng, most_scores // (count * heads)) for _ in range(count)]
    is_decoding = rng.randrange(4) == 3
    queries = [0 if rng.randrange(8) == 7 else 1 if is_decoding else length for length, _ in lengths]
    keys = [0 if rng.randrange(8) == 7 else length for _, length in lengths]

    def draw_rows(lengths, heads, sizes):
        """Returns the offsets, and tensors that may have rows of NaN before and after all sequences."""
        before, after = (rng.choice([0, 0, 0, rng.randint(1, 70)]) for _ in range(2))
        tensors = [draw_tensor(rng, variant, [before + sum(lengths) + after, heads, size]) for size in sizes]
        if before or after:
            tensors = [tensor.contiguous() for tensor in tensors]  # Their rows may have overlapped.
            for tensor in tensors:
                tensor[:before] = tensor[len(tensor) - after :] = math.nan
        return offsets_of(lengths, "cpu", before).to(variant.index_dtype), tensors

    cu_seq_q, (query,) = draw_rows(queries, heads, variant.sizes[:1])
    cu_seq_k, (key, value) = draw_rows(keys, key_heads, variant.sizes)
    bounds = [max(lengths) + rng.choice([0, 0, 1, 3000]) for lengths in (queries, keys)]
    options = draw_options(rng, variant, heads, max(keys))
    case = Case(VARLEN, [query, key, value, cu_seq_q, cu_seq_k, *bounds], options)
    if variant.storage == "cache":
        return in_a_cache(case, rng.choice([0, 1, 70]))
    return in_pages(case, variant.page_size) if variant.storage == "paged" else case


def draw(rng, most_elements):
    variant = draw_variant(rng)
    # The oracle's time grows with the scores and with the head size, and it is far slower in float64.
    most_scores = most_elements * 8 // max(*variant.sizes, 8) // (40 if variant.dtype == torch.float64 else 1)
    draw_case = draw_padded if variant.storage == "padded" else draw_packed
    return draw_case(rng, variant, rng.choice([1, 1, 2]), most_scores)


def draw_grads(case):
    """Returns the gradients of a case's results, or None if it has no gradients that are defined.

    The first queries and some others may get zeros, which moves the places where the pieces of a sum start.
    """
    is_finite = case.op == VARLEN or all(tensor.isfinite().all() for tensor in case.inputs)
    if "seqused_k" in case.options or not is_finite:
        return None
    grads = case.random_grads()
    if torch.rand(()) < 0.4:
        queries = grads[0].shape[0 if case.op == VARLEN else 2]
        is_zero = (torch.arange(queries) < torch.randint(queries // 2 + 1, ())) | (torch.rand(queries) < 0.2)
        grads[0].movedim(0 if case.op == VARLEN else 2, 0)[is_zero] = 0
        for lse_grad in grads[1:]:
            lse_grad[..., is_zero & (torch.rand(queries) < 0.9)] = 0
    return grads
