// Intel's matrix unit. Each of its eight registers holds 16 rows of 64 bytes, and one instruction
// multiplies two of them. Chunks of packed rows and panels already have the layouts that it reads.
#pragma once

#include "simd/simd.h"

namespace chitu {

#if defined(__AMX_BF16__)
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

constexpr int kAmxRows = 16;  // in a register

// The sums of a row tile times a panel, which a thread can have one of at a time. A row tile of
// over 16 rows is tall, and has an upper and a lower half.
//
//   registers   0, 1: upper sums   2, 3: lower sums   4, 5: packed rows   6, 7: the panel
template <bool kTall>
class AmxSums {
 public:
  CHITU_INLINE explicit AmxSums(int rows) {
    // Configuring is slow, and another library may have done it since, so compare first.
    const uint8_t upper = kTall ? kAmxRows : rows, lower = kTall ? rows - kAmxRows : rows;
    const Shapes wanted{.rows = {upper, upper, lower, lower, upper, lower, kAmxRows, kAmxRows}};
    Shapes present;
    asm volatile("sttilecfg %0" : "=m"(present));
    if (std::memcmp(&present, &wanted, sizeof wanted)) asm volatile("ldtilecfg %0" ::"m"(wanted));
  }

  CHITU_INLINE void clear() {
    each_register([]<int kSums>(int, int) { asm volatile("tilezero %%tmm%c0" ::"i"(kSums)); });
  }

  CHITU_INLINE void load(const float* from, int64_t stride) {
    each_register([&]<int kSums>(int r, int c) { read<kSums>(from + r * stride + c, 4 * stride); });
  }

  CHITU_INLINE void store(float* to, int64_t stride) {
    each_register([&]<int kSums>(int r, int c) { write<kSums>(to + r * stride + c, 4 * stride); });
  }

  // On whatever the registers hold, to find the unit's limit.
  CHITU_INLINE void repeat() {
    multiply<0, 4, 6>(), multiply<2, 5, 6>(), multiply<1, 4, 7>(), multiply<3, 5, 7>();
  }

  // One chunk of each. A register can't be read into while it is in use, so they take turns.
  CHITU_INLINE void add(const BFloat16* packed, const BFloat16* panel) {
    read<6, kTall>(panel, 128), read<4, kTall>(packed, 64), multiply<0, 4, 6>();
    if constexpr (kTall) read<5, kTall>(packed + 32 * kAmxRows, 64), multiply<2, 5, 6>();
    read<7, kTall>(panel + 32, 128), multiply<1, 4, 7>();
    if constexpr (kTall) multiply<3, 5, 7>();
  }

 private:
  struct alignas(64) Shapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {};
  };

  // Calls f<register>(first row, first column).
  template <class F>
  CHITU_INLINE static void each_register(const F& f) {
    f.template operator()<0>(0, 0), f.template operator()<1>(0, 16);
    if constexpr (kTall)
      f.template operator()<2>(kAmxRows, 0), f.template operator()<3>(kAmxRows, 16);
  }

  // GCC's intrinsics don't tell it that they read memory. What passes once should not push the
  // panel out of the L1 cache.
  template <int kTo, bool kPassing = false>
  CHITU_INLINE static void read(const void* from, int64_t row_bytes) {
    if constexpr (kPassing) {
      asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(kTo)
                   : "memory");
    } else {
      asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(kTo) : "memory");
    }
  }

  template <int kFrom>
  CHITU_INLINE static void write(void* to, int64_t row_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(row_bytes), "i"(kFrom) : "memory");
  }

  template <int kSums, int kPacked, int kColumns>
  CHITU_INLINE static void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kPacked),
                 "i"(kColumns));
  }
};

// Calls f(sums), with the sums of a row tile this high.
template <class F>
CHITU_INLINE void with_amx_sums(int rows, const F& f) {
  if constexpr (kHasAmx) rows > kAmxRows ? f(AmxSums<true>(rows)) : f(AmxSums<false>(rows));
}

}  // namespace chitu
