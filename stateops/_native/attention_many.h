// Attention for a tile of many queries, as two matrix products for each block of rows.
//
// Each query has a lane, so the scores are `[rows, queries]`. The rows then need no transposing,
// and the softmax no sum across lanes.

// Goes through a tile's rows, and widens each block to floats once for all the queries.
struct WideBlock {
  const Tile& tile;
  Matrix k, v;
  int64_t start, count = 0, index[kBlockRows];
  int64_t next_count, next_index[kBlockRows], fetched;

  WideBlock(const Tile& tile, const Workspace& space)
      : tile(tile),
        k{space.keys.data(), Stride(tile.call->head_dim)},
        v{space.values.data(), Stride(tile.call->value_dim)},
        start(tile.begin) {
    FindNext();
  }

  // Moves to the next block, if there is one.
  bool Advance() {
    const Attention& a = *tile.call;
    start += count, count = next_count;
    std::copy_n(next_index, count, index);
    for (int64_t r = 0; r < count; ++r) {
      const int64_t i = index[r], j = i + a.values_after();
      WidenRow(a.format, a.Key(i), a.head_dim, a.k_scales ? a.k_scales[i] : 1, k[r]);
      WidenRow(a.format, a.Value(j), a.value_dim, a.v_scales ? a.v_scales[j] : 1, v[r]);
    }
    FindNext();
    return count;
  }

  // Starts to fetch one more row of the next block, while a product keeps the processor busy.
  void Step() {
    if (fetched == next_count) return;
    const Attention& a = *tile.call;
    const int64_t i = next_index[fetched++], item = ItemBytes(a.format);
    PrefetchAll(a.Key(i), a.head_dim * item);
    PrefetchAll(a.Value(i + a.values_after()), a.value_dim * item);
  }

 private:
  void FindNext() {
    next_count = std::min(kBlockRows, tile.end - start - count), fetched = 0;
    tile.FindRows(start + count, start + count + next_count, next_index);
  }
};

// The queries of a tile from `first`, and the first `rows` of a block, which are all that they see.
struct Panel {
  const Tile& tile;
  int64_t first, queries, columns, rows;

  Panel(const Tile& tile, const WideBlock& block, int64_t first)
      : tile(tile),
        first(first),
        queries(std::min(kPanelQueries, tile.queries() - first)),
        columns(RoundUp(queries, kLanes)),
        rows(block.count) {
    if (!tile.call->causal) return;
    rows = std::clamp<int64_t>(Stop(queries - 1) - block.start, 0, rows);
    if (Stop(0) - tile.window >= block.start + rows) rows = 0;
  }

  // The position after the last that a causal query sees.
  int64_t Stop(int64_t query) const {
    return tile.position + (first + query) / tile.call->group() + 1;
  }

  // Its part of an array that has a `[width, kPanelQueries]` matrix for each panel.
  Matrix Of(const Floats& panels, int64_t width) const {
    return {panels.data() + first * width, kPanelQueries};
  }
};

using PanelScores = float[kBlockRows * kPanelQueries];

inline constexpr int64_t kQueriesAhead = 8;  // rows of queries lie too far apart to be foreseen

// Element 0 of a query, in such an array.
inline float* ColumnOf(const Floats& panels, int64_t width, int64_t query) {
  const int64_t column = query % kPanelQueries;
  return panels.data() + (query - column) * width + column;
}

// Copies the tile's rows of `from`, times `scale`, both to `rows`, which it returns as a matrix,
// and to the columns of `panels`. Either is padded with zeros to whole vectors.
inline Matrix Gather(const Tile& tile, ByQuery<const char> from, float scale, const Floats& rows,
                     const Floats& panels) {
  const Matrix to{rows.data(), Stride(from.width)};
  const int64_t queries = tile.queries(), padded = RoundUp(queries, kLanes);
  for (int64_t i = 0; i < queries; ++i) {
    if (i + kQueriesAhead < queries) from.Fetch(tile.Query(0, i + kQueriesAhead));
    WidenRow(from.format, from[tile.Query(0, i)], from.width, scale, to[i]);
  }
  std::fill(to[queries], to[padded], 0.f);
  for (int64_t first = 0; first < padded; first += kLanes) {
    float* const columns = ColumnOf(panels, from.width, first);
    for (int64_t d = 0; d < from.width; ++d) {
      V x = {};
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) x[i] = to[first + i][d];
      Store(columns + d * kPanelQueries, x);
    }
  }
  return to;
}

// Copies the column of each query `i`, times `scale(i)`, to its row of `to`.
template <typename Scale>
void Scatter(const Tile& tile, const Floats& panels, const Scale& scale, ByQuery<char> to) {
  for (int64_t i = 0; i < tile.queries(); ++i) {
    if (i + kQueriesAhead < tile.queries()) to.Fetch(tile.Query(0, i + kQueriesAhead));
    const float *const from = ColumnOf(panels, to.width, i), factor = scale(i);
    to.Set(tile.Query(0, i), [=](int64_t d) { return from[d * kPanelQueries] * factor; });
  }
}

// Hides the rows that lie after a query, or behind its window.
inline void Hide(const Panel& panel, int64_t start, Matrix scores) {
  const int64_t window = panel.tile.window, rows = panel.rows;
  if (panel.Stop(0) >= start + rows && panel.Stop(panel.queries - 1) - window <= start) return;
  for (int64_t c = 0; c < panel.columns; c += kLanes) {
    V low, high;
    for (int i = 0; i < kLanes; ++i) {
      const int64_t stop = panel.Stop(c + i) - start;
      low[i] = stop - window, high[i] = stop;
    }
    for (int64_t r = 0; r < rows; ++r) {
      const V row = Splat(r), x = row < low ? Splat(-kInfinity) : Load<V>(scores[r] + c);
      Store(scores[r] + c, row < high ? x : Splat(-kInfinity));
    }
  }
}

// The scores of a panel, with -inf where hidden. `slopes` gets the derivative of the soft cap.
inline void ScoresOf(const Panel& panel, WideBlock& block, const Workspace& space, Matrix scores,
                     float* slopes) {
  const Attention& a = *panel.tile.call;
  Product{block.k, panel.Of(space.q, a.head_dim), scores, a.head_dim}.Run(panel.rows, panel.columns,
                                                                          block);
  for (int64_t r = 0; a.soft_cap && r < panel.rows; ++r) {
    for (int64_t c = 0; c < panel.columns; c += kLanes) {
      const V x = Tanh(Load<V>(scores[r] + c) / a.soft_cap);
      Store(scores[r] + c, a.soft_cap * x);
      if (slopes) Store(slopes + r * kPanelQueries + c, 1 - x * x);
    }
  }
  for (int64_t c = 0; a.bias && c < panel.columns; c += kLanes) {
    alignas(kLineBytes) float bias[kBlockRows * kLanes] = {};
    for (int64_t i = 0; i < std::min<int64_t>(kLanes, panel.queries - c); ++i) {
      panel.tile.ReadBias(0, panel.first + c + i, block.start, panel.rows, bias + i, kLanes);
    }
    for (int64_t r = 0; r < panel.rows; ++r) {
      const V x = Load<V>(bias + r * kLanes);
      Store(scores[r] + c, x == -kInfinity ? x : x + Load<V>(scores[r] + c));
    }
  }
  if (a.causal) Hide(panel, block.start, scores);
}

// Turns scores into weights. `fades` gets the factors by which the earlier sums shrink.
inline void Weigh(const Panel& panel, Matrix scores, float* peaks, float* totals, float* fades) {
  const int64_t rows = panel.rows;
  for (int64_t c = 0; c < panel.columns; c += kLanes) {
    const V before = Load<V>(peaks + c);
    V peak = before, other = before, total = {};
    for (int64_t r = 0; 2 * r < rows; ++r) {  // from both ends, so that neither waits for the other
      peak = Max(Load<V>(scores[r] + c), peak);
      other = Max(Load<V>(scores[rows - 1 - r] + c), other);
    }
    peak = Max(other, peak);
    for (int64_t r = 0; r < rows; ++r) {
      const V weight = Exp(Load<V>(scores[r] + c) - peak);
      Store(scores[r] + c, weight), total += weight;
    }
    const V fade = Exp(before - peak);
    Store(peaks + c, peak), Store(fades + c, fade);
    Store(totals + c, Fma(Load<V>(totals + c), fade, total));
  }
}

inline void AttendMany(const Tile& tile, const Workspace& space) {
  const Attention& a = *tile.call;
  const int64_t padded = RoundUp(tile.queries(), kPanelQueries);
  float *const peaks = space.statistics.data(), *const totals = peaks + padded;
  for (int64_t i = 0; i < padded; ++i) {
    const float sink = a.sinks ? a.sinks[tile.Head(0, i)] : -kInfinity;
    peaks[i] = std::max(sink, kLowest), totals[i] = a.sinks ? std::exp(sink - peaks[i]) : 0;
  }
  Gather(tile, a.Queries(), *a.scale, space.q_rows, space.q);
  std::fill_n(space.sums.data(), padded * a.value_dim, 0.f);
  alignas(kLineBytes) PanelScores memory;
  alignas(kLineBytes) float fades[kPanelQueries];
  const Matrix weights{memory, kPanelQueries};
  for (WideBlock block(tile, space); block.Advance();) {
    for (int64_t first = 0; first < tile.queries(); first += kPanelQueries) {
      const Panel panel(tile, block, first);
      if (!panel.rows) continue;
      ScoresOf(panel, block, space, weights, nullptr);
      Weigh(panel, weights, peaks + first, totals + first, fades);
      const Matrix sums = panel.Of(space.sums, a.value_dim);
      const Product weighted{block.v.Transposed(), weights, sums, panel.rows, true, fades};
      weighted.Run(a.value_dim, panel.columns, block);
    }
  }
  auto inverse = [&](int64_t i) { return Finish(a, tile.Query(0, i), peaks[i], totals[i]); };
  Scatter(tile, space.sums, inverse, a.Results());
}
