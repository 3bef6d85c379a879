"""Calls of attention for the tests and the fuzzer: how to make one, run it, and lay it out in another way.

On a GPU, each dtype, head size and set of options compiles kernels of its own, which takes seconds. So the
tests keep to the heads and sizes that are given here, unless those are what they are about.
"""

import itertools
import math
from typing import NamedTuple

import oracle
import pytest
import torch
from support import ATTENTION, VARLEN, moved, name_of, randn

import torch_reduce_ops as redux

HEADS, KEY_HEADS = 4, 2
DTYPES = [torch.float32, torch.bfloat16]
CAUSAL = {"window_size": (-1, 0)}
WINDOW = {"window_size": (70, 0)}
EVERYTHING = {"window_size": (1030, 0), "softcap": 3.0, "sinks": True, "return_lse": True}

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
each_option_set = pytest.mark.parametrize(
    "options", [CAUSAL, WINDOW, EVERYTHING], ids=["causal", "window", "everything"]
)


def head_size_for(dtype):
    """16-bit floats get a size that models use. The others get a small one, for the sake of the oracle."""
    return {2: 64, 4: 16, 8: 4}[dtype.itemsize]


class Case(NamedTuple):
    """A call of either function. Its first three arguments are the query, the key and the value."""

    op: str
    args: list
    options: dict

    def __str__(self):
        def describe(argument):
            if not torch.is_tensor(argument):
                return argument
            if argument.dtype in (torch.int32, torch.int64):
                return argument.tolist()
            return argument.dtype, tuple(argument.shape), argument.stride(), argument.storage_offset()

        options = {name: describe(option) for name, option in self.options.items()}
        return f"{self.op} of {[describe(argument) for argument in self.args]} with {options}"

    @property
    def inputs(self):
        """The tensors whose gradients the kernels compute."""
        return [*self.args[:3], *([self.options["sinks"]] if "sinks" in self.options else [])]

    @property
    def result_count(self):
        return 2 if self.options.get("return_lse") else 1

    def with_inputs(self, inputs):
        query, key, value, *sinks = inputs
        options = {**self.options, "sinks": sinks[0]} if sinks else self.options
        return Case(self.op, [query, key, value, *self.args[3:]], options)

    def with_options(self, **options):
        return self._replace(options={**self.options, **options})

    def without(self, *names):
        return self._replace(options={name: self.options[name] for name in self.options if name not in names})

    def to(self, device):
        options = {name: moved(option, device) for name, option in self.options.items()}
        return Case(self.op, [moved(argument, device) for argument in self.args], options)

    def restart_dropout(self):
        """Makes the next call draw the same seeds for dropout as every other call of this case."""
        if self.options.get("dropout_p"):
            torch.manual_seed(torch.initial_seed())

    def results(self, function=None):
        """Returns a list of the result and, if the call asks for it, the log-sum-exp."""
        self.restart_dropout()
        returned = (function or getattr(redux, self.op))(*self.args, **self.options)
        return [returned] if torch.is_tensor(returned) else list(returned)

    def random_grads(self):
        """Returns a gradient for each result. The query must have all the result's leading dims."""
        query, _, value = self.args[:3]
        grads = [torch.randn(*query.shape[:-1], value.shape[-1]).to(query)]
        if self.options.get("return_lse"):
            shape = query.shape[:-1] if self.op == ATTENTION else (query.shape[1], query.shape[0])
            grads.append(torch.randn(shape).to(query.device))
        return grads

    def results_and_gradients(self, grads, function=None):
        """Returns the results, and then the gradients of the inputs unless `grads` is None."""
        if grads is None:
            return self.results(function)
        leaves = [tensor.detach().requires_grad_() for tensor in self.inputs]
        results = self.with_inputs(leaves).results(function)
        return [*(result.detach() for result in results), *torch.autograd.grad(results, leaves, grads)]

    def expected(self, grads=None):
        """Returns what the oracle gives for `results_and_gradients`."""
        self.restart_dropout()
        returned, backward = oracle.attention.FORMULAS[self.op](*self.args, **self.options)
        results = [returned] if torch.is_tensor(returned) else list(returned)
        return results if grads is None else [*results, *backward(*grads)]


def offsets_of(lengths, device, start=0):
    return torch.tensor([*itertools.accumulate(lengths, initial=start)], dtype=torch.int32, device=device)


def _case(op, target, dtype, shapes, sizes, rest, options):
    target.require(op, dtype)
    head_size, value_size = sizes or [head_size_for(dtype)] * 2
    query_shape, key_shape = shapes
    shapes = (*query_shape, head_size), (*key_shape, head_size), (*key_shape, value_size)
    if options.get("sinks") is True:
        options = {**options, "sinks": randn(target, torch.float32, query_shape[1])}
    inputs = [randn(target, dtype, *shape) for shape in shapes]
    return Case(op, [*inputs, *rest], {"enable_gqa": True, **options})


def padded_case(target, dtype, batch, queries, keys, heads=(HEADS, KEY_HEADS), sizes=None, **options):
    """Returns a random call of `scaled_dot_product_attention`. `sinks=True` stands for random sinks."""
    shapes = (batch, heads[0], queries), (batch, heads[1], keys)
    return _case(ATTENTION, target, dtype, shapes, sizes, [], options)


def packed_case(target, dtype, queries, keys, heads=(HEADS, KEY_HEADS), sizes=None, **options):
    """Returns a random call of `varlen_attn`, given each sequence's numbers of queries and of keys."""
    shapes = (sum(queries), heads[0]), (sum(keys), heads[1])
    offsets = offsets_of(queries, target.device), offsets_of(keys, target.device)
    bounds = max(queries, default=0), max(keys, default=0)
    return _case(VARLEN, target, dtype, shapes, sizes, [*offsets, *bounds], options)


def in_a_cache(case, spare_rows):
    """Returns a packed case with `seqused_k`, in which this many rows of NaN follow each sequence's keys."""
    query, key, value, cu_seq_q, cu_seq_k, *bounds = case.args
    lengths, offsets = cu_seq_k.diff(), cu_seq_k.tolist()
    room = offsets_of((lengths + spare_rows).tolist(), key.device).to(cu_seq_k.dtype)
    caches = [tensor.new_full((int(room[-1]), *tensor.shape[1:]), torch.nan) for tensor in (key, value)]
    for place, (start, end) in zip(room.tolist(), itertools.pairwise(offsets), strict=False):
        for cache, tensor in zip(caches, (key, value), strict=True):
            cache[place : place + end - start] = tensor[start:end]
    return Case(VARLEN, [query, *caches, cu_seq_q, room, *bounds], {**case.options, "seqused_k": lengths})


def in_pages(case, page_size):
    """Returns a packed case whose keys lie in shuffled pages.

    Every unused row of the pool is NaN, and every unused entry of the table is out of range.
    """
    query, key, value, cu_seq_q, cu_seq_k, *bounds = case.args
    lengths = cu_seq_k.diff()
    page_counts = [math.ceil(length / page_size) for length in lengths.tolist()]
    shuffled = torch.randperm(sum(page_counts) + 2)
    table = torch.full((len(lengths), max(page_counts, default=0) + 1), 2**31 - 1)
    rows = [torch.arange(0)]
    for sequence, pages in enumerate(shuffled[2:].split(page_counts)):
        table[sequence, : len(pages)] = pages
        rows.append(
            (pages[:, None] * page_size + torch.arange(page_size)).flatten()[: int(lengths[sequence])]
        )
    pools = []
    for tensor in (key, value):
        pool = tensor.new_full((len(shuffled) * page_size, *tensor.shape[1:]), torch.nan)
        pool[torch.cat(rows)] = tensor[int(cu_seq_k[0]) : int(cu_seq_k[-1])]
        pools.append(pool.unflatten(0, (-1, page_size)))
    options = {**case.options, "seqused_k": lengths, "block_table": table.to(cu_seq_k)}
    return Case(VARLEN, [query, *pools, cu_seq_q, None, *bounds], options)


def heads_first(tensor):
    """Views a packed tensor as a batch of one."""
    return tensor.transpose(0, 1)[None]


def as_a_batch_of_one(results):
    """Views the results of a packed call, or their gradients, in the shapes of a padded call's."""
    out, *lse = results
    return [heads_first(out), *(tensor[None] for tensor in lse)]


def packed_by_a_mask(case):
    """Returns a packed case as a padded one, with a boolean mask that keeps the sequences apart."""
    query, key, value, cu_seq_q, cu_seq_k, _, _ = case.args
    cache = case.options.get("seqused_k"), case.options.get("block_table")
    window_size = case.options.get("window_size", (-1, -1))
    rows = [oracle.attention.rows_of_keys(s, key, cu_seq_k, *cache) for s in range(len(cu_seq_q) - 1)]
    mask, first_key = torch.zeros(len(query), sum(map(len, rows)), dtype=torch.bool), 0
    for own_rows, (start, end) in zip(rows, itertools.pairwise(cu_seq_q.tolist()), strict=True):
        visible = oracle.attention.visible_keys((end - start, len(own_rows)), None, False, window_size)
        mask[start:end, first_key : first_key + len(own_rows)] = torch.from_numpy(visible)
        first_key += len(own_rows)
    all_rows = torch.cat([torch.arange(0), *map(torch.from_numpy, rows)])
    inputs = query, key.flatten(0, -3)[all_rows], value.flatten(0, -3)[all_rows]
    options = case.without("window_size", "seqused_k", "block_table").options
    return Case(ATTENTION, [*map(heads_first, inputs)], {**options, "attn_mask": mask.to(query.device)})


def part_of(case, batch, queries, keys):
    """Returns a padded case of four dims, cut down to these three slices. Its other options stay."""
    query, key, value = case.args
    part = case._replace(args=[query[batch, :, queries], key[batch, :, keys], value[batch, :, keys]])
    if "attn_mask" not in case.options:
        return part
    mask = case.options["attn_mask"].expand(*query.shape[:3], key.shape[2])
    return part.with_options(attn_mask=mask[batch, :, queries, keys])


def visible_keys(case):
    """Returns whether each query of a padded case sees each key, as a tensor on the CPU."""
    (query, key, _), option = case.args, case.options.get
    limits = option("attn_mask"), option("is_causal"), option("window_size", (-1, -1))
    return torch.from_numpy(oracle.attention.visible_keys((*query.shape[:-1], key.shape[-2]), *limits))


def with_limits_as_a_mask(case):
    """Returns a padded case in which a boolean mask hides all that the mask, window and `is_causal` hid."""
    mask = visible_keys(case).to(case.args[0].device)
    return case.without("is_causal", "window_size").with_options(attn_mask=mask)


def sequence_of(case, number):
    """Returns one sequence of a packed case as a padded case, and the slices of its queries and its keys."""
    query, key, value, *offsets = case.args[:5]
    queries, keys = (slice(*tensor[number : number + 2].tolist()) for tensor in offsets)
    inputs = [heads_first(tensor) for tensor in (query[queries], key[keys], value[keys])]
    return Case(ATTENTION, inputs, case.options), queries, keys


def rows_of(tensors, rows, batch=slice(None)):
    """Cuts some rows out of each result or gradient of a padded case."""
    return [tensor[batch, :, rows] for tensor in tensors]


def as_float_mask(visible, dtype, hiding=-math.inf):
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, hiding)
