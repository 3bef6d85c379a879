// The general kernel for matrix products on the CPU, and the grouped product, which calls it.
//
// The result is cut into tiles, and each thread takes one tile at a time. One thread accumulates a
// tile's sums along all of `depth`, the dim that the operands share, so the tiling changes no bit.
// `depth` is cut into runs of kRunLength, whose sums are added from left to right (product.h). Each
// run is read in blocks that fit the cache.
#include "cpu/products/product.h"
#include "cpu/scratch.h"

namespace redux::cpu {
namespace {

// These sizes let a tile's sums and a block of the right operand both stay in the L2 cache.
constexpr int64_t kSumsBytes = 384 << 10, kRightBlockBytes = 256 << 10;
constexpr int64_t kTileColumns = 256;
// With at most kFewRows rows, the right operand is hardly reused, and is best read in long rows.
constexpr int64_t kFewRows = 24, kFewRowsTileColumns = 2048;
// The left operand is taken in strips of this many rows. It is a multiple of the heights of the
// register tiles in matrices/multiply.cpp.
constexpr int64_t kStripRows = 24;

// Returns the pitch (the row stride) for a matrix in temporary memory. Rows that are a power of two
// apart would compete for a few cache sets, so a long row gets an odd multiple of 16. For example,
// 256 columns get a pitch of 272.
int64_t pitch_of(int64_t columns) {
  return columns <= 64 ? round_up(columns, kLanes) : round_up(columns, 16) | 16;
}

// Computes a product in T, which is float or double. The constructor chooses the size of the tiles.
// The result must not be empty, but `depth` may be 0.
template <class T>
class TiledProduct {
 public:
  explicit TiledProduct(const Product& product) : product_(product) {
    const int64_t rows = product.rows, columns = product.columns;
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
    const int64_t blocks = ceil_div(product.depth + 1, deepest);
    block_depth_ =
        round_up(std::clamp<int64_t>(ceil_div(product.depth, blocks), 1, kRunLength), 16);
  }

  // Returns null, or an error message.
  const char* run() const {
    const int64_t tiles_of_sums = product_.depth > kRunLength || product_.bias_data ? 2 : 1;
    const int64_t scratch_size = (block_depth_ + tiles_of_sums * height_) * pitch_ + strip_size();
    // A tile's cost decides how many threads are worth using. It counts 16 multiply-adds as one
    // element, since they are vectorized.
    return for_each_task<T>(
        tile_count(), /*elements_per_task=*/height_ * pitch_ * (product_.depth / 16 + 1),
        scratch_size, [&](int64_t tile, T* scratch) { run_tile(tile, scratch); });
  }

 private:
  int64_t tile_count() const {
    return product_.outer * product_.inner * tiles_down_ * tiles_across_;
  }
  // This has room for the taller strips of a column-major operand (see `multiply_block`).
  int64_t strip_size() const { return 2 * kStripRows * pitch_of(block_depth_); }

  // Computes `multiply` (matrices.h) for a left operand of any dtype and layout. Its elements are
  // broadcast one at a time, so they only have to be of type T and in the cache. If the operand has
  // another dtype or is column-major, each strip of it is first copied to `strip`.
  void multiply_block(View left, View right, View sums, int64_t rows, int64_t columns,
                      int64_t depth, bool accumulate, T* strip) const {
    const bool is_transposed = left.column_stride > left.row_stride && rows > 1;
    const bool in_place = !is_transposed && left.dtype == kDtype<T>;
    // A column-major strip is twice as tall, so that it is copied in longer contiguous pieces.
    const int64_t strip_rows = is_transposed ? 2 * kStripRows : kStripRows;
    const View staged =
        is_transposed ? view_of(strip, strip_rows).transposed() : view_of(strip, pitch_of(depth));
    for (int64_t row = 0; row < rows; row += strip_rows) {
      const int64_t count = std::min(strip_rows, rows - row);
      if (!in_place) copy(left.from(row, 0), staged, count, depth);
      multiply<T>(in_place ? left.from(row, 0) : staged, right, sums.from(row, 0), count, columns,
                  depth, accumulate);
    }
  }

  void scale(T* tile, int64_t rows, int64_t columns, T factor) const {
    for (int64_t i = 0; i < rows && factor != 1; ++i) {
      for (int64_t j = 0; j < columns; ++j) tile[i * pitch_ + j] *= factor;
    }
  }

  // Computes and stores one tile. Tiles are numbered down the result first, then across it, and
  // then through the batch. `scratch` holds a block of the right operand, a strip of the left
  // operand, the tile's total, and an addend for the total, which is a later run's sums or the
  // bias.
  void run_tile(int64_t tile, T* scratch) const {
    const int64_t index = tile / (tiles_down_ * tiles_across_);
    const int64_t row = tile % tiles_down_ * height_;
    const int64_t column = tile / tiles_down_ % tiles_across_ * width_;
    const int64_t rows = std::min(height_, product_.rows - row);
    const int64_t columns = std::min(width_, product_.columns - column);
    const int64_t padded_columns = round_up(columns, kLanes);
    const View left = product_.matrix(product_.left_data, product_.left, index).from(row, 0);
    const View right = product_.matrix(product_.right_data, product_.right, index).from(0, column);
    T *const right_block = scratch, *const strip = right_block + block_depth_ * pitch_;
    T *const total = strip + strip_size(), *const addend = total + height_ * pitch_;
    const auto add_to_total = [&](int64_t addend_pitch) {
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < columns; ++j) total[i * pitch_ + j] += addend[i * addend_pitch + j];
      }
    };

    const bool right_in_place = product_.rows <= kFewRows && right.dtype == kDtype<T> &&
                                right.column_stride == 1 && padded_columns == columns;
    // The sums in the padding columns are discarded, but a denormal there would be slow.
    if (padded_columns > columns) std::fill_n(right_block, block_depth_ * pitch_, T(0));
    if (product_.depth == 0) std::fill_n(total, rows * pitch_, T(0));
    for (int64_t run_start = 0; run_start < product_.depth; run_start += kRunLength) {
      const int64_t run_end = std::min(run_start + kRunLength, product_.depth);
      const View sums = view_of(run_start == 0 ? total : addend, pitch_);
      for (int64_t k = run_start; k < run_end; k += block_depth_) {
        const int64_t depth = std::min(block_depth_, run_end - k);
        const View block = right_in_place ? right.from(k, 0) : view_of(right_block, pitch_);
        if (!right_in_place) copy(right.from(k, 0), block, depth, columns);
        multiply_block(left.from(0, k), block, sums, rows, padded_columns, depth,
                       /*accumulate=*/k > run_start, strip);
      }
      if (run_start > 0) add_to_total(pitch_);
    }
    scale(total, rows, columns, product_.alpha);
    if (product_.bias_data) {
      const View bias = product_.matrix(product_.bias_data, product_.bias, index).from(row, column);
      const int64_t bias_rows = bias.row_stride == 0 ? 1 : rows;
      copy(bias, view_of(addend, pitch_), bias_rows, columns);
      scale(addend, bias_rows, columns, product_.beta);
      add_to_total(bias.row_stride == 0 ? 0 : pitch_);
    }
    const View out = product_.matrix(product_.out_data, product_.out, index).from(row, column);
    copy(view_of(total, pitch_), out, rows, columns);
  }

  const Product& product_;
  int64_t tiles_down_, tiles_across_, height_, width_, block_depth_, pitch_;
};

// Computes a product either as it is or transposed, whichever is faster. Vectors run along the rows
// of the right operand, so those rows should be contiguous. It first turns the product to have at
// least as many columns as rows. If the right operand's rows are then not contiguous, it turns the
// product the other way, which makes the smaller operand the right one, and so the one to copy.
const char* multiply_in_tiles(Product product) {
  if (product.columns < product.rows) product.transpose();
  if (product.right.column != 1) product.transpose();  // `column` is the stride between columns.
  return product.element == Scalar::kF64 ? TiledProduct<double>(product).run()
                                         : TiledProduct<float>(product).run();
}

const char* run_tiled(const ProductParams& params, void* const* buffers, void* /*stream*/) {
  return multiply_in_tiles({params, buffers});
}

// Checks all the offsets, and then computes one product for each group. Group g is matrix g of the
// inner batch dim, and covers [offsets[g - 1], offsets[g]) of the ragged dim, which is the rows or
// the depth. Group 0 starts at 0. Rows past the last group are not written.
const char* run_grouped(const ProductParams& params, void* const* buffers, void* /*stream*/) {
  const Product groups(params, buffers);
  const auto* const offsets = static_cast<const int32_t*>(buffers[4]);
  const bool cuts_rows = params.ragged == Ragged::kRows;
  for (int64_t group = 0, start = 0; group < params.inner; start = offsets[group++]) {
    if (offsets[group] < start || offsets[group] > (cuts_rows ? params.rows : params.depth)) {
      return "grouped_mm: offsets decrease, or leave the matrix";
    }
  }
  for (int64_t group = 0, start = 0; group < params.inner; start = offsets[group++]) {
    const int64_t row = cuts_rows ? start : 0, k = cuts_rows ? 0 : start;
    Product product = groups;
    product.inner = 1;
    (cuts_rows ? product.rows : product.depth) = offsets[group] - start;
    if (product.rows == 0 || product.columns == 0) continue;
    product.left_data = groups.matrix(groups.left_data, groups.left, group).from(row, k).data;
    product.right_data = groups.matrix(groups.right_data, groups.right, group).from(k, 0).data;
    product.out_data = groups.matrix(groups.out_data, groups.out, group).from(row, 0).data;
    if (const char* error = multiply_in_tiles(product)) return error;
  }
  return nullptr;
}

const RegisterLauncher tiled("tiled_product", unpacking<ProductParams, run_tiled>);
const RegisterLauncher grouped("grouped_product", unpacking<ProductParams, run_grouped>);

}  // namespace
}  // namespace redux::cpu
