// Launches a kernel that Triton has compiled and loaded, directly through the CUDA driver, so that
// the call need not enter Python. A *tiled* tensor is one that the kernel reads or writes through a
// descriptor for TMA, the Tensor Memory Accelerator of sm_90. Those come first among the buffers.
#include "runtime/triton.h"

#include <c10/util/SmallVector.h>
#include <dlfcn.h>

#include <cstdint>
#include <cstring>

namespace redux::runtime {
namespace {

// Copies of the CUDA driver's CUlaunchAttribute, CUlaunchConfig and CUtensorMap, and of some of its
// constants, since this library is built without CUDA's headers.
struct DriverAttribute {
  int32_t id;
  alignas(8) int32_t value[16];
};

struct DriverConfig {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  const DriverAttribute* attributes;
  uint32_t attribute_count;
};

struct alignas(128) TensorMap {
  char opaque[128];
};

// This sets CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, which allows programmatic
// dependent launch (PDL): the kernel may start while the previous one is finishing.
constexpr DriverAttribute kAllowPdl{6, {1}};
// These are values of CUtensorMapDataType and CUtensorMapL2promotion.
constexpr int kMapOfUint16 = 1, kMapOfUint32 = 2, kL2Promotion128Bytes = 2;

template <class Function>
Function* from_driver(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

// A launch must keep within these limits. Nothing here checks them.
constexpr int kMaxTiledTensors = 3, kMaxRank = 4;

// Triton appends a few parameters to every kernel, for scratch memory that our kernels do not use.
// This many zeros are passed for them.
constexpr size_t kSpareArguments = 4;

// The packed parameters are 64-bit words: this header, a Tiling for each tiled tensor, and then the
// kernel's integer arguments, of which a 32-bit one is its word's first four bytes. `programs` is
// the number of blocks, and `pdl` is 0 or 1. `pointers` counts all the buffers, including the tiled
// ones.
struct Header {
  void* function;
  int64_t programs, threads, shared_bytes, pdl, pointers, tiled_tensors;
};

// How TMA moves one tensor, whose elements must have 2 or 4 bytes. `box` is the shape of one tile.
// Each array has `rank` entries, with the slowest dim first, and strides count elements.
struct Tiling {
  int64_t swizzle, element_bytes, rank;
  int64_t *box, *sizes, *strides;
};

// Reads a Tiling, and moves `word` past it.
Tiling read_tiling(int64_t*& word) {
  const int64_t rank = word[2];
  int64_t* const box = word + 3;
  const Tiling tiling{word[0], word[1], rank, box, box + rank, box + 2 * rank};
  word = tiling.strides + rank;
  return tiling;
}

// Describes a tensor to TMA. The driver wants the fastest dim first, and no stride for that dim.
bool encode(TensorMap& map, const Tiling& tiling, void* address) {
  uint64_t sizes[kMaxRank], stride_bytes[kMaxRank];
  uint32_t box[kMaxRank], steps[kMaxRank];
  for (int dim = 0; dim < tiling.rank; ++dim) {
    const int source = tiling.rank - 1 - dim;
    sizes[dim] = tiling.sizes[source];
    stride_bytes[dim] = tiling.strides[source] * tiling.element_bytes;
    box[dim] = tiling.box[source];
    steps[dim] = 1;
  }
  static const auto encode_tiled =
      from_driver<int(TensorMap*, int, uint32_t, void*, uint64_t*, uint64_t*, uint32_t*, uint32_t*,
                      int, int, int, int)>("cuTensorMapEncodeTiled");
  const int type = tiling.element_bytes == 2 ? kMapOfUint16 : kMapOfUint32;
  return encode_tiled(&map, type, tiling.rank, address, sizes, stride_bytes + 1, box, steps,
                      /*interleave=*/0, tiling.swizzle, kL2Promotion128Bytes, /*oobFill=*/0) == 0;
}

}  // namespace

const char* launch_triton(std::string_view params, void* const* buffers, void* stream) {
  Header header;
  std::memcpy(&header, params.data(), sizeof(header));
  if (header.programs == 0) return nullptr;
  params.remove_prefix(sizeof(header));
  c10::SmallVector<int64_t, 96> words(params.size() / sizeof(int64_t) + kSpareArguments, 0);
  std::memcpy(words.data(), params.data(), params.size());

  // The driver takes the address of each of the kernel's arguments.
  c10::SmallVector<const void*, 80> arguments;
  TensorMap maps[kMaxTiledTensors];
  int64_t* word = words.begin();
  for (int index = 0; index < header.tiled_tensors; ++index) {
    const Tiling tiling = read_tiling(word);
    if (!encode(maps[index], tiling, buffers[index])) return "TMA refuses the tensor";
    arguments.push_back(&maps[index]);
    // The kernel takes each size in 32 bits, which are its word's first four bytes.
    for (int dim = 0; dim < tiling.rank; ++dim) arguments.push_back(&tiling.sizes[dim]);
    for (int dim = 0; dim < tiling.rank; ++dim) arguments.push_back(&tiling.strides[dim]);
  }
  for (int index = header.tiled_tensors; index < header.pointers; ++index) {
    arguments.push_back(&buffers[index]);
  }
  while (word != words.end()) arguments.push_back(word++);

  static const auto launch =
      from_driver<int(const DriverConfig*, void*, const void**, void**)>("cuLaunchKernelEx");
  const DriverConfig config{{uint32_t(header.programs), 1, 1},
                            {uint32_t(header.threads), 1, 1},
                            uint32_t(header.shared_bytes),
                            stream,
                            &kAllowPdl,
                            /*attribute_count=*/uint32_t(header.pdl)};
  const int error = launch(&config, header.function, arguments.data(), /*extra=*/nullptr);
  return error == 0 ? nullptr : "the launch failed";
}

}  // namespace redux::runtime
