// Exchanges between the blocks of a cluster, through distributed shared memory (sm_90 and later).
// An Inbox uses an mbarrier, since the cluster's own barrier also waits for stores to global
// memory.
#pragma once

#include "cuda/collectives/warp.cuh"

namespace redux::cuda {
#if __CUDA_ARCH__ >= 900

// An address in this block's shared memory, as PTX takes it, and the same place in another block's.
REDUX_DEVICE uint32_t local(const void* address) { return __cvta_generic_to_shared(address); }

REDUX_DEVICE uint32_t remote(const void* address, int block) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(local(address)), "r"(block));
  return mapped;
}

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

  uint64_t* barrier_;
};

#endif

// A block's shared memory exists only once the block has started.
REDUX_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
#endif
}

// This block's cluster. A launch with none, as any is before sm_90, has clusters of one block.
struct Cluster {
  int blocks = 1, rank = 0;

  REDUX_DEVICE explicit Cluster(int launched) {
#if __CUDA_ARCH__ >= 900
    if (launched > 1) blocks = launched, rank = __clusterRelativeBlockRank();
#endif
  }

  REDUX_DEVICE uint32_t index() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) return __clusterIdx().x;
#endif
    return blockIdx.x;
  }

  // The two halves of `sync_cluster`.
  REDUX_DEVICE void announce_start() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) __cluster_barrier_arrive_relaxed();
#endif
  }

  REDUX_DEVICE void await_starts() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) __cluster_barrier_wait();
#endif
  }

  // To the same address in each block's shared memory. They may read it after `sync_memory`.
  REDUX_DEVICE void store_in_all(float* address, float value) const {
    if (blocks == 1) *address = value;
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
    for (int block = 0; block < blocks && blocks > 1; ++block) {
      asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(remote(address, block)), "f"(value)
                   : "memory");
    }
#endif
  }

  REDUX_DEVICE void sync_memory() const {
    if (blocks == 1) return __syncthreads();
#if __CUDA_ARCH__ >= 900
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
#endif
  }
};

// A reduction across a cluster, in the fixed order, of equal subtrees that any of its warps supply.
// They make at most 32 chunks. A lone block may use it again and again, and a cluster once.
struct ClusterReduce {
  struct Memory {
    __align__(16) float subtrees[256];
    uint64_t barrier;
    float total;
  };

  Memory& shared;
  Cluster cluster;
  int receivers;  // Only so many blocks, from the first, get the total.

  // In a cluster, every thread calls this, and then `sync_cluster`, before any adds.
  REDUX_DEVICE void open(int count) const {
#if __CUDA_ARCH__ >= 900
    Inbox<float>(&shared.barrier).open(count);
#endif
  }

  // By a whole warp.
  REDUX_DEVICE void add(int index, float subtree) const {
    const int lane = threadIdx.x % kWarp;
    if (lane >= receivers) return;
#if __CUDA_ARCH__ >= 900
    if (cluster.blocks > 1)
      return Inbox<float>(&shared.barrier).send(shared.subtrees + index, subtree, lane);
#endif
    shared.subtrees[index] = subtree;
  }

  // Every thread gets `earlier`, with the chunks of the `count` subtrees added to it in turn.
  template <class Combiner, int kPerChunk>
  REDUX_DEVICE float total(float earlier, int count) const {
    if (cluster.rank >= receivers) return earlier;
    if (cluster.blocks == 1) __syncthreads();
    if (threadIdx.x < kWarp) {
#if __CUDA_ARCH__ >= 900
      if (cluster.blocks > 1) Inbox<float>(&shared.barrier).await();
#endif
      float subtrees[kPerChunk];
#pragma unroll
      for (int i = 0, at = threadIdx.x * kPerChunk; i < kPerChunk; ++i, ++at)
        subtrees[i] = at < count ? shared.subtrees[at] : Combiner::identity();
      const float chunk = combine_tree<Combiner>(subtrees);
      if constexpr (Combiner::kOrdered) {
#pragma unroll 1
        for (int first = 0; first * kPerChunk < count; first += 8) {
#pragma unroll
          for (int i = 0; i < 8; ++i)
            earlier = Combiner::combine(earlier, __shfl_sync(~0u, chunk, first + i));
        }
      } else {
        earlier = Combiner::combine(earlier, butterfly<Combiner>(chunk));
      }
      if (threadIdx.x == 0) shared.total = earlier;
    }
    __syncthreads();
    return shared.total;
  }
};

}  // namespace redux::cuda
