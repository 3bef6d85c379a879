// Stands in for the CUDA driver, and keeps what the C++ runtime's Triton launcher passes to it.
#include <stdint.h>
#include <string.h>

struct Config {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  const int32_t* attributes;
  uint32_t attribute_count;
};

int64_t launches, config[5], argument_bytes[128];
char arguments[128][128];

// Writes its own arguments into the tensor map, as 64-bit words.
int cuTensorMapEncodeTiled(int64_t* map, int type, uint32_t rank, void* address, uint64_t* sizes,
                           uint64_t* stride_bytes, uint32_t* box, uint32_t* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  memset(map, 0, 128);
  *map++ = (int64_t)address;
  *map++ = type;
  *map++ = swizzle;
  for (int dim = 0; dim < rank; ++dim) *map++ = sizes[dim];
  for (int dim = 0; dim < rank - 1; ++dim) *map++ = stride_bytes[dim];
  for (int dim = 0; dim < rank; ++dim) *map++ = box[dim];
  return 0;
}

// Copies as many bytes of each argument as the test has set in `argument_bytes`.
int cuLaunchKernelEx(const struct Config* given, void* function, void** addresses, void** extra) {
  const int64_t fields[] = {(int64_t)function, given->grid[0], given->block[0], given->shared_bytes,
                            given->attribute_count};
  memcpy(config, fields, sizeof(fields));
  for (int index = 0; argument_bytes[index]; ++index) {
    memcpy(arguments[index], addresses[index], argument_bytes[index]);
  }
  ++launches;
  return 0;
}
