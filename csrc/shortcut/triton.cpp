#include "shortcut/triton.h"

#include <c10/util/SmallVector.h>
#include <dlfcn.h>

#include <cstdint>
#include <cstring>

namespace redux::shortcut {
namespace {

// The driver's types and constants, since this library builds without CUDA's headers.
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

constexpr DriverAttribute kAllowPdl{6, {1}};
constexpr int kMapOfUint16 = 1, kMapOfUint32 = 2, kFetchWholeLines = 2;

template <class Function>
Function* from_driver(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

constexpr int kMostTiled = 3, kHighestRank = 4;

// How the compiler chose to move a tensor with TMA. The box's fastest dim comes first.
struct Tiling {
  int64_t swizzle, element_bytes, box[kHighestRank];
};

// Python fills it in when it loads the kernel, `function` last.
struct Loaded {
  void* function;
  int64_t threads, shared_bytes;
  Tiling tilings[kMostTiled];
};

// Then come the pointers, and the integers. A pointer is a buffer, an offset and a rank, which is 0
// unless TMA moves it; and then so many sizes and strides.
struct Header {
  const Loaded* loaded;
  int64_t programs, pdl, pointers;
};

// Triton gives each kernel a few last arguments, for scratch memory that ours do not use.
constexpr size_t kSpareArguments = 4;

bool encode(TensorMap& map, const Tiling& tiling, int64_t address, int rank, const int64_t* shape) {
  uint64_t sizes[kHighestRank], stride_bytes[kHighestRank];
  uint32_t box[kHighestRank], steps[kHighestRank];
  for (int dim = 0; dim < rank; ++dim) {
    sizes[dim] = shape[rank - 1 - dim];
    stride_bytes[dim] = shape[2 * rank - 1 - dim] * tiling.element_bytes;
    box[dim] = tiling.box[dim];
    steps[dim] = 1;
  }
  static const auto encode_tiled =
      from_driver<int(TensorMap*, int, uint32_t, int64_t, uint64_t*, uint64_t*, uint32_t*,
                      uint32_t*, int, int, int, int)>("cuTensorMapEncodeTiled");
  return encode_tiled(&map, tiling.element_bytes == 2 ? kMapOfUint16 : kMapOfUint32, rank, address,
                      sizes, stride_bytes + 1, box, steps, 0, tiling.swizzle, kFetchWholeLines,
                      0) == 0;
}

}  // namespace

const char* launch_triton(std::string_view params, void* const* buffers, void* stream) {
  Header header;
  std::memcpy(&header, params.data(), sizeof(header));
  const Loaded& loaded = *header.loaded;
  void* function = __atomic_load_n(&loaded.function, __ATOMIC_ACQUIRE);
  if (function == nullptr) return "the kernel is not loaded";

  params.remove_prefix(sizeof(header));
  c10::SmallVector<int64_t, 96> words(params.size() / sizeof(int64_t) + kSpareArguments, 0);
  std::memcpy(words.data(), params.data(), params.size());
  c10::SmallVector<void*, 80> arguments;
  TensorMap maps[kMostTiled];
  int64_t* word = words.begin();
  for (int i = 0; i < header.pointers; ++i) {
    const int64_t buffer = *word++;
    int64_t& address = *word++;
    const int rank = *word++;
    if (buffer >= 0) address += reinterpret_cast<int64_t>(buffers[buffer]);
    if (rank > 0 && !encode(maps[i], loaded.tilings[i], address, rank, word)) return "TMA refuses";
    arguments.push_back(rank > 0 ? static_cast<void*>(&maps[i]) : &address);
    // The kernel takes the sizes in 32 bits, which are a word's first four bytes.
    for (int more = 0; more < 2 * rank; ++more) arguments.push_back(word++);
  }
  while (word != words.end()) arguments.push_back(word++);

  static const auto launch =
      from_driver<int(const DriverConfig*, void*, void**, void**)>("cuLaunchKernelEx");
  const DriverConfig config{{uint32_t(header.programs), 1, 1},
                            {uint32_t(loaded.threads), 1, 1},
                            uint32_t(loaded.shared_bytes),
                            stream,
                            &kAllowPdl,
                            uint32_t(header.pdl)};
  return launch(&config, function, arguments.data(), nullptr) == 0 ? nullptr : "the launch failed";
}

}  // namespace redux::shortcut
