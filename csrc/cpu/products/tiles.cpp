// The general kernel for matrix products on the CPU, and the grouped product, which calls it.
// matrices/tiled.h has the loops, and this file tells them where the operands lie.
#include "cpu/products/product.h"

namespace redux::cpu {
namespace {

// The `Operands` of a TiledProduct, for matrices of any dtype and layout.
template <class T>
struct StridedMatrices {
  const Product& product;

  View part_of(void* data, const MatrixStrides& strides, const Part& part) const {
    return product.matrix(data, strides, part.matrix).from(part.row, part.column);
  }

  bool is_column_major() const {
    return product.left.column > product.left.row && product.rows > 1;
  }
  // A column-major strip is twice as tall, so that it is copied in longer contiguous pieces.
  int64_t strip_rows() const { return is_column_major() ? 2 * kStripRows : kStripRows; }

  // The left operand's elements are broadcast one at a time, so they only have to be of type T and
  // in the cache. A strip is copied if it has another dtype or is column-major.
  View left(const Part& part, T* strip) const {
    const View source = part_of(product.left_data, product.left, part);
    if (!is_column_major() && source.dtype == kDtype<T>) return source;
    const View staged = is_column_major() ? view_of(strip, strip_rows()).transposed()
                                          : view_of(strip, pitch_of(part.columns));
    copy(source, staged, part.rows, part.columns);
    return staged;
  }

  View right(const Part& part, View block) const {
    const View source = part_of(product.right_data, product.right, part);
    const bool in_place = product.rows <= kFewRows && source.dtype == kDtype<T> &&
                          source.column_stride == 1 && part.columns % kLanes == 0;
    if (!in_place) copy(source, block, part.rows, part.columns);
    return in_place ? source : block;
  }

  static void scale(View tile, int64_t rows, int64_t columns, T factor) {
    for (int64_t i = 0; i < rows && factor != 1; ++i) {
      T* const row = static_cast<T*>(tile.from(i, 0).data);
      for (int64_t j = 0; j < columns; ++j) row[j] *= factor;
    }
  }

  void finish(const Part& tile, View total, View addend) const {
    scale(total, tile.rows, tile.columns, product.alpha);
    if (product.bias_data) {
      const int64_t bias_rows = product.bias.row == 0 ? 1 : tile.rows;
      copy(part_of(product.bias_data, product.bias, tile), addend, bias_rows, tile.columns);
      scale(addend, bias_rows, tile.columns, product.beta);
      if (product.bias.row == 0) addend.row_stride = 0;
      add_to<T>(total, addend, tile.rows, tile.columns);
    }
    copy(total, part_of(product.out_data, product.out, tile), tile.rows, tile.columns);
  }
};

// Computes a product either as it is or transposed, whichever is faster. Vectors run along the rows
// of the right operand, so those rows should be contiguous. It first turns the product to have at
// least as many columns as rows. If the right operand's rows are then not contiguous, it turns the
// product the other way, which makes the smaller operand the right one, and so the one to copy.
const char* multiply_either_way(Product product) {
  if (product.columns < product.rows) product.transpose();
  if (product.right.column != 1) product.transpose();  // `column` is the stride between columns.
  const ProductSizes sizes{product.outer * product.inner, product.rows, product.columns,
                           product.depth};
  return multiply_in_tiles<StridedMatrices>(product.element, sizes, product);
}

const char* run_tiled(const ProductParams& params, void* const* buffers, void* /*stream*/) {
  return multiply_either_way({params, buffers});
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
    if (const char* error = multiply_either_way(product)) return error;
  }
  return nullptr;
}

const RegisterLauncher tiled("tiled_product", unpacking<ProductParams, run_tiled>);
const RegisterLauncher grouped("grouped_product", unpacking<ProductParams, run_grouped>);

}  // namespace
}  // namespace redux::cpu
