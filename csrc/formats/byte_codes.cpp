// Multiplies out a panel's scales and offsets for the integer tile.

#include "formats/byte_codes.h"

#include "formats/scales.h"

namespace chitu {
namespace {

constexpr int kVectors = kPanel / kLanes;
constexpr int kRunFloats = sizeof(RunScales) / sizeof(float);

struct Runs {
  int from, end, length;
  Prefetch& prefetch;
};

// One panel's scales or offsets: (first - zero) × its super-block's second × factor.
struct Levels {
  const void* first;
  int zero;
  const void* second;  // or null
  float factor;
};

// For any groups. first(group, column) reads the first level.
template <class First>
CHITU_INLINE void multiply_levels(const Scales& s, Runs runs, Levels levels, const First& first,
                                  float* to) {
  Floats factors[kVectors];
  std::fill_n(factors, kVectors, splat(levels.factor));
  const int32_t* const group_of = s.group_of;
  int next_block = std::numeric_limits<int>::max();  // its first group
  int at = 0;
  Prefetch ahead = runs.prefetch;
  if (levels.second) {
    const int block = group_of[runs.from] / s.super_groups;
    at = block * kPanel, next_block = block * s.super_groups;
  }
  for (int k = runs.from; k < runs.end; k += runs.length, to += kRunFloats) {
    const int group = group_of[k];
    ahead.fetch<kScaleFetches>();
    if (group >= next_block) {
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        factors[v] = load_scales(levels.second, s.super_dtype, at + v * kLanes) * levels.factor;
      }
      at += kPanel, next_block += s.super_groups;
    }
    Floats values[kVectors];
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = first(group, v * kLanes);
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, values[v] * factors[v]);
  }
  runs.prefetch = ahead;
}

// The same for GGUF's K types, where a run is a group. Every 16 groups fill whole words, so each
// shift is a constant.
template <int kBits, int kSuperGroups>
void multiply_k_levels(Runs runs, Levels levels, float* to) {
  const int first = runs.from / runs.length;
  const auto* words = static_cast<const uint32_t*>(levels.first) + first * kBits / 32 * kPanel;
  const auto* second = static_cast<const Float16*>(levels.second) + first / kSuperGroups * kPanel;
  Prefetch ahead = runs.prefetch;
  for (int left = (runs.end - runs.from) / runs.length; left > 0; left -= 16) {
    CHITU_UNROLL for (int block = 0; block < 16; block += kSuperGroups, second += kPanel) {
      if (block >= left) break;
      Floats factors[kVectors];
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        factors[v] = load(second + v * kLanes) * levels.factor;
      }
      CHITU_UNROLL for (int i = 0; i < kSuperGroups; ++i, to += kRunFloats) {
        ahead.fetch<kScaleFetches>();
        CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Ints own = Ints(packed_integer(words + v * kLanes, kBits, block + i)) - levels.zero;
          store(to + v * kLanes, __builtin_convertvector(own, Floats) * factors[v]);
        }
      }
    }
    words += kBits / 2 * kPanel;
  }
  runs.prefetch = ahead;
}

void unpack_levels(const Scales& s, Runs runs, Levels levels, float* to) {
  const auto with = [&](const auto& first) { multiply_levels(s, runs, levels, first, to); };
  if (s.dtype == DType::uint8) {
    if (s.group_size == runs.length && s.super_dtype == DType::float16 &&
        s.super_groups * s.group_size == 256 && runs.end % 256 == 0) {
      if (s.bits == 6 && s.super_groups == 8) return multiply_k_levels<6, 8>(runs, levels, to);
      if (s.bits == 8 && s.super_groups == 16) return multiply_k_levels<8, 16>(runs, levels, to);
    }
    with([&, bits = s.bits](unsigned group, int column) {
      const auto* words = static_cast<const uint32_t*>(levels.first) + column;
      const Ints own = Ints(packed_integer(words, bits, group)) - levels.zero;
      return __builtin_convertvector(own, Floats);
    });
  } else if (s.dtype <= DType::float32) {
    with_float(s.dtype, [&]<class T>(T) {
      with([&](int group, int column) {
        return load(static_cast<const T*>(levels.first) + group * kPanel + column);
      });
    });
  } else {
    with([&, dtype = s.dtype](int group, int column) {
      return load_scales(levels.first, dtype, group * kPanel + column);
    });
  }
}

}  // namespace

void unpack_scales(const Matrix& w, int panel, int from, int depth, int run, RunScales* to,
                   Prefetch& prefetch) {
  const Scales s = w.scales_of(panel);
  const Runs runs{from, from + depth, run, prefetch};
  unpack_levels(s, runs, {s.data, s.scale_zero, s.super_scales, w.byte_levels.step}, to->scale);
  if (s.offsets) unpack_levels(s, runs, {s.offsets, 0, s.super_offsets, 1}, to->offset);
  if (!s.zeros) return;
  const float per_level = -1 / w.byte_levels.step;
  for (int k = from; k < runs.end; k += run, ++to) {
    const uint8_t* zeros = s.zeros + s.group_of[k] * kPanel;
    if (!s.offsets) prefetch.fetch<kScaleFetches>();
    CHITU_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
      const Floats offset = load(to->scale + c) * per_level * load_zeros(zeros + c);
      store(to->offset + c, s.offsets ? offset + load(to->offset + c) : offset);
    }
  }
}

}  // namespace chitu
