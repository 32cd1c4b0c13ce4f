// Multiplies out a panel's scales and offsets for the integer tile.

#include "formats/byte_codes.h"

#include "formats/scales.h"

namespace chitu {
namespace {

constexpr int kVectors = kPanel / kLanes;

// Scales lie apart from the codes, so each part asks for its own future.
CHITU_INLINE void prefetch_part(const void* at, int bytes_ahead) {
  __builtin_prefetch(static_cast<const char*>(at) + bytes_ahead, 0, 2);
}

struct Runs {
  int panel, from, end, length;
  Prefetch& prefetch;
};

// Writes first(group, column) × its super-block's part of `second` × factor for each run.
template <class First>
CHITU_INLINE void multiply_levels(const Scales& s, Runs runs, const First& first,
                                  const void* second, float factor, float* to) {
  Floats factors[kVectors];
  std::fill_n(factors, kVectors, splat(factor));
  const int32_t* const group_of = s.group_of;
  int next_block = std::numeric_limits<int>::max();  // its first group
  int64_t at = 0;
  Prefetch ahead = runs.prefetch;
  if (second) {
    const int block = group_of[runs.from] / s.super_groups;
    at = (int64_t(runs.panel) * ceil_div(s.groups, s.super_groups) + block) * kPanel;
    next_block = block * s.super_groups;
  }
  for (int k = runs.from; k < runs.end; k += runs.length, to += sizeof(RunScales) / sizeof *to) {
    const int group = group_of[k];
    ahead.fetch<kScaleFetches>();
    if (group >= next_block) {
      with_float(s.super_dtype, [&]<class T>(T) {
        const T* from = static_cast<const T*>(second) + at;
        prefetch_part(from, 512);
        CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
          factors[v] = load(from + v * kLanes) * factor;
        }
      });
      at += kPanel, next_block += s.super_groups;
    }
    Floats values[kVectors];
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = first(group, v * kLanes);
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, values[v] * factors[v]);
  }
  runs.prefetch = ahead;
}

// The scales or the offsets.
void unpack_part(const Scales& s, Runs runs, const void* first, int zero, const void* second,
                 float factor, float* to) {
  const auto with = [&](const auto& read) { multiply_levels(s, runs, read, second, factor, to); };
  const int64_t start = int64_t(runs.panel) * s.groups * kPanel;
  if (s.dtype == DType::uint8) {
    const int bits = s.bits;
    const uint32_t* words = static_cast<const uint32_t*>(first) +
                            int64_t(runs.panel) * ceil_div(s.groups * bits, 32) * kPanel;
    with([&](unsigned group, int column) {
      if (column % 16 == 0) prefetch_part(words + group * bits / 32 * kPanel + column, 2048);
      const Words packed = packed_integer(words + column, bits, group);
      return __builtin_convertvector(Ints(packed) - zero, Floats);
    });
  } else if (s.dtype <= DType::float32) {
    with_float(s.dtype, [&]<class T>(T) {
      with([&](int group, int column) {
        const T* from = static_cast<const T*>(first) + start + group * kPanel + column;
        if (column * sizeof(T) % 64 == 0) prefetch_part(from, 2048);
        return load(from);
      });
    });
  } else {
    with([&, dtype = s.dtype](int group, int column) {
      const int64_t at = start + group * kPanel + column;
      if (column == 0) prefetch_part(static_cast<const uint8_t*>(first) + at, 2048);
      return load_scales(first, dtype, at);
    });
  }
}

}  // namespace

void unpack_scales(const Matrix& w, int panel, int from, int depth, int run, RunScales* to,
                   Prefetch& prefetch) {
  const Scales& s = w.scales;
  const Runs runs{panel, from, from + depth, run, prefetch};
  unpack_part(s, runs, s.data, s.scale_zero, s.super_scales, w.byte_levels.step, to->scale);
  if (s.offsets) unpack_part(s, runs, s.offsets, 0, s.super_offsets, 1, to->offset);
  if (!s.zeros) return;
  const float per_level = -1 / w.byte_levels.step;
  for (int k = from; k < runs.end; k += run, ++to) {
    const uint8_t* zeros = s.zeros + (int64_t(panel) * s.groups + s.group_of[k]) * kPanel;
    prefetch_part(zeros, 1024);
    if (!s.offsets) prefetch.fetch<kScaleFetches>();
    CHITU_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
      const Floats offset = load(to->scale + c) * per_level * load_zeros(zeros + c);
      store(to->offset + c, s.offsets ? offset + load(to->offset + c) : offset);
    }
  }
}

}  // namespace chitu
