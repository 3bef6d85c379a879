"""Writes down the launches of one attention call, and the scratch memory that they share.

The package's docstring lists the launches, and sequences.py defines an *item* and a *matrix*.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from torch_reduce_ops._backends.gpu import WARP, DeviceInfo, has_pdl
from torch_reduce_ops._backends.triton.builder import Int32, TritonBuilder, pointer
from torch_reduce_ops._core.geometry import ceil_div, round_up

from ..problem import INDEX_BUFFERS, KEYS_PER_SPLIT, AttentionProblem, Strides
from . import describe, masks, schedule, tuning
from .arguments import Options
from .decode import decode_kernel
from .forward import forward_kernel
from .key_gradient import key_gradient_kernel
from .query_gradient import query_gradient_kernel
from .spread import merge_kernel
from .tiles import fitting_tiles
from .transposed_keys import KEYS_PER_PROGRAM, transpose_kernel
from .tuning import Tile


class Launches(TritonBuilder):
    """Adds the launches of one call. `tensors` and `sizes` gain each temporary and choice as it is made."""

    def __init__(self, problem: AttentionProblem, gpu: DeviceInfo) -> None:
        super().__init__(problem.device, gpu)
        self.problem, self.attention, self.sequences = problem, problem.attention, problem.attention.sequences
        self.tensors, self.strides = describe.tensors_of(problem), describe.strides_of(self.attention)
        self.sizes = describe.sizes_of(self.attention, gpu, streamed_rows=self.sequences.most_keys)
        self.widest_span = min(self.sequences.most_keys, self.sizes.window.left + self.sizes.window.right + 1)
        self.packed_heads = describe.packed_heads(self.attention)
        mask_batch = self.attention.batch if self.attention.mask.batch else 1
        self.mask_matrices = mask_batch * self.sizes.mask_heads

    def allocate(self, name: str, *shape: int) -> None:
        """Reserves scratch memory for one of `tensors`."""
        null = getattr(self.tensors, name)
        allocated = null._replace(tensor=self.temporary(shape, null.form.dtype))
        self.tensors = self.tensors._replace(**{name: allocated})

    def add(self, kernel: Any, programs: int, warps: int = 4, stages: int = 1, **arguments: Any) -> None:
        """Adds a launch. Its kernel may take `tensors` and `sizes` whole, or their fields by name."""
        whole = {"tensors": self.tensors, "sizes": self.sizes, "strides": self.strides}
        shared = {
            **self.tensors._asdict(),
            **self.sizes._asdict(),
            **whole,
            "PDL": has_pdl(self.gpu.architecture),
        }
        self.launch(kernel, programs, warps, stages, **(shared | arguments))

    def add_tiled(self, kernel: Any, programs: int, tile: Tile, options: Options, **arguments: Any) -> None:
        """Adds a launch with the warps, stages and registers that the tile names."""
        # A load through a page table takes two trips to memory, and Triton shares the stages between them.
        stages = 2 * tile.stages - 1 if options.page_size else tile.stages
        self.add(
            kernel, programs, tile.warps, stages, most_registers=tile.registers, OPTIONS=options, **arguments
        )

    def add_large(
        self, kernel: Any, programs: int, tile: Tile, options: Options, streamed: tuple[str, str]
    ) -> None:
        """Adds the launch of a kernel whose loop streams the two named tensors."""
        descriptors = describe.tma_descriptors(self.problem, self.gpu, options, streamed)
        options = replace(options, tma=bool(descriptors))
        descriptors = descriptors or [getattr(self.tensors, name) for name in streamed]
        named: Any = {
            f"{name}_descriptor": argument for name, argument in zip(streamed, descriptors, strict=True)
        }
        self.add_tiled(kernel, programs, tile, options, **named)

    def most_tiles(self, rows: int, height: int) -> int:
        """Returns the tiles of one matrix over all sequences, or for packed ones a bound on that."""
        if self.sequences.is_packed:  # Each entry of the schedule may end in a partial tile.
            return rows // height + self.sequences.number + 2
        return self.sequences.number * ceil_div(rows, height)

    def query_items(self, tile: Tile) -> int:
        """Returns the items of a launch over queries whose splits are not spread, or a bound on that."""
        heads, sequences = self.packed_heads, self.sequences
        tiles = self.most_tiles(sequences.queries * heads, tile.height)
        return int(tiles * (self.attention.heads // heads))

    def add_schedule(self, query_tile: Tile, key_tile: Tile, slots: int = 0) -> None:
        """Adds the launch that checks packed sequences, and lists their tiles of queries and of keys."""
        sequences, present = self.sequences, self.problem.present
        self.allocate("schedule", schedule.FIELDS, sequences.number + 3)
        numbers = {
            **{name: getattr(sequences, name) for name in ("most_queries", "most_keys", "page_size")},
            "query_tile_height": query_tile.height,
            "key_tile_height": key_tile.height,
            "widest_span": self.widest_span,
            "slots": slots,
            "packed_heads": self.packed_heads,
        }
        arguments: dict[str, Any] = {name: Int32(number) for name, number in numbers.items()}
        arguments |= {
            name: pointer(name if name in present else None, sequences.index_element)
            for name in INDEX_BUFFERS
        }
        programs = 1 + sequences.number * ceil_div(sequences.table_width, schedule.PAGES_PER_PROGRAM)
        flags = {"HAS_LENGTHS": "key_lengths" in present, "PAGED": "page_table" in present}
        self.add(schedule.schedule_kernel, programs, asserts=True, **arguments, **flags)

    def add_spans(self, options: Options) -> None:
        """Adds the launches that find each query's span in the mask, and order the queries by it."""
        queries, visibility = self.sequences.queries, self.attention.visibility
        height, width = tuning.ONE_QUERY_SPAN_TILE if options.one_query else tuning.SPAN_TILE
        is_float = visibility.mask_element.is_floating_point
        self.allocate("spans", self.mask_matrices, queries, 4)
        self.add(
            masks.span_kernel,
            self.mask_matrices * ceil_div(queries, height),
            warps=height * width // (16 * WARP),
            mask_strides=self.attention.mask,
            mask_column_stride=visibility.mask_column_stride,
            HEIGHT=height,
            WIDTH=width,
            LOWEST=torch.finfo(visibility.mask_element).min if is_float else 0.0,
        )
        if not options.one_query:
            # If all queries share one row of the mask, only a window can give them different first keys.
            may_differ = self.attention.mask.row != 0 or self.problem.has_left_limit
            is_ordered = may_differ and queries > tuning.MOST_UNORDERED_QUERIES
            self.sizes = self.sizes._replace(has_query_order=Int32(is_ordered))
            self.allocate("query_order", self.mask_matrices, queries)
            programs = self.mask_matrices * options.phases if is_ordered else 0
            self.add(masks.order_kernel, programs, phases=Int32(options.phases))

    def spread_queries(self, tile: Tile) -> int:
        """Returns the most queries that a sequence may have for its splits to be spread over programs."""
        if self.widest_span <= KEYS_PER_SPLIT:
            return 0
        rows = self.sequences.most_queries * self.attention.group_size
        leaves_room = self.query_items(tile) <= self.gpu.multiprocessors * tuning.RESIDENT_PROGRAMS
        if rows <= tuning.ALWAYS_SPREAD_ROWS or (rows <= tuning.MOST_SPREAD_ROWS and leaves_room):
            return self.sequences.most_queries
        # A server decodes some sequences in the same call in which it prefills others.
        return int(self.sequences.most_queries == 1 or "key_lengths" in self.problem.present)

    def packed_programs(self, tile: Tile, slots: int) -> int:
        """Returns the programs of a packed forward pass. They take turns if there are more items."""
        heads, unspread_items = self.packed_heads, self.query_items(tile)
        items_per_slot = ceil_div(self.sizes.spread_queries * heads, tile.height) * (
            self.attention.heads // heads
        )
        resident = self.gpu.multiprocessors * tuning.RESIDENT_PROGRAMS
        most_programs = round_up(max(unspread_items, resident * tuning.TURN_TAKING_WAVES), resident)
        return int(min(max(unspread_items, slots * items_per_slot), most_programs))

    def add_transposed_keys(self, options: Options) -> None:
        """Adds the launch that copies the keys into columns, and lets the later launches read that copy."""
        attention, strides, keys = self.attention, self.attention.key, self.sequences.keys
        # A dim along which the keys are broadcast stays that way.
        batch, heads = attention.batch if strides.batch else 1, attention.key_heads if strides.head else 1
        temporary = self.temporary((batch, heads, options.head_size, keys), attention.element)
        copy, (batch_stride, head_stride, *_) = pointer(temporary, attention.element), temporary.strides
        programs = batch * heads * ceil_div(keys, KEYS_PER_PROGRAM)
        sizes: Any = {"copied_heads": Int32(heads), "SIZE": options.head_size, "WIDTH": options.head_width}
        self.add(transpose_kernel, programs, copy=copy, key_strides=strides, **sizes)
        self.tensors = self.tensors._replace(key=copy)
        copy_strides = Strides(strides.batch and batch_stride, strides.head and head_stride, keys)
        self.strides = self.strides._replace(key=copy_strides)

    def add_prefill(self, programs: int, tile: Tile, options: Options) -> None:
        if (self.attention.visibility.is_causal or options.masked) and not options.dropout:
            self.add_decoding_to_compile()
        # A server's cache is not copied, since most of it may be unused.
        if self.attention.element == torch.float32 and "key_lengths" not in self.problem.present:
            self.add_transposed_keys(options)
            options = replace(options, transposed_keys=True)
        self.add_large(forward_kernel, programs, tile, options, streamed=("key", "value"))

    def add_forward(self, tile: Tile) -> None:
        sequences, heads = self.sequences, self.attention.heads
        options, spread_queries = describe.options_of(self.problem, self.gpu, tile), self.spread_queries(tile)
        splits = ceil_div(self.widest_span, KEYS_PER_SPLIT) if spread_queries else 0
        slots, programs = sequences.number * splits, self.query_items(tile)
        self.sizes = self.sizes._replace(spread_queries=Int32(spread_queries), splits=Int32(splits))
        if spread_queries:
            # Neighbouring heads often lie side by side in memory, and a split is read by few programs.
            self.sizes = self.sizes._replace(band=Int32(max(self.sizes.band, heads)))
        if sequences.is_packed:
            # Unless sequences share pages, their whole splits and their partial last ones fit in these slots.
            whole_splits = sequences.keys // KEYS_PER_SPLIT
            slots = min(slots, whole_splits + min(sequences.number, whole_splits))
            self.add_schedule(tile, tile, slots)
            programs = self.packed_programs(tile, slots)
        else:
            programs *= max(splits, 1)
        if options.masked:
            self.add_spans(options)
        self.allocate("split_totals", slots, heads, spread_queries, options.value_width)
        self.allocate("split_scalars", slots, heads, spread_queries, 2)
        if options.one_query:
            self.add_tiled(decode_kernel, programs, tile, options)
        else:
            self.add_prefill(programs, tile, options)
        # Clearing the options that merging ignores lets more calls share its kernel.
        ignored: Any = dict.fromkeys(
            ("height", "step", "head_size", "head_width", "packed_heads", "phases"), 0
        )
        ignored |= dict.fromkeys(("page_size", "one_query", "masked", "windowed", "softcap"), 0)
        warps = ceil_div(options.value_width, 4 * WARP)
        self.add(
            merge_kernel,
            sequences.number * heads * spread_queries,
            warps,
            OPTIONS=replace(options, **ignored),
        )

    def add_decoding_to_compile(self) -> None:
        """Adds the kernel that would decode after this prefill, as a launch that runs nothing.

        It is then compiled beside the prefill's kernel, and the next call need not wait for it.
        """
        attention = self.attention._replace(sequences=self.sequences._replace(most_queries=1))
        problem = self.problem._replace(attention=attention)
        tile = fitting_tiles(tuning.ONE_QUERY_TILES, problem, self.gpu)[0]
        self.add_tiled(decode_kernel, 0, tile, describe.options_of(problem, self.gpu, tile))

    def add_backward(self, query_tile: Tile, key_tile: Tile) -> None:
        attention, sequences = self.attention, self.sequences
        options = describe.options_of(self.problem, self.gpu, query_tile)
        key_tiles = self.most_tiles(sequences.keys, key_tile.height)
        if sequences.is_packed:
            self.add_schedule(query_tile, key_tile)
        if options.masked:
            self.add_spans(options)
            self.allocate("runs", self.mask_matrices, 2 * sequences.queries + 1)
            self.add(masks.run_kernel, self.mask_matrices)
            ranges = self.mask_matrices * ceil_div(sequences.keys, key_tile.height)
            self.allocate("query_ranges", ranges, 5)
            self.add(masks.query_range_kernel, ranges, tile_height=Int32(key_tile.height))
        self.allocate("query_records", attention.batch, attention.heads, sequences.queries, 4)
        self.add_large(
            query_gradient_kernel, self.query_items(query_tile), query_tile, options, ("key", "value")
        )

        self.sizes = describe.sizes_of(attention, self.gpu, sequences.most_queries * attention.group_size)
        options = describe.options_of(self.problem, self.gpu, key_tile)
        options = replace(options, packed_heads=0, sinks=False, lse_grad=False)  # This kernel ignores them.
        self.add_large(
            key_gradient_kernel, key_tiles * attention.key_heads, key_tile, options, ("query", "grad")
        )
