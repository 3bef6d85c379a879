// Exchanges between the blocks of a thread block cluster (sm_90 and later), which can write to each
// other's shared memory.
//
// - `Inbox` receives values from other blocks.
// - `Cluster` says where this block is in its cluster, and also stands for a lone block.
// - `ClusterReduce` is a reduction that is built from the two.
#pragma once

#include "cuda/collectives/warp.cuh"

namespace redux::cuda {
#if __CUDA_ARCH__ >= 900

// Returns an address in this block's shared memory, in the form that PTX takes.
REDUX_DEVICE uint32_t local_address(const void* address) {
  return __cvta_generic_to_shared(address);
}

// Returns the matching address in the shared memory of another block of the cluster.
REDUX_DEVICE uint32_t peer_address(const void* address, int block) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(mapped)
      : "r"(local_address(address)), "r"(block));
  return mapped;
}

// Receives a known number of values of type T into a block's shared memory. It can be used only
// once per launch. It counts their bytes with an mbarrier, since the cluster's own barrier would
// also wait for stores to global memory.
template <class T>
class Inbox {
 public:
  REDUX_DEVICE explicit Inbox(uint64_t* barrier) : barrier_(barrier) {}

  // Prepares to receive `count` values. Every thread of the cluster calls this, and then
  // `sync_cluster`, before any thread sends.
  REDUX_DEVICE void open(int count) const {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(local_address(barrier_))
          : "memory");
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(local_address(barrier_)),
          "r"(count * bytes_sent(T{}))
          : "memory");
    }
  }

  // Writes a value to the matching address in the shared memory of `block`, and counts its bytes on
  // that block's mbarrier. The value must be 4 or 8 bytes wide.
  template <class Value>
  REDUX_DEVICE void send(Value* address, Value value, int block) const {
    const uint32_t target = peer_address(address, block);
    const uint32_t barrier = peer_address(barrier_, block);
    if constexpr (sizeof(Value) == 4) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                   :
                   : "r"(target), "r"(same_bits<uint32_t>(value)), "r"(barrier)
                   : "memory");
    } else {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                   :
                   : "r"(target), "l"(same_bits<uint64_t>(value)), "r"(barrier)
                   : "memory");
    }
  }

  // Sends the accumulator of an argmax or argmin, which is a value and its index.
  template <class Value>
  REDUX_DEVICE void send(Indexed<Value>* address, Indexed<Value> acc, int block) const {
    send(&address->value, acc.value, block);
    send(&address->index, acc.index, block);
  }

  // Blocks until every value has arrived.
  REDUX_DEVICE void await() const {
    for (int done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done;"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], 0;"
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(local_address(barrier_))
          : "memory");
    }
  }

 private:
  // Returns the bytes that `send` transfers for a value, which leave out any padding.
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

// Waits until every block of the cluster has started, since only then does its shared memory exist.
REDUX_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
#endif
}

// This block's cluster, and its rank there. A launch without clusters, as every launch before sm_90
// is, counts as having clusters of one block.
struct Cluster {
  int blocks = 1, rank = 0;

  REDUX_DEVICE explicit Cluster(int launched_blocks) {
#if __CUDA_ARCH__ >= 900
    if (launched_blocks > 1) blocks = launched_blocks, rank = __clusterRelativeBlockRank();
#endif
  }

  // Returns the cluster's index in the grid.
  REDUX_DEVICE uint32_t index() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) return __clusterIdx().x;
#endif
    return blockIdx.x;
  }

  // This and `await_starts` are the two halves of `sync_cluster`, so that work can go between them.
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

  // Writes a value to the same address in every block's shared memory. They may read it after
  // `sync_memory`.
  REDUX_DEVICE void store_in_all(float* address, float value) const {
    if (blocks == 1) *address = value;
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
    for (int block = 0; block < blocks && blocks > 1; ++block) {
      asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(peer_address(address, block)),
                   "f"(value)
                   : "memory");
    }
#endif
  }

  // A barrier for all threads of the cluster, which also makes their earlier writes visible.
  REDUX_DEVICE void sync_memory() const {
    if (blocks == 1) return __syncthreads();
#if __CUDA_ARCH__ >= 900
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
#endif
  }
};

// Reduces a row across a cluster, in the fixed order (docs/order.md): each chunk of 8192 elements
// is a binary tree, and the chunks are combined from left to right. A subtree is one node of that
// tree with the elements below it.
//
// The warps `add` the totals of subtrees that all have the same length, and then all threads call
// `total`. There may be at most 256 subtrees and 32 chunks. A lone block may reuse the object, but
// a cluster of several blocks may use it only once.
struct ClusterReduce {
  struct Memory {
    __align__(16) float subtrees[256];
    uint64_t barrier;
    float total;
  };

  Memory& shared;
  Cluster cluster;
  int receivers;  // The blocks with a rank below this get the total.

  // Prepares for `count` subtrees. In a cluster, every thread calls this, and then `sync_cluster`,
  // before any thread adds.
  REDUX_DEVICE void open(int count) const {
#if __CUDA_ARCH__ >= 900
    Inbox<float>(&shared.barrier).open(count);
#endif
  }

  // Sends the row's subtree number `index` to the receivers. A whole warp calls it, and lane r
  // sends to block r.
  REDUX_DEVICE void add(int index, float subtree) const {
    const int lane = threadIdx.x % kWarp;
    if (lane >= receivers) return;
#if __CUDA_ARCH__ >= 900
    if (cluster.blocks > 1)
      return Inbox<float>(&shared.barrier).send(shared.subtrees + index, subtree, lane);
#endif
    shared.subtrees[index] = subtree;
  }

  // Combines the chunks into `earlier`, the total of the preceding part of the row, and returns the
  // result. A block that is not a receiver gets `earlier` unchanged. There are `count` subtrees,
  // and kPerChunk of them make a chunk. Each lane of the first warp reduces one chunk.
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
      for (int i = 0, index = threadIdx.x * kPerChunk; i < kPerChunk; ++i, ++index)
        subtrees[i] = index < count ? shared.subtrees[index] : Combiner::identity();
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
