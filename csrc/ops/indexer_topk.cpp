// Sparse attention's indexer: scores a row's entries by their small keys, and lists the best.

#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "ops/kv_block.h"

namespace chitu {
namespace {

template <class T>
class Indexer {
 public:
  Indexer(HeadRows q, Rows weights, const int32_t* slots, const int32_t* positions,
          const PagedCache& cache)
      : q_(q), weights_(weights), slots_(slots), positions_(positions), cache_(cache) {}

  void run(Step step, int top_k, int32_t* indices) const {
    for (int row = 0, end = 0; row < step.rows; row = end) {
      int32_t* const own = indices + int64_t(row) * top_k;
      if (count(end++) <= top_k) {
        std::iota(own, own + count(row), 0), std::fill(own + count(row), own + top_k, -1);
        continue;
      }
      while (end < std::min(step.rows, row + kBatchRows) && count(end) > top_k) ++end;
      select_for(step.pool, row, end, top_k, own);
    }
  }

 private:
  using P = PanelElement<T>;
  using S = PackedElement<P>;

  static constexpr int kBatchRows = 64;  // rows whose scores are held at once
  static constexpr int kTokens = 8;      // that share the packing of a block
  static constexpr int kBlocks = 8;      // in a task

  struct WorkItem {
    int row, end, block;
  };

  int count(int row) const { return cache_.count(positions_[row]); }

  void select_for(Pool& pool, int first, int end, int top_k, int32_t* indices) const {
    std::vector<WorkItem> items;
    int64_t width = 0;
    for (int row = first, stop = first; row < end; row = stop) {
      while (stop < std::min(end, row + kTokens) && slots_[stop] == slots_[row]) ++stop;
      const int blocks = ceil_div(count(stop - 1), kBlock);
      for (int block = 0; block < blocks; block += kBlocks) items.push_back({row, stop, block});
      width = std::max<int64_t>(width, blocks * kBlock);
    }
    float* const scores = pool.shared_scratch().get<float>((end - first) * width);
    pool.run(items.size(), [&](Task task) {
      const WorkItem& item = items[task.index];
      score(item, {scores + (item.row - first) * width, width, 0}, task.scratch);
    });
    pool.run(end - first, [&](Task task) {
      const int i = task.index;
      list_best(scores + i * width, count(first + i), top_k, indices + int64_t(i) * top_k,
                task.scratch);
    });
  }

  // Each score is the sum, over heads in order, of weight * relu(query . key).
  void score(const WorkItem& item, Rows scores, Scratch& scratch) const {
    const int tokens = item.end - item.row, heads = q_.count, depth = round_up(q_.width, kChunk);
    const int zero_count = round_up(cache_.width, 64) + 64, seen = count(item.end - 1);
    float* const products =
        scratch.get<float>(kTileRows * kBlock + (kBlock + tokens * heads) * depth + zero_count);
    P* const keys = reinterpret_cast<P*>(products + kTileRows * kBlock);
    T* const zeros = reinterpret_cast<T*>(products + kTileRows * kBlock + kBlock * depth);
    S* const queries = reinterpret_cast<S*>(reinterpret_cast<float*>(zeros) + zero_count);
    std::fill_n(zeros, zero_count, T{});
    const RowTiles tiles{tokens * heads, kTileRows};
    for (int s = 0; s < tiles.count; ++s) {
      for (int r = 0, first = tiles.first_row(s); r < tiles.height(s); ++r) {
        const float* query = q_.at(item.row + (first + r) / heads, (first + r) % heads);
        PackedRows<S>{queries + first * depth, tiles.height(s)}.fill(r, query, q_.width);
      }
    }
    const Channels channels{q_.width, 0, 0};
    KVBlock<T> blocks[] = {{cache_, channels, zeros}, {cache_, channels, zeros}};
    blocks[item.block % 2].locate(slots_[item.row], 0, item.block, 0, seen);
    for (int b = item.block; b < std::min(item.block + kBlocks, ceil_div(seen, kBlock)); ++b) {
      blocks[(b + 1) % 2].locate(slots_[item.row], 0, b + 1, 0, seen);
      blocks[b % 2].pack(keys, nullptr, blocks[(b + 1) % 2]);
      const int end = round_up(std::min(seen - b * kBlock, kBlock), kPanel);
      for (int s = 0; s < tiles.count; ++s) {
        const int first = tiles.first_row(s), height = tiles.height(s);
        Prefetch none{reinterpret_cast<const char*>(keys), 0};
        for (int i = 0; i < end; i += kPanel) {
          const S* packed = queries + first * depth;
          multiply_tile<P, 0>(height,
                              {packed, keys + i * depth, depth, products + i, kBlock, false}, none);
        }
        for (int r = 0; r < height; ++r) {
          const int token = (first + r) / heads, head = (first + r) % heads;
          const Floats weight = splat(weights_[item.row + token][head]);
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
  static void list_best(float* scores, int count, int top_k, int32_t* indices, Scratch& scratch) {
    float* const sorted = scratch.get<float>(count);
    for (int i = 0; i < count; ++i) sorted[i] = scores[i] = std::isnan(scores[i]) ? 0 : scores[i];
    std::nth_element(sorted, sorted + top_k - 1, sorted + count, std::greater());
    const float threshold = sorted[top_k - 1];
    int ties = std::count(sorted, sorted + top_k, threshold);
    for (int i = 0; i < count; ++i) {
      if (scores[i] > threshold || (scores[i] == threshold && ties-- > 0)) *indices++ = i;
    }
  }

  const HeadRows q_;
  const Rows weights_;
  const int32_t *const slots_, *const positions_;
  const PagedCache cache_;
};

}  // namespace

void indexer_topk(Step step, HeadRows q, Rows weights, const int32_t* slots,
                  const int32_t* positions, PagedCache cache, int top_k, int32_t* indices) {
  with_entries(cache, [&]<class T>(T) {
    Indexer<T>(q, weights, slots, positions, cache).run(step, top_k, indices);
  });
}

}  // namespace chitu
