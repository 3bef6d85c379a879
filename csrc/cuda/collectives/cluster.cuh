// Exchanges between the blocks of a cluster, through distributed shared memory (sm_90 and later).
// They use an mbarrier, since the cluster's own barrier also waits for stores to global memory.
#pragma once

#include "cuda/collectives/warp.cuh"

namespace redux::cuda {
#if __CUDA_ARCH__ >= 900

// Receives a known number of T in a block's shared memory, once.
template <class T>
class Inbox {
 public:
  REDUX_DEVICE explicit Inbox(uint64_t* barrier) : barrier_(barrier) {}

  // Every thread of the cluster calls this, and then `sync_cluster`, before any sends.
  REDUX_DEVICE void open(int count) const {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(local(barrier_))
          : "memory");
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(local(barrier_)),
                   "r"(count * bytes_sent(T{}))
                   : "memory");
    }
  }

  // To the same address in the shared memory of `block`.
  template <class Value>
  REDUX_DEVICE void send(Value* address, Value value, int block) const {
    const uint32_t to = remote(address, block), barrier = remote(barrier_, block);
    if constexpr (sizeof(Value) == 4) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
              to),
          "r"(same_bits<uint32_t>(value)), "r"(barrier)
          : "memory");
    } else {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
              to),
          "l"(same_bits<uint64_t>(value)), "r"(barrier)
          : "memory");
    }
  }

  template <class Value>
  REDUX_DEVICE void send(Indexed<Value>* address, Indexed<Value> acc, int block) const {
    send(&address->value, acc.value, block);
    send(&address->index, acc.index, block);
  }

  REDUX_DEVICE void await() const {
    for (int done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done;"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], 0;"
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(local(barrier_))
          : "memory");
    }
  }

 private:
  template <class Value>
  static constexpr REDUX_DEVICE int bytes_sent(Value) {
    return sizeof(Value);
  }

  template <class Value>
  static constexpr REDUX_DEVICE int bytes_sent(Indexed<Value> acc) {
    return sizeof(acc.value) + sizeof(acc.index);
  }

  static REDUX_DEVICE uint32_t local(const void* address) {
    return __cvta_generic_to_shared(address);
  }

  static REDUX_DEVICE uint32_t remote(const void* address, int block) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(local(address)), "r"(block));
    return mapped;
  }

  uint64_t* barrier_;
};

// A block's shared memory exists only once the block has started.
REDUX_DEVICE void sync_cluster() {
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
}

REDUX_DEVICE int warps_in_cluster() { return __clusterSizeInBlocks() * (blockDim.x / kWarp); }

// As `block_reduce`, over all the warps of a cluster, which hold at most 32 chunks. `inbox` and
// `shared` take one Acc from each warp.
template <class Combiner, int kPerChunk, class Acc = typename Combiner::Acc>
REDUX_DEVICE Acc cluster_reduce(Acc warp_total, const Inbox<Acc>& inbox, Acc* shared) {
  const uint32_t lane = threadIdx.x % kWarp, warps = warps_in_cluster();
  const uint32_t warp = (__clusterRelativeBlockRank() * blockDim.x + threadIdx.x) / kWarp;
  if (lane < __clusterSizeInBlocks()) inbox.send(shared + warp, warp_total, lane);
  inbox.await();

  // Every warp does this, so a lane takes a whole chunk to keep it short.
  Acc subtrees[kPerChunk], total = Combiner::identity();
#pragma unroll
  for (uint32_t i = 0, at = lane * kPerChunk; i < kPerChunk; ++i, ++at) {
    subtrees[i] = at < warps ? shared[at] : Combiner::identity();
  }
  const Acc chunk = combine_tree<Combiner>(subtrees);
  if constexpr (Combiner::kOrdered) {
#pragma unroll 4
    for (uint32_t i = 0; i * kPerChunk < warps; ++i) {
      total = Combiner::combine(total, __shfl_sync(~0u, chunk, i));
    }
    return total;
  } else {
    return butterfly<Combiner>(chunk);
  }
}

#endif
}  // namespace redux::cuda
