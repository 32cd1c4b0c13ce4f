// Cuts a step's attention into tasks: which queries meet which blocks, and in what order.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "ops/kv_block.h"

namespace chitu {

// A row of the step, as a unit has it.
struct Token {
  int row;
  int from, to;  // the entries that it sees, or the places in its list
  bool listed;   // it sees a list of entries, in place of its slot's own
  bool resumed;  // an earlier stage has merged its first blocks
};

// Tokens that share the packing of some blocks, with all the query heads of some cache heads.
struct Unit {
  int first_token, tokens;
  int slot;                   // whose pages are read
  int from, to;               // what its tokens see between them
  int begin, end;             // blocks
  bool last;                  // its tokens have no blocks after these
  int head = 0, heads = 1;    // of the cache
  int64_t first_partial = 0;  // if it has several pieces: of its [queries][blocks] partials
};

// A task: some blocks of a unit.
struct Piece {
  int unit, begin, end;
};

// Units that can run at once. A token is in at most one of them for each head.
struct Stage {
  std::vector<Unit> units;
  std::vector<Piece> pieces;
};

// Slots that begin with the same pages meet those blocks together, in a stage for each level of
// the tree of prefixes. In the last stage, each slot meets the rest of its blocks.
class AttentionPlan {
 public:
  // `group` is the query heads of a cache head.
  AttentionPlan(Step step, const int32_t* slots, const int32_t* positions, const PagedCache& cache,
                AttentionRange range, int group, int partial_bytes)
      : cache_(cache),
        range_(range),
        group_(group),
        partial_bytes_(partial_bytes),
        threads_(step.pool.threads()) {
    const int rows = step.rows;
    std::vector<Sequence> sequences;
    tokens.reserve(rows);
    for (int row = 0, end = 0; row < rows; row = end) {
      while (end < rows && slots[end] == slots[row]) ++end;
      for (int i = row; i < end; ++i) tokens.push_back(token(i, positions[i], positions[end - 1]));
      // A sequence that fills a unit by itself would gain nothing.
      const bool shares = end - row < unit_tokens_ && !tokens.back().listed;
      sequences.push_back({slots[row], row, end - row, tokens[row].from / kBlock,
                           shares ? tokens[row].to / kBlock : 0});
    }
    while (add_shared_stage(sequences)) {
    }
    std::vector<Unit> units;
    for (const Sequence& s : sequences) {
      add_units(units,
                {s.row, s.rows, s.slot, 0, 0, s.next, std::numeric_limits<int>::max(), true});
    }
    add_stage(units);
  }

  std::vector<Token> tokens;  // the step's rows, and then those of each shared unit
  std::vector<Stage> stages;
  int64_t partials = 0;  // the most that a stage may have to store

 private:
  static constexpr int kUnitQueries = 192;  // at most this many share the packing of a block
  static constexpr int kPieceBlocks = 8;    // of all its heads, unless the threads need fewer
  static constexpr int kFewTokens = 8;      // their partials are small beside the cache
  static constexpr int kFewQueries = 8;     // that take less time than reading a block
  static constexpr int kUnitHeads = 8;      // at most
  static constexpr int64_t kPartialBytes = 128 << 20;  // the limit for units of more tokens

  // The rows of one slot.
  struct Sequence {
    int slot, row, rows;
    int next;       // the first block that no stage has yet
    int shareable;  // the blocks before this one are complete
  };

  // `last` is the position of its slot's last row.
  Token token(int row, int position, int last) const {
    const int own = cache_.count(position), window = range_.window;
    const int candidates = range_.causal ? own : cache_.count(last);
    const bool listed = range_.indices && candidates > range_.top_k;
    int to = listed ? range_.top_k : candidates;
    if (window && !range_.causal) to = std::min(to, own - 1 + window);
    return {row, window ? std::max(own - window, 0) : 0, to, listed, false};
  }

  const int32_t* pages(const Sequence& s) const {
    return cache_.table + s.slot * cache_.table_stride;
  }

  // The end of the blocks that both have in the same pages, from their next one on.
  int common_end(const Sequence& a, const Sequence& b) const {
    const int size = cache_.page_size, end = std::min(a.shareable, b.shareable);
    const int32_t* const own = pages(a);
    const int first = a.next * kBlock / size, stop = ceil_div(end * kBlock, size);
    const int same = std::mismatch(own + first, own + stop, pages(b) + first).first - own;
    return std::min(end, same * size / kBlock);
  }

  // Returns whether any sequences have their next block in common.
  bool add_shared_stage(std::vector<Sequence>& sequences) {
    if (sequences.size() < 2) return false;
    // By the next block and its last page, so that those with the same block are neighbours.
    std::vector<std::tuple<int, int32_t, Sequence*>> sorted;
    sorted.reserve(sequences.size());
    for (Sequence& s : sequences) {
      if (s.next >= s.shareable) continue;
      sorted.emplace_back(s.next, pages(s)[((s.next + 1) * kBlock - 1) / cache_.page_size], &s);
    }
    std::sort(sorted.begin(), sorted.end());

    std::vector<Unit> units;
    for (size_t first = 0, stop; first < sorted.size(); first = stop) {
      const Sequence leader = *std::get<Sequence*>(sorted[first]);
      int end = leader.shareable;
      for (stop = first + 1; stop < sorted.size(); ++stop) {
        const Sequence& other = *std::get<Sequence*>(sorted[stop]);
        const int common = other.next == leader.next ? common_end(leader, other) : 0;
        if (common <= leader.next) break;
        end = std::min(end, common);
      }
      if (stop - first < 2) continue;

      const int first_token = tokens.size();
      for (size_t i = first; i < stop; ++i) {
        Sequence& s = *std::get<Sequence*>(sorted[i]);
        for (int row = s.row; row < s.row + s.rows; ++row) {
          tokens.push_back(tokens[row]);
          tokens[row].resumed = true;
        }
        s.next = end;
      }
      const int count = tokens.size() - first_token;
      add_units(units, {first_token, count, leader.slot, 0, 0, leader.next, end, false});
    }
    if (!units.empty()) add_stage(units);
    return !units.empty();
  }

  // Cuts `whole` into units of few enough tokens, and narrows each to the blocks that they see.
  void add_units(std::vector<Unit>& units, const Unit& whole) const {
    const int most = ceil_div(whole.tokens, ceil_div(whole.tokens, unit_tokens_));
    for (int i = whole.first_token, stop = i + whole.tokens; i < stop;) {
      Unit unit = whole;
      unit.first_token = i, unit.tokens = 0, unit.from = tokens[i].from, unit.to = 0;
      do {
        unit.from = std::min(unit.from, tokens[i].from), unit.to = std::max(unit.to, tokens[i].to);
        ++unit.tokens, ++i;
      } while (i < stop && unit.tokens < most && !tokens[i].listed);
      unit.begin = std::max(unit.begin, unit.from / kBlock);
      unit.end = std::max(unit.begin, std::min(unit.end, ceil_div(unit.to, kBlock)));
      units.push_back(unit);
    }
  }

  // In the time that one query takes to meet one block.
  int64_t cost(const Unit& unit) const {
    return int64_t(unit.end - unit.begin) * unit.heads * (unit.tokens * group_ + kPackingCost);
  }

  // Few queries wait for memory, which gives a page's neighbouring heads sooner together than
  // apart: by half, on Zen 3. So they take several, as far as that leaves enough pieces for the
  // threads.
  int heads_together(const Unit& unit, int64_t total) const {
    const int blocks = unit.end - unit.begin;
    if (unit.tokens * group_ > kFewQueries || blocks == 0) return 1;
    const int64_t shortest = cost(unit) / blocks * std::min(blocks, 2);
    const int most = std::clamp<int64_t>(total / (4 * threads_ * shortest), 1, kUnitHeads);
    return ceil_div(cache_.heads, ceil_div(cache_.heads, most));
  }

  // Repeats the units for all heads, and cuts up any that would leave other threads waiting.
  void add_stage(const std::vector<Unit>& units) {
    int64_t total = 0, stored = 0;
    for (const Unit& unit : units) total += cost(unit) * cache_.heads;
    Stage& stage = stages.emplace_back();
    stage.units.reserve(units.size() * cache_.heads);
    stage.pieces.reserve(units.size() * cache_.heads);
    for (int head = 0; head < cache_.heads; ++head) {
      for (Unit unit : units) {
        const int together = heads_together(unit, total);
        if (head % together) continue;
        unit.head = head, unit.heads = std::min(together, cache_.heads - head);
        const int64_t blocks = unit.end - unit.begin;
        const int64_t own = blocks * unit.heads * unit.tokens * group_;
        // A piece should be at most a quarter of a thread's share; or a half, with many tokens,
        // whose partials cost more to store.
        const bool few = unit.tokens <= kFewTokens;
        const int64_t least = cost(unit) * (few ? 4 : 2) * threads_ / (total + 1) + 1;
        const bool large = threads_ > 1 && blocks > 2 && least > 1;
        const bool fits = few || (stored + own) * partial_bytes_ <= kPartialBytes;
        const int64_t usual = blocks / ceil_div(kPieceBlocks, unit.heads);
        const int count = large && fits ? std::clamp(usual, std::min(least, blocks), blocks) : 1;
        const auto edge = [&](int i) { return int(unit.begin + blocks * i / count); };
        for (int i = 0; i < count; ++i) {
          stage.pieces.push_back({int(stage.units.size()), edge(i), edge(i + 1)});
        }
        unit.first_partial = stored;
        stage.units.push_back(unit);
        if (count > 1) stored += own;
      }
    }
    partials = std::max(partials, stored);
  }

  const PagedCache& cache_;
  const AttentionRange range_;
  const int group_, partial_bytes_, threads_;
  const int unit_tokens_ = std::max(kUnitQueries / group_, 1);
};

}  // namespace chitu
