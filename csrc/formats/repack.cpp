// Turns rows of a file's blocks into panels, in one pass over them.

#include <vector>

#include "formats/matrix.h"
#include "simd/simd.h"

namespace chitu {
namespace {

// Writes one panel of a part whose elements make vectors of V. Gives the moves that are left.
template <class V>
const BitMove* fill_part(const uint32_t* words, const BitMove* move, int elements, char* to) {
  constexpr int kVectors = kPanel / kLanes;
  for (; elements > 0; --elements) {
    Words values[kVectors] = {};
    do {
      const BitMove m = *move;
      CHITU_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Words word = load_bytes<Words>(words + m.word * kPanel + v * kLanes);
        values[v] |= ((word >> m.rotation | word << (-m.rotation & 31)) & m.mask) ^ m.flips;
      }
    } while (!move++->is_last);
    CHITU_UNROLL for (int v = 0; v < kVectors; ++v, to += sizeof(V)) {
      store_bytes(to, __builtin_convertvector(values[v], V));
    }
  }
  return move;
}

}  // namespace

void transpose_rows(const uint8_t* from, int64_t stride, int rows, int bytes, uint32_t* to) {
  for (int column = 0; column < kPanel; column += kLanes) {
    for (int at = 0; at < bytes; at += sizeof(Words)) {
      Words square[kLanes];
      CHITU_UNROLL for (int r = 0; r < kLanes; ++r) {
        const int row = std::min(column + r, rows - 1);
        square[r] = load_bytes<Words>(from + row * stride + at, row == column + r ? bytes - at : 0);
      }
      transpose(square);
      CHITU_UNROLL for (int i = 0; i < kLanes; ++i) {
        store_bytes(to + (at / 4 + i) * kPanel + column, square[i]);
      }
    }
  }
}

void repack(const uint8_t* from, int64_t stride, int rows, int bytes, const BitMove* moves,
            const std::vector<PanelPart>& parts, int panel) {
  Scratch scratch;
  uint32_t* words = scratch.get<uint32_t>(round_up(bytes, sizeof(Words)) / 4 * kPanel);
  for (; rows > 0; rows -= kPanel, from += kPanel * stride, ++panel) {
    transpose_rows(from, stride, std::min(rows, kPanel), bytes, words);
    const BitMove* move = moves;
    for (const PanelPart& part : parts) {
      const auto fill = part.element_bytes == 4   ? fill_part<Words>
                        : part.element_bytes == 2 ? fill_part<Halves>
                                                  : fill_part<Bytes>;
      move = fill(words, move, part.elements, part.data + panel * part.panel_stride);
    }
  }
}

}  // namespace chitu
