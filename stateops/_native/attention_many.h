// Attention for a tile of many queries, as two matrix products for each block of rows.
//
// Each query has a lane, so the scores are `[rows, queries]`. The rows then need no transposing,
// and the softmax no sum across lanes.

// Some rows of one head, widened to floats once for all the queries of the tile.
struct WideBlock {
  int64_t start, count, index[kBlockRows];
  Matrix k, v;

  WideBlock(const Tile& tile, const Workspace& space, int64_t start)
      : start(start),
        count(std::min(kBlockRows, tile.end - start)),
        k{space.keys.data(), Stride(tile.call->head_dim)},
        v{space.values.data(), Stride(tile.call->value_dim)} {
    const Attention& a = *tile.call;
    constexpr decltype(&WidenRow<Format::kFloat32>) kWiden[] = {
        WidenRow<Format::kFloat32>, WidenRow<Format::kBFloat16>, WidenRow<Format::kFloat16>,
        WidenRow<Format::kE4M3>,    WidenRow<Format::kE5M2>,     WidenRow<Format::kInt8>};
    const auto widen = kWiden[static_cast<int>(a.format)];
    const int64_t item = ItemBytes(a.format);
    tile.FindRows(start, start + count, index);
    for (int64_t r = 0; r < count; ++r) {
      const int64_t i = index[r], j = i + a.values_after();
      widen(a.k + i * a.k_width() * item, a.head_dim, a.k_scales ? a.k_scales[i] : 1, k[r]);
      widen(a.v + j * a.v_width() * item, a.value_dim, a.v_scales ? a.v_scales[j] : 1, v[r]);
    }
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

// Element 0 of a query, in such an array.
inline float* ColumnOf(const Floats& panels, int64_t width, int64_t query) {
  const int64_t column = query % kPanelQueries;
  return panels.data() + (query - column) * width + column;
}

// Copies a row for each query of the tile, times `scale`, to its column. Spare columns get zeros.
inline void ToColumns(const Tile& tile, const float* rows, int64_t width, float scale,
                      const Floats& panels) {
  for (int64_t i = 0; i < RoundUp(tile.queries(), kLanes); ++i) {
    const float* const from = i < tile.queries() ? rows + tile.Query(0, i) * width : nullptr;
    float* const to = ColumnOf(panels, width, i);
    for (int64_t d = 0; d < width; ++d) to[d * kPanelQueries] = from ? from[d] * scale : 0;
  }
}

inline void FromColumn(const Floats& panels, int64_t width, int64_t query, float scale, float* to) {
  const float* const from = ColumnOf(panels, width, query);
  for (int64_t d = 0; d < width; ++d) to[d] = from[d * kPanelQueries] * scale;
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
inline void ScoresOf(const Panel& panel, const WideBlock& block, const Workspace& space,
                     Matrix scores, float* slopes) {
  const Attention& a = *panel.tile.call;
  Product{block.k, panel.Of(space.q, a.head_dim), scores, a.head_dim}.Run(panel.rows, panel.columns);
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
  ToColumns(tile, a.q, a.head_dim, *a.scale, space.q);
  std::fill_n(space.sums.data(), padded * a.value_dim, 0.f);
  alignas(kLineBytes) PanelScores memory;
  alignas(kLineBytes) float fades[kPanelQueries];
  const Matrix weights{memory, kPanelQueries};
  for (int64_t start = tile.begin; start < tile.end; start += kBlockRows) {
    const WideBlock block(tile, space, start);
    for (int64_t first = 0; first < tile.queries(); first += kPanelQueries) {
      const Panel panel(tile, block, first);
      if (!panel.rows) continue;
      ScoresOf(panel, block, space, weights, nullptr);
      Weigh(panel, weights, peaks + first, totals + first, fades);
      const Matrix sums = panel.Of(space.sums, a.value_dim);
      Product{block.v.Transposed(), weights, sums, panel.rows, true, fades}.Run(a.value_dim,
                                                                                panel.columns);
    }
  }
  for (int64_t i = 0; i < tile.queries(); ++i) {
    const int64_t query = tile.Query(0, i);
    const float inverse = Finish(a, query, peaks[i], totals[i]);
    FromColumn(space.sums, a.value_dim, i, inverse, a.out + query * a.value_dim);
  }
}
