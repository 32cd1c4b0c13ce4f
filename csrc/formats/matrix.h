// Weights as chitu/ops/cpu/matrix.py packs them. This header is the same for every instruction set.
#pragma once

#include <atomic>
#include <vector>

#include "runtime/types.h"

namespace chitu {

constexpr int kPanel = 32;  // columns in a panel
constexpr int kChunk = 32;  // the unit of depth, which is padded to a multiple of it

// What turns the level of a low-bit code into a weight. Encoding, in chitu/ops/encoding.py, has the
// formula. These are the first panel's parts, and one that a format lacks is null.
struct Scales {
  // [groups][32]. Integers are packed along the groups, into [words][32] uint32.
  const void *data, *offsets;
  DType dtype;
  int bits, scale_zero;  // of integers
  int group_size;        // or 0, if groups are scattered
  const uint8_t* zeros;  // [groups][32]
  int zero;              // of all groups

  const void *super_scales, *super_offsets;  // [super-blocks][32]
  DType super_dtype;
  int super_groups;  // in a super-block

  const int32_t* group_of;  // [depth]
  int run;                  // aligned inputs that are always in one group: 32, 16 or 1
  const float* levels;      // of the 16 nibbles
};

// For the integer tile: a code's level, less the zero of all groups, is (its byte - zero) × step.
struct ByteLevels {
  const uint8_t* table;  // the bytes of the 16 nibbles; or null, if a code is its own
  int zero;              // with a table: 128, or else every byte of it is below 32
  float step;
  bool on_amx;  // many rows are multiplied there, and not by the vectors
};

// [outputs, inputs] as a checkpoint has it; each of its rows is a column of some panel. panel.h,
// bit_planes.h and compressed.h have the panels' layouts. A panel's scales lie just before its
// codes, so that a product reads one run of memory.
struct Matrix {
  const void* data;      // zeros where padded
  int64_t panel_stride;  // bytes
  DType dtype;
  int bits;  // of a weight
  int outputs;
  int inputs;
  const float* bias;  // or null
  DType coarsest;     // that its inputs may be rounded to: float32, bfloat16 or int8
  Scales scales;
  ByteLevels byte_levels;  // if `coarsest` is int8
  // [depth]: the input that each depth holds, if they were sorted by group; or null. Equal orders
  // have one address.
  const int32_t* order;

  int depth() const { return round_up(inputs, kChunk); }
  int panels() const { return ceil_div(outputs, kPanel); }

  int64_t scale_bytes() const { return panel_stride - int64_t(depth()) * (kPanel / 8) * bits; }

  Scales scales_of(int panel) const {
    Scales s = scales;
    const auto advance = [&]<class T>(const T*& part) {
      if (part) part = (const T*)((const char*)part + panel * panel_stride);
    };
    advance(s.data), advance(s.offsets), advance(s.zeros);
    advance(s.super_scales), advance(s.super_offsets);
    return s;
  }

  // A panel from depth k on.
  template <class T>
  const T* block(int panel, int k) const {
    const int64_t bytes = panel * panel_stride + int64_t(k) * (kPanel / 8) * bits;
    return reinterpret_cast<const T*>(static_cast<const char*>(data) + bytes);
  }
};

// Rearranges each panel's chunks in place, from codes that are packed end to end into bit planes.
void split_into_planes(uint32_t* words, int panels, int64_t panel_words, int chunks, int bits);

// Some bits of a word of a row, on their way to an element of a panel.
struct BitMove {
  uint32_t word, rotation;  // to the right
  uint32_t mask, flips;     // after it
  uint32_t is_last;         // of this element's moves
};

// Codes, scales or the like: [panels][elements][32].
struct PanelPart {
  char* data;
  int64_t panel_stride;  // bytes
  int elements, element_bytes;
};

// Writes rows of `bytes` each into the panels from `panel` on. `moves` makes every element of every
// part, in order.
void repack(const uint8_t* from, int64_t stride, int rows, int bytes, const BitMove* moves,
            const std::vector<PanelPart>& parts, int panel);

// The size of one compressed panel.
int64_t compressed_bytes(int depth);

// Compresses rows of bfloat16, `stride` bytes apart, into zeroed panels. `spill` needs room for
// every group, and this gives the bytes of it that were used. The panels can be read once
// `attach_spill` has said where those are.
int64_t compress_rows(const uint8_t* from, int64_t stride, int rows, int inputs, uint8_t* to,
                      uint8_t* spill);
void attach_spill(uint8_t* panel, int panels, int depth, const uint8_t* spill);

// A bfloat16 matrix in a file. chitu/weights/early.py lays these two out.
struct FileMatrix {
  int64_t file, start, rows, inputs;
  int64_t at;    // of its panels in the memory
  int64_t done;  // rows
};

struct Progress {
  std::atomic<int64_t> stopped, next, spill_at;
};

// Threads take the matrices in turn, until they are stopped. What can't be read is left undone.
void compress_from_files(int count, FileMatrix* matrices, uint8_t* memory, Progress* progress);

// Up to a panel's rows become columns of words [round_up(words, kLanes)][32], padded with zeros.
void transpose_rows(const uint8_t* from, int64_t stride, int rows, int bytes, uint32_t* to);

}  // namespace chitu
