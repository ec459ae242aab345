// Attention over a dense or paged cache and its gradient, on plain memory. It has no dependency on
// XLA, so that sanitizers can test it.
//
// The queries of a slot are cut into tiles. A tile with few queries is split further into runs of
// rows, whose partial sums are merged in order. Neither depends on the number of threads. All the
// memory is allocated before the first task starts.

#ifndef STATEOPS_NATIVE_ATTENTION_H_
#define STATEOPS_NATIVE_ATTENTION_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <tuple>
#include <vector>

#include "attention_call.h"
#include "cpu.h"

#define STATEOPS_FOR_EACH_ISA "attention_kernels.h"
#include "vectors.h"

namespace stateops {

// Adds tiles for the queries whose rows are held. For the other tokens it calls `blank(from, to,
// x)`, where `x` is zero for padding and NaN for a query that lacks a row.
template <typename Blank>
void AddTiles(const Attention& a, std::vector<Tile>& tiles, const Blank& blank) {
  const int64_t layer = a.layer ? *a.layer : 0;
  const int64_t window = a.window ? std::max(*a.window, 0) : a.capacity;
  const int64_t step = std::max<int64_t>(1, kTileQueries / a.group());
  const bool exists = 0 <= layer && layer < a.layers;
  const float nan = std::numeric_limits<float>::quiet_NaN();
  int64_t done = 0;
  for (int64_t slot = 0; slot < a.slots; ++slot) {
    if (!a.packed) blank(done, slot * a.tokens, 0), done = slot * a.tokens;
    const int64_t n = std::clamp<int64_t>(a.n[slot], 0, a.tokens - (a.packed ? done : 0));
    const int64_t at = slot * a.layers + layer;
    const int64_t oldest = exists && a.forgotten ? std::max(a.forgotten[at], 0) : 0;
    const int64_t length = exists ? std::clamp<int64_t>(a.lengths[at], 0, oldest + a.capacity) : 0;
    const int64_t dropped = exists ? std::max(a.dropped[at], 0) : 1, first = length + dropped - n;
    int64_t from = 0, to = dropped || oldest ? 0 : n;
    if (a.causal) to = first < 0 ? 0 : std::max<int64_t>(0, n - dropped);
    if (oldest) from = std::clamp<int64_t>(oldest + window - 1 - first, 0, to);
    for (int64_t t = from; t < to; t += step) {
      const int64_t count = std::min(step, to - t), position = first + t;
      const int64_t begin = a.causal ? std::max<int64_t>(0, position + 1 - window) : 0;
      const int64_t end = a.causal ? position + count : length;
      // The heads of a page are interleaved, so one task streams through all of them.
      const int64_t heads = a.table && a.out && count * a.group() <= kFewQueries ? a.heads : 1;
      for (int64_t head = 0; head < a.heads; head += heads) {
        tiles.push_back(
            {&a, slot, layer, head, heads, done + t, count, position, window, begin, end, 0, 0});
      }
    }
    blank(done, done + from, nan), blank(done + to, done + n, nan);
    done += n;
  }
  blank(done, a.packed ? a.tokens : a.slots * a.tokens, 0);
}

inline int64_t Cost(const Tile& tile) {
  const int64_t row = tile.call->head_dim + tile.call->value_dim;
  return (tile.end - tile.begin) * tile.heads * (tile.queries() + 1) * row;
}

// A workspace for each thread that `tiles` deserve. Their calls all have the same sizes.
template <typename Pool>
std::vector<Workspace> Workspaces(Pool& pool, const Tuning& tuning, const std::vector<Tile>& tiles,
                                  int64_t tasks) {
  int64_t work = 0, queries = 0;
  for (const Tile& tile : tiles) {
    work += Cost(tile), queries = std::max(queries, tile.heads * tile.queries());
  }
  std::vector<Workspace> spaces;
  const int64_t threads = std::min(std::max<int64_t>(1, ThreadsFor(pool, tuning, work)), tasks);
  for (int64_t i = 0; i < threads; ++i) spaces.emplace_back(*tiles[0].call, queries);
  return spaces;
}

// Merges the partial sums of a tile's tasks, and the sinks, into the output.
inline void Merge(const Tile& tile, const Task* tasks, const Floats& scratch) {
  const Attention& a = *tile.call;
  for (int64_t i = 0; i < tile.heads * tile.queries(); ++i) {
    const int64_t query = tile.Query(i / tile.queries(), i % tile.queries());
    const float sink = a.sinks ? a.sinks[query % a.q_heads] : -kInfinity;
    float peak = std::max(sink, kLowest);
    for (int64_t t = 0; t < tile.tasks; ++t) peak = std::max(peak, tasks[t].peaks[i]);
    float total = std::exp(sink - peak);
    float* const out = scratch.data();
    std::fill(out, out + a.value_dim, 0.f);
    for (const Task* task = tasks; task != tasks + tile.tasks; ++task) {
      const float fade = std::exp(task->peaks[i] - peak);
      const float* const sums = task->sums + i * RoundUp(a.value_dim, kLineFloats);
      total += fade * task->totals[i];
      for (int64_t d = 0; d < a.value_dim; ++d) out[d] += fade * sums[d];
    }
    const float inverse = Finish(a, query, peak, total);
    a.Results().Set(query, [=](int64_t d) { return out[d] * inverse; });
  }
}

// Gives the tasks of the tiles with few queries their sums, in memory that it returns.
inline Floats PartialSums(const std::vector<Tile>& tiles, std::vector<Task>& tasks) {
  auto sizes = [&](const Task& task) {
    const Tile& tile = tiles[task.tile];
    const int64_t queries = tile.few() ? tile.heads * tile.queries() : 0;
    return std::pair(RoundUp(queries, kLineFloats),
                     queries * RoundUp(tile.call->value_dim, kLineFloats));
  };
  int64_t size = 0;
  for (const Task& task : tasks) size += 2 * sizes(task).first + sizes(task).second;
  Floats memory(size);
  float* next = memory.data();
  for (Task& task : tasks) {
    const auto [queries, sums] = sizes(task);
    task.peaks = next, task.totals = next + queries, task.sums = next + 2 * queries;
    next = task.sums + sums;
  }
  return memory;
}

template <typename Pool>
void Attend(Pool& pool, const Tuning& tuning, const std::vector<Attention>& calls) {
  std::vector<Tile> tiles;
  for (const Attention& a : calls) {
    AddTiles(a, tiles, [&a](int64_t from, int64_t to, float x) {
      from *= a.q_heads, to *= a.q_heads;
      for (int64_t i = from; i < to; ++i) a.Results().Set(i, [x](int64_t) { return x; });
      if (a.statistics) std::fill(a.statistics + 2 * from, a.statistics + 2 * to, 0.f);
    });
  }
  // With the dearest first, the threads finish together.
  std::sort(tiles.begin(), tiles.end(), [](auto& x, auto& y) { return Cost(x) > Cost(y); });
  std::vector<Task> tasks;
  std::vector<std::atomic<int64_t>> unfinished(tiles.size());
  for (int64_t i = 0; i < static_cast<int64_t>(tiles.size()); ++i) {
    Tile& tile = tiles[i];
    const int64_t run = tile.heads > 1 ? kTaskRows / 4 : kTaskRows;
    const int64_t rows = tile.few() ? run : tile.end - tile.begin;
    tile.task = tasks.size();
    for (int64_t at = tile.begin; at < tile.end; at += rows) {
      tasks.push_back({i, at, std::min(tile.end, at + rows), nullptr, nullptr, nullptr});
    }
    unfinished[i] = tile.tasks = tasks.size() - tile.task;
    if (!tile.tasks) Merge(tile, tasks.data(), Floats(tile.call->value_dim));
  }
  const Floats sums = PartialSums(tiles, tasks);
  const std::vector<Workspace> spaces = Workspaces(pool, tuning, tiles, tasks.size());
  ParallelWork(pool, spaces.size(), tasks.size(), [&](int64_t i, int64_t thread) {
    const Tile& tile = tiles[tasks[i].tile];
    if (!tile.few()) return STATEOPS_DISPATCH(tuning.isa, AttendMany)(tile, spaces[thread]);
    STATEOPS_DISPATCH(tuning.isa, AttendFew)(tile, tasks[i], spaces[thread]);
    if (--unfinished[tasks[i].tile] == 0) Merge(tile, &tasks[tile.task], spaces[thread].sums);
  });
}

template <typename Pool>
void Clear(Pool& pool, const Tuning& tuning, float* data, int64_t size) {
  const int64_t step = int64_t{1} << tuning.task_shift;
  ParallelFor(pool, ThreadsFor(pool, tuning, size), (size + step - 1) / step, [&](int64_t i) {
    std::fill(data + i * step, data + std::min(size, (i + 1) * step), 0.f);
  });
}

// The tiles that may add to the same rows are one task, and take their turns in a fixed order.
template <typename Pool>
void AttendBackward(Pool& pool, const Tuning& tuning, const std::vector<Attention>& calls) {
  std::vector<Tile> tiles;
  for (const Attention& a : calls) {
    AddTiles(a, tiles, [&a](int64_t from, int64_t to, float) {
      std::fill(a.QueryGradients()[from * a.q_heads], a.QueryGradients()[to * a.q_heads], 0);
    });
    if (a.dk) Clear(pool, tuning, a.dk, a.rows() * a.k_width());
    if (a.dk && !a.table) Clear(pool, tuning, a.dv, a.rows() * a.v_width());
  }
  auto rows = [](const Tile& tile) {
    const Attention& a = *tile.call;
    return std::tuple(&a, tile.head, a.table ? 0 : tile.slot, a.dk ? 0 : tile.token);
  };
  std::sort(tiles.begin(), tiles.end(), [&](auto& x, auto& y) {
    return std::pair(rows(x), x.token) < std::pair(rows(y), y.token);
  });
  std::vector<size_t> starts;
  for (size_t i = 0; i < tiles.size(); ++i) {
    if (!i || rows(tiles[i]) != rows(tiles[i - 1])) starts.push_back(i);
  }
  const int64_t tasks = starts.size();
  starts.push_back(tiles.size());
  const std::vector<Workspace> spaces = Workspaces(pool, tuning, tiles, tasks);
  ParallelWork(pool, spaces.size(), tasks, [&](int64_t task, int64_t thread) {
    for (size_t i = starts[task]; i < starts[task + 1]; ++i) {
      STATEOPS_DISPATCH(tuning.isa, AddGradients)(tiles[i], spaces[thread]);
    }
  });
}

}  // namespace stateops

#endif  // STATEOPS_NATIVE_ATTENTION_H_
