// Makes a 4-bit copy of a matrix that is already packed, quickly enough to do so while serving.
//
// A lane is an output, so every lane searches for its own group's grid, and nothing crosses lanes.

#include "formats/formats.h"
#include "ops/ops.h"

namespace chitu {
namespace {

constexpr int kTop = 15;     // the largest code
constexpr int kSlice = 256;  // of depth, that is unpacked at a time

// The grids that are tried, by how many steps their ends lie inside the group's range.
constexpr float kInsets[][2] = {{0, 0}, {0.6f, -0.2f}, {-0.2f, 0.6f}, {0.4f, 0.4f}};

struct Grid {
  Floats scale, offset;
};

CHITU_INLINE Floats inverse(Floats x) { return x > 1e-20f ? 1.0f / x : Floats{}; }

CHITU_INLINE Floats nearest_code(Floats x, Floats gain, Floats shift) {
  const Floats code = multiply_add(x, gain, shift) + 0x1.8p23f - 0x1.8p23f;
  return max(code < float(kTop) ? code : splat(kTop), Floats{});
}

// Rounds to each grid, fits a line from the codes to the weights, and keeps the best fit.
Grid search(const float* weights, int count) {
  Floats low = load(weights), high = low, mean{};
  for (int k = 0; k < count; ++k) {
    const Floats x = load(weights + k * kPanel);
    low = x < low ? x : low, high = max(x, high), mean += x;
  }
  mean /= float(count);
  Grid best{{}, mean};
  Floats most{};  // of the variance that a fit explains
  for (const auto& [below, above] : kInsets) {
    const Floats gain = (kTop + below + above) * inverse(high - low), shift = -below - low * gain;
    Floats sum{}, squares{}, products{};
    for (int k = 0; k < count; ++k) {
      const Floats x = load(weights + k * kPanel), code = nearest_code(x, gain, shift);
      sum += code;
      squares = multiply_add(code, code, squares), products = multiply_add(code, x, products);
    }
    const Floats mean_code = sum / float(count), covariance = products - sum * mean;
    const Floats slope = covariance * inverse(squares - sum * mean_code);
    const Ints better = slope * covariance > most;
    most = better ? slope * covariance : most;
    best = {better ? slope : best.scale, better ? mean - slope * mean_code : best.offset};
  }
  return best;
}

// Writes kLanes columns of one group, which has `count` inputs. Codes suit the scales as stored.
void write_group(const float* weights, int count, Float16* scale, Float16* offset,
                 uint32_t* chunk) {
  const Grid grid = search(weights, count);
  store(scale, grid.scale), store(offset, grid.offset);
  const Floats gain = inverse(load(scale)), shift = -load(offset) * gain;
  for (int k = 0; k < count; k += kChunk, chunk += 4 * kPanel) {
    Words planes[4] = {};
    CHITU_UNROLL for (int q = 0; q < kQuads; ++q) {
      Words quad{};
      CHITU_UNROLL for (int i = 0; i < 4; ++i) {
        const Floats code = nearest_code(load(weights + (k + 4 * q + i) * kPanel), gain, shift);
        quad |= Words(__builtin_convertvector(code, Ints)) << 8 * i;
      }
      BitPlanes<4>::add_quad(planes, q, quad);
    }
    for (int i = 0; i < 4; ++i) store_bytes(chunk + i * kPanel, planes[i]);
  }
}

}  // namespace

void requantize(Step step, Matrix from, Matrix to, int first) {
  step.pool.run(step.rows, [&](Task task) {
    const int panel = first + task.index, size = to.scales.group_size;
    const Scales scales = to.scales_of(panel);
    float* const weights = task.scratch.get<float>(kSlice * kPanel);
    for (int start = 0; start < from.depth(); start += kSlice) {
      const int depth = std::min(kSlice, from.depth() - start);
      Prefetch ahead{from.block<char>(panel, start + kSlice), 64};
      unpack(from, panel, start, depth, weights, ahead);
      for (int k = 0; k < depth; k += size) {
        for (int column = 0; column < kPanel; column += kLanes) {
          const int at = (start + k) / size * kPanel + column;
          write_group(weights + k * kPanel + column, std::min(size, depth - k),
                      (Float16*)scales.data + at, (Float16*)scales.offsets + at,
                      (uint32_t*)to.block<uint32_t>(panel, start + k) + column);
        }
      }
    }
  });
}

}  // namespace chitu
