// Attention over a dense or paged cache, on plain memory. It has no dependency on XLA, so that
// sanitizers can test it.
//
// The queries of a slot are cut into tiles. A tile with few queries is split further into runs of
// rows, whose partial sums are merged in order. Neither depends on the number of threads.

#ifndef STATEOPS_NATIVE_ATTENTION_H_
#define STATEOPS_NATIVE_ATTENTION_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "cpu.h"
#include "floats.h"

namespace stateops {

enum class Format { kFloat32, kBFloat16, kFloat16, kE4M3, kE5M2, kInt8 };

constexpr int64_t ItemBytes(Format format) {
  return format == Format::kFloat32 ? 4 : format <= Format::kFloat16 ? 2 : 1;
}

// One call. The sizes are true, but no value in an array is trusted. `Operands` in
// `_ops/attention/case.py` describes the arrays. Those that a call doesn't have are null.
struct Attention {
  int64_t slots, tokens, q_heads, heads, head_dim, value_dim, layers, capacity;
  int64_t pages, page_size;  // 0 for a dense cache
  int64_t bias_slots, bias_heads, bias_tokens;
  bool packed, causal;
  float soft_cap;  // 0 for none
  Format format;
  const float *q, *scale, *k_scales, *v_scales, *sinks, *bias;
  const char *k, *v;
  const int32_t *n, *lengths, *dropped, *table, *layer, *window;
  float* out;

  int64_t group() const { return q_heads / heads; }
  int64_t table_width() const { return (capacity + page_size - 1) / page_size; }
};

// Consecutive tokens of one slot, for some of the cache's heads.
struct Tile {
  const Attention* call;
  int64_t slot, layer, head, heads;
  int64_t token, tokens;  // among all the tokens of `q`
  int64_t position;       // of the first token, if the call is causal
  int64_t window;         // the most rows that a token sees
  int64_t begin, end;     // the rows that any of them sees
  int64_t task, tasks;    // those that share these rows
  int64_t queries() const { return tokens * call->group(); }  // for each head
  int64_t Token(int64_t query) const { return token + query / call->group(); }
  int64_t Head(int64_t h, int64_t query) const {
    return (head + h) * call->group() + query % call->group();
  }
};

// Zeroed floats that start on a cache line.
class Floats {
 public:
  explicit Floats(int64_t size = 0) : memory_(size ? size + kLineBytes / 4 : 0) {}
  float* data() {
    return memory_.data() + -reinterpret_cast<uintptr_t>(memory_.data()) % kLineBytes / 4;
  }

 private:
  std::vector<float> memory_;
};

// The running softmax of each query of a tile, over the rows from `begin` to `end`.
struct Task {
  int64_t tile, begin, end;
  int64_t width = 0;  // the floats in a row of `sums`
  Floats peaks{}, totals{}, sums{};
};

inline constexpr int64_t kBlockRows = 64;  // these fit in the first-level cache
inline constexpr int64_t kTileQueries = 64, kFewQueries = 16, kTaskRows = 512;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLowest = std::numeric_limits<float>::lowest();

// The index among all rows of the keys of the tile's first head, for each position of `task`. The
// last is repeated for two more blocks, so that no load or prefetch reaches a stale row.
inline std::vector<int64_t> RowsOf(const Tile& tile, const Task& task) {
  const Attention& a = *tile.call;
  std::vector<int64_t> rows(task.end - task.begin + 2 * kBlockRows);
  int64_t* next = rows.data();
  for (int64_t at = task.begin; at < task.end;) {
    int64_t row = ((tile.slot * a.heads + tile.head) * a.layers + tile.layer) * a.capacity + at;
    int64_t stop = task.end, stride = 1;
    if (a.table) {
      const int64_t entry = at / a.page_size, sequence = tile.slot * a.layers + tile.layer;
      const int64_t page = a.table[sequence * a.table_width() + entry];
      const int64_t first = tile.layer * a.pages + std::clamp<int64_t>(page, 0, a.pages - 1);
      stride = 2 * a.heads, stop = std::min(stop, (entry + 1) * a.page_size);
      row = (first * a.page_size + at % a.page_size) * stride + 2 * tile.head;
    }
    for (; at < stop; ++at, row += stride) *next++ = row;
  }
  std::fill(next, rows.data() + rows.size(), next[-1]);
  return rows;
}

}  // namespace stateops

#define STATEOPS_FOR_EACH_ISA "attention_task.h"
#include "vectors.h"

namespace stateops {

// Writes zeros for padding and NaN for a query that lacks a row, and adds tiles for the rest.
inline void AddTiles(const Attention& a, std::vector<Tile>& tiles) {
  const int64_t layer = a.layer ? *a.layer : 0, width = a.q_heads * a.value_dim;
  const int64_t window = a.window ? std::max(*a.window, 0) : a.capacity;
  const int64_t step = std::max<int64_t>(1, kTileQueries / a.group());
  const bool exists = 0 <= layer && layer < a.layers;
  int64_t done = 0;
  auto fill = [&](int64_t stop, float x) {
    std::fill(a.out + done * width, a.out + stop * width, x);
    done = stop;
  };
  for (int64_t slot = 0; slot < a.slots; ++slot) {
    if (!a.packed) fill(slot * a.tokens, 0);
    const int64_t n = std::clamp<int64_t>(a.n[slot], 0, a.tokens - (a.packed ? done : 0));
    const int64_t at = slot * a.layers + layer, stop = done + n;
    const int64_t length = exists ? std::clamp<int64_t>(a.lengths[at], 0, a.capacity) : 0;
    const int64_t dropped = exists ? std::max(a.dropped[at], 0) : 1, first = length + dropped - n;
    int64_t held = dropped ? 0 : n;
    if (a.causal) held = first < 0 ? 0 : std::max<int64_t>(0, n - dropped);
    for (int64_t t = 0; t < held; t += step) {
      const int64_t count = std::min(step, held - t), position = first + t;
      const int64_t begin = a.causal ? std::max<int64_t>(0, position + 1 - window) : 0;
      const int64_t end = a.causal ? position + count : length;
      // The heads of a page are interleaved, so one task streams through all of them.
      const int64_t heads = a.table && count * a.group() <= kFewQueries ? a.heads : 1;
      for (int64_t head = 0; head < a.heads; head += heads) {
        tiles.push_back(
            {&a, slot, layer, head, heads, done + t, count, position, window, begin, end, 0, 0});
      }
    }
    done += held;
    fill(stop, std::numeric_limits<float>::quiet_NaN());
  }
  fill(a.packed ? a.tokens : a.slots * a.tokens, 0);
}

// Merges the partial sums of a tile's tasks, and the sinks, into the output.
inline void Merge(const Tile& tile, Task* tasks) {
  const Attention& a = *tile.call;
  for (int64_t i = 0; i < tile.heads * tile.queries(); ++i) {
    const int64_t query = i % tile.queries(), head = tile.Head(i / tile.queries(), query);
    const float sink = a.sinks ? a.sinks[head] : -kInfinity;
    float peak = std::max(sink, kLowest);
    for (int64_t t = 0; t < tile.tasks; ++t) peak = std::max(peak, tasks[t].peaks.data()[i]);
    float total = std::exp(sink - peak);
    float* const out = a.out + (tile.Token(query) * a.q_heads + head) * a.value_dim;
    std::fill(out, out + a.value_dim, 0.f);
    for (Task* task = tasks; task != tasks + tile.tasks; ++task) {
      const float fade = std::exp(task->peaks.data()[i] - peak);
      const float* const sums = task->sums.data() + i * task->width;
      total += fade * task->totals.data()[i];
      for (int64_t d = 0; d < a.value_dim; ++d) out[d] += fade * sums[d];
    }
    const float inverse = total == 0 ? 0 : 1 / total;
    for (int64_t d = 0; d < a.value_dim; ++d) out[d] *= inverse;
  }
  for (Task* task = tasks; task != tasks + tile.tasks; ++task) task->sums = Floats();
}

template <typename Pool>
void Attend(Pool& pool, const Tuning& tuning, const std::vector<Attention>& calls) {
  std::vector<Tile> tiles;
  for (const Attention& a : calls) AddTiles(a, tiles);
  auto cost = [](const Tile& tile) {
    const int64_t row = tile.call->head_dim + tile.call->value_dim;
    return (tile.end - tile.begin) * tile.heads * (tile.queries() + 1) * row;
  };
  // With the dearest first, the threads finish together.
  std::sort(tiles.begin(), tiles.end(), [&](auto& x, auto& y) { return cost(x) > cost(y); });
  std::vector<Task> tasks;
  std::vector<std::atomic<int64_t>> unfinished(tiles.size());
  int64_t work = 0;
  for (int64_t i = 0; i < static_cast<int64_t>(tiles.size()); ++i) {
    Tile& tile = tiles[i];
    const int64_t run = tile.heads > 1 ? kTaskRows / 4 : kTaskRows;
    const int64_t rows = tile.queries() <= kFewQueries ? run : tile.call->capacity;
    tile.task = tasks.size(), work += cost(tile);
    for (int64_t at = tile.begin; at < tile.end; at += rows) {
      tasks.push_back({i, at, std::min(tile.end, at + rows)});
    }
    unfinished[i] = tile.tasks = tasks.size() - tile.task;
    if (!tile.tasks) Merge(tile, tasks.data());
  }
  ParallelFor(pool, ThreadsFor(pool, tuning, work), tasks.size(), [&](int64_t i) {
    const Tile& tile = tiles[tasks[i].tile];
    STATEOPS_DISPATCH(tuning.isa, RunTask)(tile, tasks[i]);
    if (--unfinished[tasks[i].tile] == 0) Merge(tile, &tasks[tile.task]);
  });
}

}  // namespace stateops

#endif  // STATEOPS_NATIVE_ATTENTION_H_
