// Work that nothing but the machine limits, to measure the kernels against.

#include "formats/panel.h"
#include "ops/ops.h"

namespace chitu {
namespace {

// Keeps the compiler from dropping the work that led to a value.
template <class V>
void publish(V v) {
  [[maybe_unused]] const volatile float sum = reduce_sum(Floats(v));
}

template <class V, class Advance>
int64_t run_chains(Pool& pool, int steps, int operations, const Advance& advance) {
  constexpr int kChains = 2 * kTileRows - 2;
  pool.run(pool.threads(), [&](Task) {
    V sums[kChains];
    _Pragma("GCC unroll 32") for (int i = 0; i < kChains; ++i) sums[i] = V(splat(i));
    for (int left = steps; left > 0; --left) {
      _Pragma("GCC unroll 32") for (V& sum : sums) sum = advance(sum);
    }
    _Pragma("GCC unroll 32") for (const V& sum : sums) publish(sum);
  });
  return int64_t(pool.threads()) * steps * kChains * kLanes * operations;
}

[[maybe_unused]] int64_t run_amx(Pool& pool, int steps) {
  constexpr int kRows = 2 * kAmxRows;
  pool.run(pool.threads(), [&](Task) {
    with_amx_sums(kRows, [&](auto sums) {
      alignas(64) BFloat16 chunk[kRows * kChunk];  // zeros would take less power, and run faster
      for (int i = 0; i < kRows * kChunk; ++i) chunk[i] = BFloat16(0x3c00 + i * 37 % 512);
      sums.clear(), sums.add(chunk, chunk);
      for (int left = steps - 1; left > 0; --left) sums.repeat();
    });
  });
  return int64_t(pool.threads()) * steps * 2 * kRows * kChunk * kPanel;
}

}  // namespace

void read_memory(Step step, const char* data, int64_t bytes, int streams) {
  const int64_t run = bytes / step.pool.threads() / streams / 64 * 64;
  step.pool.run(step.pool.threads(), [&](Task task) {
    const char* own = data + task.index * streams * run;
    Words seen{};
    for (int64_t at = 0; at < run; at += 64) {
      for (int stream = 0; stream < streams; ++stream) {
        __builtin_prefetch(own + stream * run + at + 4096 / streams, 0, 2);
        seen |= load_bytes<Words>(own + stream * run + at);
      }
    }
    publish(seen);
  });
}

int64_t multiply_in_registers(Pool& pool, DType operand, int steps) {
  const Floats x = splat(0.5f + 1.0f / steps);
  const auto word = repeated(Words(x)[0]);
  if (operand == DType::int8) {
    if constexpr (kHasByteMatrices) {
      return run_chains<Ints>(pool, steps, 16,
                              [&](Ints sum) { return byte_matrix_add(Words(x), Words(x), sum); });
    }
    // Where it takes several instructions, none of them may be the same for every chain.
    return run_chains<Ints>(pool, steps, 8, [&](Ints sum) {
      if constexpr (kHasQuadDot) return quad_dot_add(Words(x), word, sum);
      return Ints(Words(sum) + Words(add_pairs(unsigned_byte_pairs(Words(x), Words(sum)))));
    });
  }
  if (kHasAmx && operand == DType::bfloat16) return run_amx(pool, steps / 4);
  if constexpr (kHasPairDot) {
    if (operand == DType::bfloat16) {
      return run_chains<Floats>(pool, steps, 4,
                                [&](Floats sum) { return pair_dot_add(Words(x), word, sum); });
    }
  }
  return run_chains<Floats>(pool, steps, 2, [&](Floats sum) { return multiply_add(sum, x, x); });
}

}  // namespace chitu
