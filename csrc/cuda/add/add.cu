// The kernels of elementwise addition, and their launcher. params.h says which one serves which
// layout.
//
// An add is bound by memory, so they differ only in how they keep loads wide and coalesced. `out`
// may be the same tensor as an input, so a thread reads every element that it will write before it
// writes any.
//
// A unit is the piece of the result that a kernel indexes: a 16-byte vector, a single element, or a
// square tile. An add is flat if it has one dim, along which every tensor has a stride of 1.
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

// An element's offset in each of the three tensors.
struct Offsets {
  int64_t left, right, out;
};

// Returns the offsets of the first element of unit `index`, and writes that element's `position` in
// each dim. A unit measures `unit_size0` by `unit_size1` elements in the two fastest dims. For
// example, with sizes (8, 3) and units of 4 by 1, dim 0 has two units, and unit 5 is at position
// (4, 2).
REDUX_DEVICE Offsets offsets_of(const AddArgs& args, int64_t index, int unit_size0, int unit_size1,
                                int64_t (&position)[kAddRank]) {
  Offsets offsets{};
#pragma unroll
  for (int dim = 0; dim < kAddRank; ++dim) position[dim] = 0;
#pragma unroll
  for (int dim = 0; dim < kAddRank; ++dim) {
    const bool is_last = dim + 1 == kAddRank || args.geometry.sizes[(dim + 1) % kAddRank] == 1;
    const auto step =
        is_last ? Division<int64_t>{0, index} : divide(index, args.units_per_dim[dim]);
    position[dim] = step.remainder * (dim == 0 ? unit_size0 : dim == 1 ? unit_size1 : 1);
    offsets.left += position[dim] * args.geometry.left_strides[dim];
    offsets.right += position[dim] * args.geometry.right_strides[dim];
    offsets.out += position[dim] * args.geometry.out_strides[dim];
    if (is_last) break;
    index = step.quotient;
  }
  return offsets;
}

// A vector of kWidth elements, or a single element.
template <class T, int kWidth>
using Unit = std::conditional_t<kWidth == 1, T, Vector>;

// Loads a unit. An input that is broadcast along the fastest dim gives one value to the whole unit.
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

// Adds the last elements of a flat add, which fill no whole vector, one per thread.
template <class T>
REDUX_DEVICE void add_tail(const AddArgs& args, int64_t thread) {
  const int64_t index = args.units * kPerVector<T> + thread;
  if (index < args.geometry.sizes[0]) {
    static_cast<T*>(args.out)[index] = add_elements(static_cast<const T*>(args.left)[index],
                                                    static_cast<const T*>(args.right)[index]);
  }
}

// A flat add with an aligned `out`, whose inputs start anywhere. Each thread writes one vector, and
// builds its two input vectors from aligned loads and a shift.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) add_shifted(const __grid_constant__ AddArgs args) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const char* inputs[2] = {static_cast<const char*>(args.left),
                           static_cast<const char*>(args.right)};
  begin_launch(args);  // Waits for the previous kernel, and lets the next one start.
  if (index < args.units) {
    Vector vectors[2][1];
    const auto load = [&](int i) {
      const Reader reader(inputs[i], args.geometry.sizes[0] * sizeof(T), /*evict_first=*/false);
      reader.anywhere<T>(vectors[i], {{inputs[i] + index * kVectorBytes, kVectorBytes}});
    };
    // `load(1)` is issued only after the data of `load(0)` has arrived, so prefetch what it will
    // read.
    prefetch(inputs[1] + index * kVectorBytes);
    load(0);
    load(1);
    store_sum(static_cast<T*>(args.out) + index * kPerVector<T>, vectors[0][0], vectors[1][0]);
  }
  add_tail<T>(args, index);
}

// The general kernel. Each thread takes kUnits units of kWidth elements, blockDim.x units apart, so
// that a warp's loads are coalesced. With kFlat, offsets need no division.
template <class T, int kWidth, int kUnits, bool kFlat>
__global__ void __launch_bounds__(kMaxThreads) add_units(const __grid_constant__ AddArgs args) {
  const int64_t first = int64_t(blockIdx.x) * (blockDim.x * kUnits) + threadIdx.x;
  Unit<T, kWidth> left[kUnits], right[kUnits];
  int64_t out_offsets[kUnits];
  begin_launch(args);
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    const int64_t index = first + i * blockDim.x;
    int64_t position[kAddRank];
    const Offsets offsets = kFlat ? Offsets{index * kWidth, index * kWidth, index * kWidth}
                                  : offsets_of(args, index, kWidth, /*unit_size1=*/1, position);
    out_offsets[i] = offsets.out;
    if (index < args.units) {
      left[i] =
          load_unit<T, kWidth>(args.left, offsets.left, !kFlat && !args.geometry.left_strides[0]);
      right[i] = load_unit<T, kWidth>(args.right, offsets.right,
                                      !kFlat && !args.geometry.right_strides[0]);
    }
  }
  T* out = static_cast<T*>(args.out);
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    if (first + i * blockDim.x < args.units) store_sum(out + out_offsets[i], left[i], right[i]);
  }
  if constexpr (kFlat && kWidth > 1) add_tail<T>(args, first);
}

constexpr int kTile = 64;

// Adds a `right` whose fastest dim is dim 1, while that of `out` is dim 0. A block of (32, 8)
// threads takes one tile of kTile by kTile elements. It reads each input along its own fastest dim,
// and transposes `right` in shared memory.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) add_tiles(const __grid_constant__ AddArgs args) {
  constexpr int kAcross = kTile / kWarp, kDown = kTile / (kMaxThreads / kWarp);
  // Each row is padded by one bank, so that reading down a column causes no bank conflict.
  __shared__ T transposed[kTile][kTile + ceil_div<int>(4, sizeof(T))];
  const auto& [sizes, left_strides, right_strides, out_strides] = args.geometry;
  int64_t position[kAddRank];
  const Offsets tile = offsets_of(args, blockIdx.x, kTile, kTile, position);
  const int size0 = smaller<int64_t>(sizes[0] - position[0], kTile);
  const int size1 = smaller<int64_t>(sizes[1] - position[1], kTile);
  const int x = threadIdx.x, y = threadIdx.y * kDown;
  const T* left =
      static_cast<const T*>(args.left) + tile.left + x * left_strides[0] + y * left_strides[1];
  const T* right =
      static_cast<const T*>(args.right) + tile.right + y * right_strides[0] + x * right_strides[1];
  T* out = static_cast<T*>(args.out) + tile.out + x * out_strides[0] + y * out_strides[1];
  begin_launch(args);

  T lefts[kDown][kAcross] = {}, rights[kDown][kAcross] = {};
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      if (y + i < size0 && x + j * kWarp < size1) {
        rights[i][j] = right[i * right_strides[0] + j * kWarp * right_strides[1]];
      }
      if (y + i < size1 && x + j * kWarp < size0) {
        lefts[i][j] = left[i * left_strides[1] + j * kWarp * left_strides[0]];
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
        out[i * out_strides[1] + j * kWarp * out_strides[0]] =
            add_elements(lefts[i][j], transposed[x + j * kWarp][y + i]);
      }
    }
  }
}

template <class T>
auto kernel_for(AddKernel kernel) -> void (*)(AddArgs) {
  switch (kernel) {
    case AddKernel::kFlatVectors:
      return add_units<T, kPerVector<T>, /*kUnits=*/1, /*kFlat=*/true>;
    case AddKernel::kFlatShifted:
      return add_shifted<T>;
    case AddKernel::kFlatScalars:
      return add_units<T, /*kWidth=*/1, /*kUnits=*/8, /*kFlat=*/true>;
    case AddKernel::kVectors:
      return add_units<T, kPerVector<T>, /*kUnits=*/2, /*kFlat=*/false>;
    case AddKernel::kScalars:
      return add_units<T, /*kWidth=*/1, /*kUnits=*/4, /*kFlat=*/false>;
    case AddKernel::kTiles:
      return add_tiles<T>;
  }
  return nullptr;
}

// The launcher. Its buffers are `left`, `right` and `out`.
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
