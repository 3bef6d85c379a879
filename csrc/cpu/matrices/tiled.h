// `TiledProduct`, the loops that matrix products and convolutions share on the CPU.
//
// The result is cut into tiles, and each thread takes one tile at a time. One thread accumulates a
// tile's sums along all of `depth`, the dim that the operands share, so the tiling changes no bit.
// `depth` is cut into runs, whose sums are added from left to right. Each run is read in blocks
// that fit the cache.
#pragma once

#include "cpu/matrices/matrices.h"
#include "cpu/scratch.h"

namespace redux::cpu {

// The usual length of a run. Each run is one chain of fused multiply-adds. This number is part of
// the definition of the result (docs/products.md), so changing it changes bits.
constexpr int64_t kRunLength = 32768;

// With at most kFewRows rows, the right operand is hardly reused, and is best read in long rows.
constexpr int64_t kFewRows = 24;
// The left operand is taken in strips of this many rows. It is a multiple of the heights of the
// register tiles in multiply.cpp.
constexpr int64_t kStripRows = 24;

// Returns the pitch (the row stride) for a matrix in temporary memory. Rows that are a power of two
// apart would compete for a few cache sets, so a long row gets an odd multiple of 16. For example,
// 256 columns get a pitch of 272.
inline int64_t pitch_of(int64_t columns) {
  return columns <= 64 ? round_up(columns, kLanes) : round_up(columns, 16) | 16;
}

// The sizes of a batch of products. The results must not be empty, but `depth` may be 0.
struct ProductSizes {
  int64_t matrices, rows, columns, depth, run_length = kRunLength;
};

// A rectangle in one matrix of a batch.
struct Part {
  int64_t matrix, row, column, rows, columns;
};

// Adds a matrix of T, whose row stride may be 0, to another. Both have contiguous rows.
template <class T>
void add_to(View total, View addend, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    T* const sums = static_cast<T*>(total.from(i, 0).data);
    const T* const terms = static_cast<T*>(addend.from(i, 0).data);
    for (int64_t j = 0; j < columns; ++j) sums[j] += terms[j];
  }
}

// Computes a batch of products in T, which is float or double. `Operands` says where their
// elements lie, with these members:
//
//   int64_t strip_rows()             kStripRows, or twice that.
//   View left(Part, T* strip)        Returns a strip of the left operand in T, with any strides. It
//                                    may be copied to `strip`, which has room for 2 * kStripRows
//                                    rows of `pitch_of(columns)`.
//   View right(Part, View block)     Returns a block of the right operand in T. It is either copied
//                                    to `block`, or has contiguous rows of whole kLanes already.
//   void finish(Part, View total, View spare)   Stores a tile. `spare` is as large as `total`.
template <class T, class Operands>
class TiledProduct {
 public:
  // Chooses the size of the tiles.
  TiledProduct(const ProductSizes& sizes, const Operands& operands)
      : sizes_(sizes), operands_(operands) {
    // These sizes let a tile's sums and a block of the right operand both stay in the L2 cache.
    constexpr int64_t kSumsBytes = 384 << 10, kRightBlockBytes = 256 << 10;
    constexpr int64_t kTileColumns = 256, kFewRowsTileColumns = 2048;
    const int64_t rows = sizes.rows, columns = sizes.columns;
    tiles_across_ = ceil_div(columns, rows <= kFewRows ? kFewRowsTileColumns : kTileColumns);
    const int64_t row_bytes = pitch_of(ceil_div(columns, tiles_across_)) * sizeof(T);
    tiles_down_ = ceil_div(rows, std::max(kSumsBytes / row_bytes, kStripRows));
    // If there are few tiles, cut them further along their longer side, until the threads can share
    // them evenly.
    const int64_t threads = thread_count();
    while (tile_count() % threads != 0 && tile_count() < 4 * threads) {
      ++(rows / tiles_down_ > columns / tiles_across_ ? tiles_down_ : tiles_across_);
    }
    height_ = std::min(round_up(ceil_div(rows, tiles_down_), kStripRows), rows);
    width_ = std::min(round_up(ceil_div(columns, tiles_across_), 64), columns);
    tiles_down_ = ceil_div(rows, height_), tiles_across_ = ceil_div(columns, width_);
    pitch_ = pitch_of(width_);
    // The shared dim is cut into blocks of about equal depth. `+ 1` gives a depth of 0 a block.
    const int64_t deepest = kRightBlockBytes / (round_up(width_, 16) * sizeof(T));
    const int64_t blocks = ceil_div(sizes.depth + 1, deepest);
    block_depth_ =
        round_up(std::clamp<int64_t>(ceil_div(sizes.depth, blocks), 1, sizes.run_length), 16);
  }

  // Returns null, or an error message.
  const char* run() const {
    const int64_t scratch_size = (block_depth_ + 2 * height_) * pitch_ + strip_size();
    // A tile's cost decides how many threads are worth using. It counts 16 multiply-adds as one
    // element, since they are vectorized.
    return for_each_task<T>(
        tile_count(), /*elements_per_task=*/height_ * pitch_ * (sizes_.depth / 16 + 1),
        scratch_size, [&](int64_t tile, T* scratch) { run_tile(tile, scratch); });
  }

 private:
  int64_t tile_count() const { return sizes_.matrices * tiles_down_ * tiles_across_; }
  int64_t strip_size() const { return 2 * kStripRows * pitch_of(block_depth_); }

  // Computes and stores one tile. Tiles are numbered down the result first, then across it, and
  // then through the batch. `scratch` holds a block of the right operand, a strip of the left
  // operand, the tile's total, and the sums of a later run.
  void run_tile(int64_t tile, T* scratch) const {
    const int64_t matrix = tile / (tiles_down_ * tiles_across_);
    const int64_t row = tile % tiles_down_ * height_;
    const int64_t column = tile / tiles_down_ % tiles_across_ * width_;
    const int64_t rows = std::min(height_, sizes_.rows - row);
    const int64_t columns = std::min(width_, sizes_.columns - column);
    const int64_t padded_columns = round_up(columns, kLanes), strip_rows = operands_.strip_rows();
    T *const right_block = scratch, *const strip = right_block + block_depth_ * pitch_;
    const View total = view_of(strip + strip_size(), pitch_), later_sums = total.from(height_, 0);

    // The sums in the padding columns are discarded, but a denormal there would be slow.
    if (padded_columns > columns) std::fill_n(right_block, block_depth_ * pitch_, T(0));
    if (sizes_.depth == 0) std::fill_n(static_cast<T*>(total.data), rows * pitch_, T(0));
    for (int64_t run_start = 0; run_start < sizes_.depth; run_start += sizes_.run_length) {
      const int64_t run_end = std::min(run_start + sizes_.run_length, sizes_.depth);
      const View sums = run_start == 0 ? total : later_sums;
      for (int64_t k = run_start; k < run_end; k += block_depth_) {
        const int64_t depth = std::min(block_depth_, run_end - k);
        const View right =
            operands_.right({matrix, k, column, depth, columns}, view_of(right_block, pitch_));
        for (int64_t i = 0; i < rows; i += strip_rows) {
          const int64_t count = std::min(strip_rows, rows - i);
          multiply<T>(operands_.left({matrix, row + i, k, count, depth}, strip), right,
                      sums.from(i, 0), count, padded_columns, depth, /*accumulate=*/k > run_start);
        }
      }
      if (run_start > 0) add_to<T>(total, later_sums, rows, columns);
    }
    operands_.finish({matrix, row, column, rows, columns}, total, later_sums);
  }

  const ProductSizes sizes_;
  const Operands& operands_;
  int64_t tiles_down_, tiles_across_, height_, width_, block_depth_, pitch_;
};

// Runs a TiledProduct in the arithmetic of this dtype. `Operands<T>` is made from `argument`.
template <template <class> class Operands, class Argument>
const char* multiply_in_tiles(Scalar dtype, const ProductSizes& sizes, const Argument& argument) {
  if (dtype == Scalar::kF64)
    return TiledProduct<double, Operands<double>>(sizes, Operands<double>{argument}).run();
  return TiledProduct<float, Operands<float>>(sizes, Operands<float>{argument}).run();
}

}  // namespace redux::cpu
