// mbarrier: a phase completes when its arrivals, and the bytes that it expects, have all come.

#pragma once

#include "cuda/scalar.cuh"

namespace rf::ptx {

// A shared address of this block's, as that of the same place in the cluster's `block`.
RF_INLINE u32 address_in(u32 block, u32 own) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(own), "r"(block));
  return remote;
}

struct Barrier {
  u32 address;

  RF_INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(address), "r"(arrivals)
                 : "memory");
  }
  RF_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory");
  }
  RF_INLINE void arrive_in(u32 block) const {
    const u32 remote = address_in(block, address);
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" : : "r"(remote) : "memory");
  }
  // Stores `word` at the shared address `to` of the cluster's `block`, and counts its bytes there.
  RF_INLINE void send_to(u32 block, u32 to, u64 word) const {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 :
                 : "r"(address_in(block, to)), "l"(word), "r"(address_in(block, address))
                 : "memory");
  }
  RF_INLINE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address), "r"(bytes)
                 : "memory");
  }
  RF_INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(address)
                 : "memory");
  }
  RF_INLINE void wait(u32 parity) const {
    u32 is_done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(is_done)
          : "r"(address), "r"(parity)
          : "memory");
    } while (!is_done);
  }
};

// Between the last `init` and the barrier after which the cluster may use them.
RF_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
}

}  // namespace rf::ptx
