// Matrix products on the CPU. A task is a tile of the result, whose sums are carried along the
// whole shared dim, so that no way of cutting the work changes a bit.
#include "cpu/matrices/matrices.h"
#include "cpu/products/params.h"
#include "cpu/room.h"

namespace redux::cpu {
namespace {

// The sums of a tile, and a block of the right operand, both stay in the L2 cache.
constexpr int64_t kSumsBytes = 384 << 10, kRightBytes = 256 << 10;
constexpr int64_t kTileColumns = 256;
// With so few rows the right operand is hardly reused, and is best read in long pieces.
constexpr int64_t kFewRows = 24, kFewRowsTileColumns = 2048;
// Of the left operand at a time: whole register tiles.
constexpr int64_t kStripRows = 24;

// Rows a power of two apart would compete for a few sets of the cache.
int64_t pitch_of(int64_t columns) {
  return columns <= 64 ? round_up(columns, kLanes) : round_up(columns, 16) | 16;
}

template <class T>
class Tiles {
 public:
  Tiles(const Product& p, void* const* buffers) : p_(p), buffers_(buffers) {
    const int64_t widest = p.rows <= kFewRows ? kFewRowsTileColumns : kTileColumns;
    across_ = ceil_div(p.columns, widest);
    const int64_t row_bytes = pitch_of(ceil_div(p.columns, across_)) * sizeof(T);
    down_ = ceil_div(p.rows, std::max(kSumsBytes / row_bytes, kStripRows));
    // Few tasks are cut further, until the threads can share them evenly.
    const int64_t threads = thread_count();
    while (count() % threads != 0 && count() < 4 * threads) {
      ++(p.rows / down_ > p.columns / across_ ? down_ : across_);
    }
    height_ = std::min(round_up(ceil_div(p.rows, down_), kStripRows), p.rows);
    width_ = std::min(round_up(ceil_div(p.columns, across_), 64), p.columns);
    down_ = ceil_div(p.rows, height_), across_ = ceil_div(p.columns, width_);
    pitch_ = pitch_of(width_);
    const int64_t deepest = kRightBytes / (round_up(width_, 16) * sizeof(T));
    depth_ = std::clamp<int64_t>(ceil_div(p.depth, ceil_div(p.depth + 1, deepest)), 1, kRun);
    depth_ = round_up(depth_, 16);
  }

  const char* run() const {
    const bool has_second = p_.depth > kRun || p_.bias.place >= 0;
    const int64_t room = depth_ * pitch_ + strip_size() + (1 + has_second) * height_ * pitch_;
    return for_each_task<T>(count(), height_ * pitch_ * (p_.depth / 16 + 1), room,
                            [&](int64_t task, T* room) { run_tile(task, room); });
  }

 private:
  int64_t count() const { return p_.outer * p_.inner * down_ * across_; }
  int64_t strip_size() const { return 2 * kStripRows * pitch_of(depth_); }

  View matrix(const Matrices& all, int64_t index) const {
    const View first{buffers_[all.place], p_.element, all.row_stride, all.column_stride};
    return first.moved(all.offset(index, p_.inner));
  }

  // Each element of the left operand is broadcast, so it only has to be of T and in the cache.
  void multiply_block(View left, View right, View sums, int64_t rows, int64_t columns,
                      int64_t depth, bool carry, T* strip) const {
    const bool transposed = left.column_stride > left.row_stride && rows > 1;
    const bool in_place = !transposed && left.dtype == kDtype<T>;
    const int64_t step = transposed ? 2 * kStripRows : kStripRows;
    const View staged =
        transposed ? view_of(strip, step).transposed() : view_of(strip, pitch_of(depth));
    for (int64_t row = 0; row < rows; row += step) {
      const int64_t count = std::min(step, rows - row);
      if (!in_place) copy(left.from(row, 0), staged, count, depth);
      multiply<T>(in_place ? left.from(row, 0) : staged, right, sums.from(row, 0), count, columns,
                  depth, carry);
    }
  }

  void scale(T* tile, int64_t rows, int64_t columns, T factor) const {
    for (int64_t i = 0; i < rows && factor != 1; ++i) {
      for (int64_t j = 0; j < columns; ++j) tile[i * pitch_ + j] *= factor;
    }
  }

  void run_tile(int64_t task, T* room) const {
    const int64_t index = task / (down_ * across_);
    const int64_t row = task % down_ * height_, column = task / down_ % across_ * width_;
    const int64_t rows = std::min(height_, p_.rows - row);
    const int64_t columns = std::min(width_, p_.columns - column),
                  lanes = round_up(columns, kLanes);
    const View left = matrix(p_.left, index).from(row, 0);
    const View right = matrix(p_.right, index).from(0, column);
    T *const block = room, *const strip = block + depth_ * pitch_;
    T *const total = strip + strip_size(), *const second = total + height_ * pitch_;
    const auto add_second = [&](int64_t second_pitch) {
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < columns; ++j) total[i * pitch_ + j] += second[i * second_pitch + j];
      }
    };

    const bool in_place = p_.rows <= kFewRows && right.dtype == kDtype<T> &&
                          right.column_stride == 1 && lanes == columns;
    // What the spare lanes hold is dropped, but a denormal there would be slow.
    if (lanes > columns) std::fill_n(block, depth_ * pitch_, T(0));
    if (p_.depth == 0) std::fill_n(total, rows * pitch_, T(0));
    for (int64_t run = 0; run < p_.depth; run += kRun) {
      const int64_t end = std::min(run + kRun, p_.depth);
      for (int64_t k = run; k < end; k += depth_) {
        const int64_t depth = std::min(depth_, end - k);
        if (!in_place) copy(right.from(k, 0), view_of(block, pitch_), depth, columns);
        multiply_block(left.from(0, k), in_place ? right.from(k, 0) : view_of(block, pitch_),
                       view_of(run == 0 ? total : second, pitch_), rows, lanes, depth, k > run,
                       strip);
      }
      if (run > 0) add_second(pitch_);
    }
    scale(total, rows, columns, p_.alpha);
    if (p_.bias.place >= 0) {
      const View bias = matrix(p_.bias, index).from(row, column);
      const int64_t bias_rows = bias.row_stride == 0 ? 1 : rows;
      copy(bias, view_of(second, pitch_), bias_rows, columns);
      scale(second, bias_rows, columns, p_.beta);
      add_second(bias.row_stride == 0 ? 0 : pitch_);
    }
    copy(view_of(total, pitch_), matrix(p_.out, index).from(row, column), rows, columns);
  }

  const Product& p_;
  void* const* buffers_;
  int64_t down_, across_, height_, width_, depth_, pitch_;
};

const char* run_product(const ProductParams& params, void* const* buffers, void*) {
  const Product& p = params.product;
  return p.element == Scalar::kF64 ? Tiles<double>(p, buffers).run()
                                   : Tiles<float>(p, buffers).run();
}

const RegisterLauncher launcher("product", unpacking<ProductParams, run_product>);

}  // namespace
}  // namespace redux::cpu
