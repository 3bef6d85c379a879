// A group of lanes holds a tile of a row in stripes: each lane has one vector of each stripe. Where
// the row is misaligned, they move aligned vectors and pass the overlap to a neighbour, so every
// lane of the warp must take part.
#pragma once

#include "cuda/collectives/warp.cuh"
#include "cuda/memory/writer.cuh"

namespace redux::cuda {

// In elements of the row.
template <int kStripes, int kWidth>
struct Tile {
  int start, lane, lanes;
  int end;  // Of the row. It may lie before the tile, or after.

  REDUX_DEVICE int offset(int stripe) const { return start + (stripe * lanes + lane) * kWidth; }
  REDUX_DEVICE int left(int stripe) const { return end - offset(stripe); }
};

// From the lane `step` further on. The lanes that wrap around get its `wrapped`.
template <int kStep>
REDUX_DEVICE Vector from_neighbour(const uint32_t* own, const uint32_t* wrapped, int lane,
                                   int lanes) {
  const bool wraps = lane == (kStep > 0 ? 0 : lanes - 1);
  Vector vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    vector.word[i] =
        __shfl_sync(~0u, select(wraps, wrapped[i], own[i]), (lane + kStep) & (lanes - 1), lanes);
  }
  return vector;
}

// Elements past the row's end become `padding`. `tensor` spans `bytes`, and nothing else is read.
template <bool kAligned, class T, int kStripes>
REDUX_DEVICE void load_tile(Vector (&vectors)[kStripes], const Tile<kStripes, kPerVector<T>>& tile,
                            const T* row, T padding, const char* tensor, int64_t bytes) {
  const Reader reader(tensor, bytes, false);
  const int skew = kAligned ? 0 : misalignment(reinterpret_cast<const char*>(row));
  const char* const floor = reinterpret_cast<const char*>(row) - skew;
  const int to = skew + tile.end * int(sizeof(T)), last = to & -kVectorBytes;
  const bool near_end =
      !kAligned && (floor < tensor || floor + last + kVectorBytes > tensor + bytes);
  const auto place = [&](int stripe) { return tile.offset(stripe) * int(sizeof(T)); };

  Vector loaded[kStripes + 1];
  const char* address = floor + place(0);
  pin(address);
  // The usual case needs no padding, and its offsets are constants.
  if (kAligned && tile.lanes == kWarp && tile.left(kStripes - 1) > 0) {
#pragma unroll
    for (int s = 0; s < kStripes; ++s)
      vectors[s] = reader.aligned(address + s * kWarp * kVectorBytes);
    return;
  }
#pragma unroll
  for (int s = 0; s < kStripes + !kAligned; ++s) {
    const bool whole = place(s) < (near_end ? last : to) && !(s == 0 && near_end && place(0) == 0);
    loaded[s] = repeated(padding);
    if (whole && (s < kStripes || tile.lane == 0))
      loaded[s] = reader.aligned(address + s * tile.lanes * kVectorBytes);
  }
  if (near_end) {
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const int edge = side * last;
      const Vector vector = load_elements<T, 4>({floor + edge, to - edge, skew - edge});
#pragma unroll
      for (int s = 0; s <= kStripes; ++s) {
        if (place(s) == edge) loaded[s] = vector;
      }
    }
  }
#pragma unroll
  for (int s = 0; s < kStripes; ++s) {
    vectors[s] = loaded[s];
    if constexpr (!kAligned) {
      const Vector next =
          from_neighbour<1>(loaded[s].word, loaded[s + 1].word, tile.lane, tile.lanes);
      vectors[s] = shifted<T>(joined(loaded[s], next), skew);
    }
  }
  if (!kAligned && tile.left(kStripes - 1) < kPerVector<T>) {
#pragma unroll
    for (int s = 0; s < kStripes; ++s)
      vectors[s] = splice(vectors[s], repeated(padding), tile.left(s) * int(sizeof(T)));
  }
}

// `produce(stripe)` gives the Words of a vector that starts within the row. T may be wider or
// narrower than what the tile was loaded from.
template <bool kAligned, class T, int kStripes, int kWidth, class Produce>
REDUX_DEVICE void store_tile(T* row, const Tile<kStripes, kWidth>& tile, Produce produce) {
  constexpr int kSize = sizeof(T), kWords = kWidth * kSize / 4;
  if constexpr (kAligned || kWords < 4) {
    char* const address = reinterpret_cast<char*>(row + tile.offset(0));
#pragma unroll
    for (int s = 0; s < kStripes; ++s) {
      if (tile.left(s) <= 0) continue;
      if constexpr (kAligned) {
        store_words(address + s * tile.lanes * 4 * kWords, produce(s));
      } else {
        store_elements<T>(address + s * tile.lanes * 4 * kWords, produce(s), 0,
                          tile.left(s) * kSize);
      }
    }
  } else {
    // From 1 to 16 bytes, so that the shift is under 16.
    const int skew = misalignment(reinterpret_cast<char*>(row) - 1) + 1;
    char* const address = reinterpret_cast<char*>(row + tile.offset(0)) - skew;
    const int to =
        skew +
        (min(tile.end, tile.start + kStripes * tile.lanes * kWidth) - tile.offset(0)) * kSize;
    Words<kWords> previous{};
#pragma unroll
    for (int s = 0; s <= kStripes; ++s) {
      Words<kWords> own{};
      if (s < kStripes && tile.left(s) > 0) own = produce(s);
      const Vector before = from_neighbour<-1>(own.word + kWords - 4, previous.word + kWords - 4,
                                               tile.lane, tile.lanes);
      const Words<kWords> words = shifted<T>(joined(before, own), kVectorBytes - skew);
      previous = own;
#pragma unroll
      for (int i = 0; i < (s < kStripes ? kWords : 4); i += 4) {
        const Vector vector{
            {words.word[i], words.word[i + 1], words.word[i + 2], words.word[i + 3]}};
        const int at = 4 * (s * tile.lanes * kWords + i),
                  from = s + i == 0 && tile.lane == 0 ? skew : 0;
        if (from == 0 && at + kVectorBytes <= to) {
          store_aligned(address + at, vector);
        } else if (at < to) {
          store_elements<T>(address + at, vector, from, to - at);
        }
      }
    }
  }
}

}  // namespace redux::cuda
