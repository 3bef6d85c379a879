// Implements the copies of staging.h. In decoding, each key is used for only a few queries, so
// these loops take much of the time. With AVX2 they convert and transpose in registers.
#include "cpu/attention/staging.h"

namespace redux::cpu {
namespace {

// While a row is copied, the one this many places later is fetched into the cache. The hardware
// would not predict it if the rows are far apart, or lie in pages.
constexpr int64_t kRowsAhead = 8;

// The rows to copy. `upcoming[i]` is the row to fetch while row i is copied.
struct RowList {
  const void *const *addresses, *const *upcoming;
  int64_t count, size;
};

// The addresses of a block of rows and of those that follow it, up to `end`. The last address is
// repeated to fill the list, so that every entry may be read.
class BlockAddresses {
 public:
  BlockAddresses(const Rows& source, Range rows, int64_t end) : count_(rows.size()) {
    const int64_t wanted = round_up(count_, kLanes) + kRowsAhead;
    // A block that ends within a vector repeats its own last row, and looks no further.
    const Range listed = count_ % kLanes ? rows : Range{rows.first, end}.part(rows.first, wanted);
    source.list_addresses(listed, addresses_);
    std::fill(addresses_ + listed.size(), addresses_ + wanted, addresses_[listed.size() - 1]);
  }

  RowList rows_of_size(int64_t size) const {
    return {addresses_, addresses_ + kRowsAhead, count_, size};
  }

 private:
  int64_t count_;
  const void* addresses_[kKeysPerBlock + kRowsAhead];
};

// Copies each row's elements from `first` on. Element i of row r goes to
// `target[r * row_step + i * element_step]`.
template <class Element, class T>
void copy_elements(RowList rows, int64_t first, T* target, int64_t row_step, int64_t element_step) {
  if (first == rows.size) return;
  for (int64_t row = 0; row < rows.count; ++row) {
    const Element* const source = static_cast<const Element*>(rows.addresses[row]);
    for (int64_t i = first; i < rows.size; ++i) {
      target[row * row_step + i * element_step] = T(source[i]);
    }
  }
}

#ifdef REDUX_F16C
REDUX_F16C inline __m256 load_eight(const float* source) { return _mm256_loadu_ps(source); }
REDUX_F16C inline __m256 load_eight(const Half* source) { return widen_eight(source); }
REDUX_F16C inline __m256 load_eight(const BFloat16* source) {
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

// Copies the rows in whole vectors, and returns how many elements of each it has copied.
template <class Element>
REDUX_F16C int64_t copy_vectors(RowList rows, float* target, int64_t pitch) {
  const int64_t size = rows.size / 8 * 8;
  for (int64_t row = 0; row < rows.count; ++row, target += pitch) {
    const Element* const source = static_cast<const Element*>(rows.addresses[row]);
    prefetch(rows.upcoming[row], rows.size * sizeof(Element));
    REDUX_UNROLL
    for (int64_t i = 0; i < size; i += 8) _mm256_storeu_ps(target + i, load_eight(source + i));
  }
  return size;
}

// Loads four 32-bit words from each of eight rows, `offset` bytes after their starts. `words[i]`
// gets word i of all eight.
REDUX_F16C inline void load_transposed(const char* const* rows, int64_t offset, __m256* words) {
  for (int i = 0; i < 4; ++i) {
    words[i] = _mm256_loadu2_m128(reinterpret_cast<const float*>(rows[i + 4] + offset),
                                  reinterpret_cast<const float*>(rows[i] + offset));
  }
  // Each round interleaves the first two vectors with the last two. matrices/copy.cpp shows how.
  for (int round = 0; round < 2; ++round) {
    const __m256 a = words[0], b = words[1], c = words[2], d = words[3];
    words[0] = _mm256_unpacklo_ps(a, c), words[1] = _mm256_unpackhi_ps(a, c);
    words[2] = _mm256_unpacklo_ps(b, d), words[3] = _mm256_unpackhi_ps(b, d);
  }
}

// Stores eight words as floats. A word of 16-bit floats has two, which go to successive rows.
template <class Element>
REDUX_F16C inline void store_words(__m256 words, float* target, int64_t pitch) {
  const __m256i bits = _mm256_castps_si256(words);
  if constexpr (std::is_same_v<Element, float>) {
    _mm256_storeu_ps(target, words);
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    const __m256i upper = _mm256_and_si256(bits, _mm256_set1_epi32(0xffff0000));
    _mm256_storeu_ps(target, _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16)));
    _mm256_storeu_ps(target + pitch, _mm256_castsi256_ps(upper));
  } else {
    // Gather the words' first halves in the lower 16 bytes, and their second halves in the upper.
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i sorted = _mm256_permute4x64_epi64(
        _mm256_shuffle_epi8(bits, _mm256_broadcastsi128_si256(order)), 0b11'01'10'00);
    _mm256_storeu_ps(target, _mm256_cvtph_ps(_mm256_castsi256_si128(sorted)));
    _mm256_storeu_ps(target + pitch, _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1)));
  }
}

// Copies the rows into columns, 16 bytes of eight rows at a time. Returns how many elements of each
// row it has copied. `rows.count` must be a multiple of eight.
template <class Element>
REDUX_F16C int64_t transpose_vectors(RowList rows, float* target, int64_t pitch) {
  constexpr int64_t kPerWord = 4 / sizeof(Element), kPerStep = 4 * kPerWord;
  const int64_t size = rows.size / kPerStep * kPerStep;
  for (int64_t row = 0; row < rows.count; row += 8) {
    const char* sources[8];
    for (int i = 0; i < 8; ++i) {
      sources[i] = static_cast<const char*>(rows.addresses[row + i]);
      prefetch(rows.upcoming[row + i], rows.size * sizeof(Element));
    }
    float* next = target + row;
    for (int64_t first = 0; first < size; first += kPerStep) {
      __m256 words[4];
      load_transposed(sources, first * sizeof(Element), words);
      for (int i = 0; i < 4; ++i, next += kPerWord * pitch) {
        store_words<Element>(words[i], next, pitch);
      }
    }
  }
  return size;
}
#endif

// Copies the rows into the rows of `target` or, with kTransposes, into its columns.
template <bool kTransposes, class Element, class T>
void copy_rows_of(RowList rows, Matrix<T>& target) {
  int64_t copied = 0;
#ifdef REDUX_F16C
  if constexpr (std::is_same_v<T, float>) {
    const auto loop = kTransposes ? transpose_vectors<Element> : copy_vectors<Element>;
    if (has_f16c()) copied = loop(rows, target[0], target.pitch);
  }
#endif
  if constexpr (kTransposes) {
    copy_elements<Element>(rows, copied, target[0], /*row_step=*/1, target.pitch);
  } else {
    copy_elements<Element>(rows, copied, target[0], target.pitch, /*element_step=*/1);
    for (int64_t row = 0; row < rows.count && rows.size < target.padded_columns; ++row) {
      std::fill(target[row] + rows.size, target[row] + target.padded_columns, T(0));
    }
  }
}

// Calls `copy_rows_of` for the type that `element` names.
template <bool kTransposes, class T>
void copy_rows(RowList rows, Scalar element, Matrix<T>& target) {
  if constexpr (std::is_same_v<T, float>) {
    if (element == Scalar::kF16) return copy_rows_of<kTransposes, Half>(rows, target);
    if (element == Scalar::kBF16) return copy_rows_of<kTransposes, BFloat16>(rows, target);
  }
  copy_rows_of<kTransposes, T>(rows, target);
}

}  // namespace

template <class T>
void stage_rows(const void* const* addresses, Scalar element, int64_t count, Matrix<T>& target) {
  copy_rows</*kTransposes=*/false>({addresses, addresses, count, target.columns}, element, target);
}

template <class T>
void stage_block(const Rows& source, Range rows, int64_t end, Matrix<T>& target) {
  const BlockAddresses block(source, rows, end);
  copy_rows</*kTransposes=*/false>(block.rows_of_size(target.columns), source.element, target);
}

template <class T>
void stage_block_transposed(const Rows& source, Range rows, int64_t end, int64_t size,
                            Matrix<T>& target) {
  const BlockAddresses block(source, rows, end);
  RowList list = block.rows_of_size(size);
  list.count = round_up(list.count, kLanes);
  copy_rows</*kTransposes=*/true>(list, source.element, target);
}

template void stage_rows(const void* const*, Scalar, int64_t, Matrix<float>&);
template void stage_rows(const void* const*, Scalar, int64_t, Matrix<double>&);
template void stage_block(const Rows&, Range, int64_t, Matrix<float>&);
template void stage_block(const Rows&, Range, int64_t, Matrix<double>&);
template void stage_block_transposed(const Rows&, Range, int64_t, int64_t, Matrix<float>&);
template void stage_block_transposed(const Rows&, Range, int64_t, int64_t, Matrix<double>&);

}  // namespace redux::cpu
