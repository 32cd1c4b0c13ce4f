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

struct alignas(64) AmxShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {};

  // Configuring is slow, and another library may have done it since, so compare first.
  CHITU_INLINE void configure() const {
    AmxShapes present;
    asm volatile("sttilecfg %0" : "=m"(present));
    if (std::memcmp(&present, this, sizeof present)) asm volatile("ldtilecfg %0" ::"m"(*this));
  }
};

// GCC's intrinsics don't tell it that they read memory. What passes once should not push the panel
// out of the L1 cache.
template <int kTo, bool kPassing = false>
CHITU_INLINE void amx_read(const void* from, int64_t row_bytes) {
  if constexpr (kPassing) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(kTo) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(kTo) : "memory");
  }
}

template <int kFrom>
CHITU_INLINE void amx_write(void* to, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(row_bytes), "i"(kFrom) : "memory");
}

// The exact products of a run of signed bytes in each row, with 16 columns of unsigned ones. There
// are two sets of registers, so that one product can be written out while the next is computed.
//
//   registers   0, 1: products   2, 3: rows   4, 5: columns
template <int kRun>
struct AmxByteProducts {
  CHITU_INLINE explicit AmxByteProducts(uint8_t rows) {
    AmxShapes{.row_bytes = {64, 64, kRun, kRun, 64, 64},
              .rows = {rows, rows, rows, rows, kRun / 4, kRun / 4}}
        .configure();
  }

  // The columns are [kRun / 4][32] words of four bytes, as in a panel.
  template <int kSet>
  CHITU_INLINE void start(const int8_t* rows, int64_t row_bytes, const uint32_t* columns) const {
    asm volatile("tilezero %%tmm%c0" ::"i"(kSet));
    amx_read<2 + kSet>(rows, row_bytes), amx_read<4 + kSet>(columns, 128);
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSet), "i"(2 + kSet), "i"(4 + kSet));
  }

  template <int kSet>
  CHITU_INLINE void finish(void* to) const {
    amx_write<kSet>(to, 64);
  }
};

// The sums of a row tile times a panel, which a thread can have one of at a time. A row tile of
// over 16 rows is tall, and has an upper and a lower half.
//
//   registers   0, 1: upper sums   2, 3: lower sums   4, 5: packed rows   6, 7: the panel
template <bool kTall>
class AmxSums {
 public:
  CHITU_INLINE explicit AmxSums(int rows) {
    const uint8_t upper = kTall ? kAmxRows : rows, lower = kTall ? rows - kAmxRows : rows;
    AmxShapes{.rows = {upper, upper, lower, lower, upper, lower, kAmxRows, kAmxRows}}.configure();
  }

  CHITU_INLINE void clear() {
    each_register([]<int kSums>(int, int) { asm volatile("tilezero %%tmm%c0" ::"i"(kSums)); });
  }

  CHITU_INLINE void load(const float* from, int64_t stride) {
    each_register(
        [&]<int kSums>(int r, int c) { amx_read<kSums>(from + r * stride + c, 4 * stride); });
  }

  CHITU_INLINE void store(float* to, int64_t stride) {
    each_register(
        [&]<int kSums>(int r, int c) { amx_write<kSums>(to + r * stride + c, 4 * stride); });
  }

  // On whatever the registers hold, to find the unit's limit.
  CHITU_INLINE void repeat() {
    multiply<0, 4, 6>(), multiply<2, 5, 6>(), multiply<1, 4, 7>(), multiply<3, 5, 7>();
  }

  // One chunk of each. A register can't be read into while it is in use, so they take turns.
  CHITU_INLINE void add(const BFloat16* packed, const BFloat16* panel) {
    amx_read<6, kTall>(panel, 128), amx_read<4, kTall>(packed, 64), multiply<0, 4, 6>();
    if constexpr (kTall) amx_read<5, kTall>(packed + 32 * kAmxRows, 64), multiply<2, 5, 6>();
    amx_read<7, kTall>(panel + 32, 128), multiply<1, 4, 7>();
    if constexpr (kTall) multiply<3, 5, 7>();
  }

 private:
  // Calls f<register>(first row, first column).
  template <class F>
  CHITU_INLINE static void each_register(const F& f) {
    f.template operator()<0>(0, 0), f.template operator()<1>(0, 16);
    if constexpr (kTall)
      f.template operator()<2>(kAmxRows, 0), f.template operator()<3>(kAmxRows, 16);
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
