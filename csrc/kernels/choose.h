// Sparse attention's first half: scores a row's entries by their small keys, and lists the best.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "kernels/cache.h"

namespace chitu {

template <class T>
class Chooser {
 public:
  Chooser(Heads q, Rows weights, const int32_t* seats, const int32_t* positions, const Cache& cache)
      : q_(q), weights_(weights), seats_(seats), positions_(positions), cache_(cache) {}

  void run(Step step, int most, int32_t* chosen) const {
    for (int row = 0, end = 0; row < step.rows; row = end) {
      int32_t* const own = chosen + int64_t(row) * most;
      if (count(end++) <= most) {
        std::iota(own, own + count(row), 0), std::fill(own + count(row), own + most, -1);
        continue;
      }
      while (end < std::min(step.rows, row + kWave) && count(end) > most) ++end;
      choose_for(step.pool, row, end, most, own);
    }
  }

 private:
  using P = PanelElement<T>;
  using S = StripElement<P>;

  static constexpr int kWave = 64;   // rows whose scores are held at once
  static constexpr int kTokens = 8;  // that share the packing of a block
  static constexpr int kBlocks = 8;  // in a task

  struct Piece {
    int row, end, block;
  };

  int count(int row) const { return cache_.count(positions_[row]); }

  void choose_for(Pool& pool, int first, int end, int most, int32_t* chosen) const {
    std::vector<Piece> pieces;
    int64_t width = 0;
    for (int row = first, stop = first; row < end; row = stop) {
      while (stop < std::min(end, row + kTokens) && seats_[stop] == seats_[row]) ++stop;
      const int blocks = ceil_div(count(stop - 1), kBlock);
      for (int block = 0; block < blocks; block += kBlocks) pieces.push_back({row, stop, block});
      width = std::max<int64_t>(width, blocks * kBlock);
    }
    float* const scores = pool.shared_scratch().get<float>((end - first) * width);
    pool.run(pieces.size(), [&](Task task) {
      const Piece& piece = pieces[task.index];
      score(piece, {scores + (piece.row - first) * width, width, 0}, task.scratch);
    });
    pool.run(end - first, [&](Task task) {
      const int i = task.index;
      list_best(scores + i * width, count(first + i), most, chosen + int64_t(i) * most,
                task.scratch);
    });
  }

  // Each score is the sum, over heads in order, of weight * relu(query . key).
  void score(const Piece& piece, Rows scores, Scratch& scratch) const {
    const int tokens = piece.end - piece.row, heads = q_.count, depth = round_up(q_.width, kChunk);
    const int blank = round_up(cache_.width, 64) + 64, seen = count(piece.end - 1);
    float* const products =
        scratch.get<float>(kTileRows * kBlock + (kBlock + tokens * heads) * depth + blank);
    P* const keys = reinterpret_cast<P*>(products + kTileRows * kBlock);
    T* const zeros = reinterpret_cast<T*>(products + kTileRows * kBlock + kBlock * depth);
    S* const queries = reinterpret_cast<S*>(reinterpret_cast<float*>(zeros) + blank);
    std::fill_n(zeros, blank, T{});
    const Strips strips{tokens * heads, kTileRows};
    for (int s = 0; s < strips.count; ++s) {
      for (int r = 0, first = strips.first_row(s); r < strips.height(s); ++r) {
        const float* query = q_.at(piece.row + (first + r) / heads, (first + r) % heads);
        fill_strip_row(queries + first * depth, strips.height(s), r, query, q_.width);
      }
    }
    const Channels channels{q_.width, 0, 0};
    Block<T> blocks[] = {{cache_, channels, zeros}, {cache_, channels, zeros}};
    blocks[piece.block % 2].locate(seats_[piece.row], 0, piece.block, 0, seen);
    for (int b = piece.block; b < std::min(piece.block + kBlocks, ceil_div(seen, kBlock)); ++b) {
      blocks[(b + 1) % 2].locate(seats_[piece.row], 0, b + 1, 0, seen);
      blocks[b % 2].pack(keys, nullptr, blocks[(b + 1) % 2]);
      const int end = round_up(std::min(seen - b * kBlock, kBlock), kPanel);
      for (int s = 0; s < strips.count; ++s) {
        const int first = strips.first_row(s), height = strips.height(s);
        Prefetch none{reinterpret_cast<const char*>(keys), 0};
        for (int i = 0; i < end; i += kPanel) {
          const S* strip = queries + first * depth;
          multiply<P>(height, {strip, keys + i * depth, depth, products + i, kBlock, false}, none);
        }
        for (int r = 0; r < height; ++r) {
          const int token = (first + r) / heads, head = (first + r) % heads;
          const Floats weight = splat(weights_[piece.row + token][head]);
          float* sums = scores[token] + b * kBlock;
          for (int i = 0; i < end; i += kLanes) {
            const Floats product = max(load(products + r * kBlock + i), Floats{});
            store(sums + i, multiply_add(product, weight, head ? load(sums + i) : Floats{}));
          }
        }
      }
    }
  }

  // In ascending order. The earlier entry wins a tie.
  static void list_best(float* scores, int count, int most, int32_t* chosen, Scratch& scratch) {
    float* const sorted = scratch.get<float>(count);
    for (int i = 0; i < count; ++i) sorted[i] = scores[i] = std::isnan(scores[i]) ? 0 : scores[i];
    std::nth_element(sorted, sorted + most - 1, sorted + count, std::greater());
    const float bar = sorted[most - 1];
    int ties = std::count(sorted, sorted + most, bar);
    for (int i = 0; i < count; ++i) {
      if (scores[i] > bar || (scores[i] == bar && ties-- > 0)) *chosen++ = i;
    }
  }

  const Heads q_;
  const Rows weights_;
  const int32_t *const seats_, *const positions_;
  const Cache cache_;
};

// `chosen` is [rows][most]. A row with fewer entries lists them all, and then -1.
inline void choose(Step step, Heads q, Rows weights, const int32_t* seats, const int32_t* positions,
                   Cache cache, int most, int32_t* chosen) {
  with_entries(cache, [&]<class T>(T) {
    Chooser<T>(q, weights, seats, positions, cache).run(step, most, chosen);
  });
}

}  // namespace chitu
