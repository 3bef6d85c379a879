// Elementwise addition. `out` may be exactly an input, so a thread reads all that it will write
// before it writes.
#include "common/launcher.h"
#include "cuda/add/params.h"
#include "cuda/memory/reader.cuh"

namespace redux::cuda {
namespace {

struct AddArgs : AddParams {
  const void* left;
  const void* right;
  void* out;
};

struct Offsets {
  int64_t left, right, out;
};

// `index` counts units that are `scale[dim]` elements long in the two fastest dims.
REDUX_DEVICE Offsets offsets_of(const AddArgs& p, int64_t index, int scale0, int scale1,
                                int64_t (&place)[kAddRank]) {
  Offsets offsets{};
#pragma unroll
  for (int dim = 0; dim < kAddRank; ++dim) place[dim] = 0;
#pragma unroll
  for (int dim = 0; dim < kAddRank; ++dim) {
    const bool last = dim + 1 == kAddRank || p.geometry.sizes[(dim + 1) % kAddRank] == 1;
    const auto step = last ? Division<int64_t>{0, index} : divide(index, p.units_per_dim[dim]);
    place[dim] = step.remainder * (dim == 0 ? scale0 : dim == 1 ? scale1 : 1);
    offsets.left += place[dim] * p.geometry.left_strides[dim];
    offsets.right += place[dim] * p.geometry.right_strides[dim];
    offsets.out += place[dim] * p.geometry.out_strides[dim];
    if (last) break;
    index = step.quotient;
  }
  return offsets;
}

// A vector, or a single element.
template <class T, int kWidth>
using Unit = std::conditional_t<kWidth == 1, T, Vector>;

// An operand that is broadcast along the fastest dim gives one value to the whole unit.
template <class T, int kWidth>
REDUX_DEVICE Unit<T, kWidth> load_unit(const void* base, int64_t offset, bool broadcast) {
  const T* address = static_cast<const T*>(base) + offset;
  if constexpr (kWidth > 1) {
    return broadcast ? repeated(*address) : load_aligned(reinterpret_cast<const char*>(address));
  } else {
    return *address;
  }
}

template <class T>
REDUX_DEVICE void store_sum(T* out, T left, T right) {
  *out = add_elements(left, right);
}

template <class T>
REDUX_DEVICE void store_sum(T* out, const Vector& left, const Vector& right) {
  T sums[kPerVector<T>];
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) {
    sums[i] = add_elements(element_of<T>(left, i), element_of<T>(right, i));
  }
  store_vectors(out, sums);
}

// A flat add's last elements, which fill no vector.
template <class T>
REDUX_DEVICE void add_past_vectors(const AddArgs& p, int64_t thread) {
  const int64_t at = p.units * kPerVector<T> + thread;
  if (at < p.geometry.sizes[0]) {
    static_cast<T*>(p.out)[at] =
        add_elements(static_cast<const T*>(p.left)[at], static_cast<const T*>(p.right)[at]);
  }
}

// One dim with strides of 1, and an aligned `out`. The inputs start anywhere.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) add_shifted(const __grid_constant__ AddArgs p) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const char* inputs[2] = {static_cast<const char*>(p.left), static_cast<const char*>(p.right)};
  begin_launch(p);
  if (index < p.units) {
    Vector vectors[2][1];
    const auto load = [&](int i) {
      const Reader reader(inputs[i], p.geometry.sizes[0] * sizeof(T), false);
      reader.anywhere<T>(vectors[i], {{inputs[i] + index * kVectorBytes, kVectorBytes}});
    };
    prefetch(inputs[1] +
             index * kVectorBytes);  // Its load comes only after the first's has arrived.
    load(0);
    load(1);
    store_sum(static_cast<T*>(p.out) + index * kPerVector<T>, vectors[0][0], vectors[1][0]);
  }
  add_past_vectors<T>(p, index);
}

// kUnits to a thread, each kWidth elements. A flat launch has one dim, with strides of 1.
template <class T, int kWidth, int kUnits, bool kFlat>
__global__ void __launch_bounds__(kMaxThreads) add_units(const __grid_constant__ AddArgs p) {
  const int64_t first = int64_t(blockIdx.x) * (blockDim.x * kUnits) + threadIdx.x;
  Unit<T, kWidth> left[kUnits], right[kUnits];
  int64_t out_offsets[kUnits];
  begin_launch(p);
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    const int64_t index = first + i * blockDim.x;
    int64_t place[kAddRank];
    const Offsets offsets = kFlat ? Offsets{index * kWidth, index * kWidth, index * kWidth}
                                  : offsets_of(p, index, kWidth, 1, place);
    out_offsets[i] = offsets.out;
    if (index < p.units) {
      left[i] = load_unit<T, kWidth>(p.left, offsets.left, !kFlat && !p.geometry.left_strides[0]);
      right[i] =
          load_unit<T, kWidth>(p.right, offsets.right, !kFlat && !p.geometry.right_strides[0]);
    }
  }
  T* out = static_cast<T*>(p.out);
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    if (first + i * blockDim.x < p.units) store_sum(out + out_offsets[i], left[i], right[i]);
  }
  if constexpr (kFlat && kWidth > 1) add_past_vectors<T>(p, first);
}

constexpr int kTile = 64;

// For a `right` whose fastest dim is dim 1: it is transposed in shared memory. Block: (32, 8).
template <class T>
__global__ void __launch_bounds__(kMaxThreads) add_tiles(const __grid_constant__ AddArgs p) {
  constexpr int kAcross = kTile / kWarp, kDown = kTile / (kMaxThreads / kWarp);
  __shared__ T transposed[kTile][kTile + ceil_div<int>(4, sizeof(T))];
  const AddGeometry& g = p.geometry;
  int64_t place[kAddRank];
  const Offsets tile = offsets_of(p, blockIdx.x, kTile, kTile, place);
  const int size0 = smaller<int64_t>(g.sizes[0] - place[0], kTile);
  const int size1 = smaller<int64_t>(g.sizes[1] - place[1], kTile);
  const int x = threadIdx.x, y = threadIdx.y * kDown;
  const T* left =
      static_cast<const T*>(p.left) + tile.left + x * g.left_strides[0] + y * g.left_strides[1];
  const T* right =
      static_cast<const T*>(p.right) + tile.right + y * g.right_strides[0] + x * g.right_strides[1];
  T* out = static_cast<T*>(p.out) + tile.out + x * g.out_strides[0] + y * g.out_strides[1];
  begin_launch(p);

  T lefts[kDown][kAcross] = {}, rights[kDown][kAcross] = {};
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      if (y + i < size0 && x + j * kWarp < size1) {
        rights[i][j] = right[i * g.right_strides[0] + j * kWarp * g.right_strides[1]];
      }
      if (y + i < size1 && x + j * kWarp < size0) {
        lefts[i][j] = left[i * g.left_strides[1] + j * kWarp * g.left_strides[0]];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) transposed[y + i][x + j * kWarp] = rights[i][j];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      if (y + i < size1 && x + j * kWarp < size0) {
        out[i * g.out_strides[1] + j * kWarp * g.out_strides[0]] =
            add_elements(lefts[i][j], transposed[x + j * kWarp][y + i]);
      }
    }
  }
}

template <class T>
auto kernel_for(AddKernel kernel) -> void (*)(AddArgs) {
  switch (kernel) {
    case AddKernel::kFlatVectors:
      return add_units<T, kPerVector<T>, 1, true>;
    case AddKernel::kFlatShifted:
      return add_shifted<T>;
    case AddKernel::kFlatScalars:
      return add_units<T, 1, 8, true>;
    case AddKernel::kVectors:
      return add_units<T, kPerVector<T>, 2, false>;
    case AddKernel::kScalars:
      return add_units<T, 1, 4, false>;
    case AddKernel::kTiles:
      return add_tiles<T>;
  }
  return nullptr;
}

const char* launch_add(const AddParams& params, void* const* buffers, void* stream) {
  const void* kernel = visit_scalar(params.element, [&](auto tag) {
    return reinterpret_cast<const void*>(kernel_for<typename decltype(tag)::type>(params.kernel));
  });
  AddArgs args{params, buffers[0], buffers[1], buffers[2]};
  return launch(kernel, params.config, &args, stream);
}

const RegisterLauncher add("add", unpacking<AddParams, launch_add>);

}  // namespace
}  // namespace redux::cuda
