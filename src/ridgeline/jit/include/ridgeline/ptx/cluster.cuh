// Clusters of blocks, and their distributed shared memory. They need sm_90.
#pragma once
#include "ridgeline/ptx/shared.cuh"

namespace ptx {

inline unsigned cluster_ctarank() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Every thread of the cluster arrives, and then waits. A relaxed arrival orders no memory accesses,
// which makes it quicker.
inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
inline void cluster_sync() { cluster_arrive(), cluster_wait(); }

// The address of the same place in the shared memory of the block that has this rank.
inline uint32_t mapa(const void* pointer, unsigned rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// They take an address from `mapa`.
inline float4 ld_shared_cluster(uint32_t address) {
  float4 loaded;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(loaded.x), "=f"(loaded.y), "=f"(loaded.z), "=f"(loaded.w)
               : "r"(address));
  return loaded;
}
inline uint64_t ld_shared_cluster_b64(uint32_t address) {
  uint64_t loaded;
  asm volatile("ld.shared::cluster.b64 %0, [%1];" : "=l"(loaded) : "r"(address) : "memory");
  return loaded;
}

}  // namespace ptx
