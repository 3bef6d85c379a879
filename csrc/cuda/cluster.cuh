// Sends values from a cluster's blocks to the shared memory of its first (sm_90 and later). The
// cluster's own barrier would also wait for every earlier store to global memory.
#pragma once

#include "cuda/block.cuh"

namespace redux::cuda {
#if __CUDA_ARCH__ >= 900

class Mailbox {
 public:
  // Every thread of the cluster makes one. `bytes` will be sent in all.
  REDUX_DEVICE Mailbox(uint64_t* barrier, int bytes) : barrier_(barrier) {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(own(barrier))
          : "memory");
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(own(barrier)),
                   "r"(bytes)
                   : "memory");
    }
    // A block's shared memory exists only once the block has started.
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }

  // `place` is where the value would go in this block's own shared memory.
  template <class T>
  REDUX_DEVICE void send(T* place, T value) const {
    if constexpr (std::is_class_v<T>) {
      send(&place->value, value.value);
      send(&place->index, value.index);
    } else if constexpr (sizeof(T) == 4) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
              in_first_block(place)),
          "r"(same_bits<uint32_t>(value)), "r"(in_first_block(barrier_))
          : "memory");
    } else {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
              in_first_block(place)),
          "l"(same_bits<uint64_t>(value)), "r"(in_first_block(barrier_))
          : "memory");
    }
  }

  // What `send` moves of a T.
  template <class T>
  static constexpr REDUX_DEVICE int bytes_of() {
    if constexpr (std::is_class_v<T>) {
      return sizeof(T::value) + sizeof(T::index);
    } else {
      return sizeof(T);
    }
  }

  // In the first block.
  REDUX_DEVICE void await() const {
    for (int done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done;"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], 0;"
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(own(barrier_))
          : "memory");
    }
  }

 private:
  static REDUX_DEVICE uint32_t own(const void* place) { return __cvta_generic_to_shared(place); }

  static REDUX_DEVICE uint32_t in_first_block(const void* place) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(address) : "r"(own(place)));
    return address;
  }

  uint64_t* barrier_;
};

#endif
}  // namespace redux::cuda
