// Writes the panels that compressed.h reads.

#include "formats/compressed.h"

#include <numeric>

#include "runtime/os.h"

namespace chitu {
namespace {

// The commonest, in a sample.
void choose_high_bytes(const uint16_t* plain, int count, uint8_t (&chosen)[16]) {
  int seen[256] = {};
  for (int i = 0; i < count; i += 7) ++seen[plain[i] >> 8];
  uint8_t ranked[256];
  std::iota(ranked, ranked + 256, 0);
  const auto worth = [&](int byte) { return seen[byte] + seen[byte ^ 0x80]; };
  std::partial_sort(ranked, ranked + 16, ranked + 256,
                    [&](int a, int b) { return worth(a) > worth(b); });
  std::copy_n(ranked, 16, chosen);
}

// Says whether the group is irregular. Only then does it write to `spill`.
bool compress_group(const uint16_t* plain, const uint8_t* high_bytes, uint8_t* to, uint8_t* spill) {
  constexpr int kSize = sizeof(Octets);
  uint8_t high[kGroupWeights];
  CHITU_UNROLL for (int at = 0; at < kGroupWeights; at += kSize) {
    const auto first = load_bytes<Octets>(plain + at);
    const auto second = load_bytes<Octets>(plain + at + kSize / 2);
    store_bytes(to + at, split_bytes<false>(first, second));
    store_bytes(high + at, split_bytes<true>(first, second));
  }
  Octets mismatch{};
  const auto code_of = [&](int at) {
    const auto bytes = load_bytes<Octets>(high + at);
    Octets codes{};
    CHITU_UNROLL for (int code = 1; code < 16; ++code) {
      codes = bytes == high_bytes[code] ? Octets{} + uint8_t(code) : codes;
    }
    mismatch |= look_up(high_bytes, codes) ^ bytes;
    return codes;
  };
  for (int at = 0; at < kSpillBytes; at += kSize) {
    const Words pairs = Words(code_of(at)) | Words(code_of(kSpillBytes + at)) << 4;
    store_bytes(to + kGroupWeights + at, pairs);
  }
  if (reduce_max(Words(mismatch) != 0 ? splat(1) : Floats{}) == 0) return false;
  std::copy_n(high, kSpillBytes, to + kGroupWeights);
  std::copy_n(high + kSpillBytes, kSpillBytes, spill);
  return true;
}

}  // namespace

int64_t compressed_bytes(int depth) {
  return header_bytes(depth) + depth / kGroupDepth * kGroupBytes;
}

int64_t compress_rows(const uint8_t* from, int64_t stride, int rows, int inputs, uint8_t* to,
                      uint8_t* spill) {
  const int depth = round_up(inputs, kChunk);
  Scratch scratch;
  uint16_t* const panel = scratch.get<uint16_t>(depth * kPanel);       // stays in the cache
  std::fill_n(panel + (depth - kChunk) * kPanel, kChunk * kPanel, 0);  // a vector may pad less
  int64_t used = 0;
  for (; rows > 0; rows -= kPanel, from += kPanel * stride) {
    transpose_rows(from, stride, std::min(rows, kPanel), 2 * inputs, (uint32_t*)panel);
    const uint16_t* plain = panel;
    CompressedHeader header{};
    choose_high_bytes(plain, depth * kPanel, header.high_bytes);
    store_bytes(to, header);
    uint8_t* const irregular = to + sizeof(CompressedHeader);
    to += header_bytes(depth);
    for (int g = 0; g < depth / kGroupDepth; ++g, plain += kGroupWeights, to += kGroupBytes) {
      if (!compress_group(plain, header.high_bytes, to, spill + used)) continue;
      irregular[g / 8] |= 1 << g % 8, used += kSpillBytes;
    }
  }
  return used;
}

void attach_spill(uint8_t* panel, int panels, int depth, const uint8_t* spill) {
  for (; panels > 0; --panels, panel += compressed_bytes(depth)) {
    store_bytes(panel + offsetof(CompressedHeader, spill), spill);
    for (int i = 0; i < depth / kChunk; ++i) {
      spill += std::popcount(panel[sizeof(CompressedHeader) + i]) * kSpillBytes;
    }
  }
}

void compress_from_files(int count, FileMatrix* matrices, uint8_t* memory, Progress* progress) {
  constexpr int kPieceWeights = 1 << 16;  // they stay in the cache
  Scratch scratch;
  for (int64_t i; (i = progress->next++) < count;) {
    FileMatrix& w = matrices[i];
    const int depth = round_up(w.inputs, kChunk),
              most = ceil_div(kPieceWeights, kPanel * depth) * kPanel;
    const int64_t stride = 2 * w.inputs;
    uint8_t* const plain = scratch.get<uint8_t>(most * stride + int64_t(most) * depth / 2);
    uint8_t* const room = plain + most * stride;
    while (w.done < w.rows) {
      const int rows = std::min<int64_t>(most, w.rows - w.done);
      if (progress->stopped || !read_at(w.file, w.start + w.done * stride, plain, rows * stride))
        return;
      uint8_t* const panels = memory + w.at + w.done / kPanel * compressed_bytes(depth);
      const int64_t used = compress_rows(plain, stride, rows, w.inputs, panels, room);
      uint8_t* const spill = memory + progress->spill_at.fetch_add(used);
      std::copy_n(room, used, spill);
      attach_spill(panels, ceil_div(rows, kPanel), depth, spill);
      w.done += rows;
    }
  }
}

}  // namespace chitu
