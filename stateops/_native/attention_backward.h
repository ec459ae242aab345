// The gradients of one tile. The scores are computed again, as in `attention_many.h`.

// Turns the scores into weights, and the weights' gradients into those of the products.
inline void Differentiate(const Panel& panel, Matrix saved, const float* slopes, Matrix scores,
                          Matrix gradients) {
  const int64_t rows = panel.rows;
  for (int64_t c = 0; c < panel.columns; c += kLanes) {
    const int64_t i = panel.first + c;
    const V peak = Load<V>(saved[0] + i), inverse = Load<V>(saved[1] + i);
    const V mean = Load<V>(saved[2] + i);
    for (int64_t r = 0; r < rows; ++r) {
      // The forward pass may have summed in another order, and rounded a score down.
      const V shifted = Load<V>(scores[r] + c) - peak;
      const V weight = Exp(shifted > 0 ? V{} : shifted) * inverse;
      V gradient = weight * (Load<V>(gradients[r] + c) - mean);
      if (slopes) gradient *= Load<V>(slopes + r * kPanelQueries + c);
      Store(scores[r] + c, weight), Store(gradients[r] + c, weight == 0 ? V{} : gradient);
    }
  }
}

inline void AddRow(const float* from, int64_t width, float* to) {
  for (int64_t d = 0; d < width; ++d) to[d] += from[d];
}

inline void AddGradients(const Tile& tile, const Workspace& space) {
  const Attention& a = *tile.call;
  const int64_t padded = RoundUp(tile.queries(), kPanelQueries);
  const Matrix saved{space.statistics.data(), padded};
  for (int64_t i = 0; i < padded; ++i) {
    const float* const from = i < tile.queries() ? a.saved + 3 * tile.Query(0, i) : nullptr;
    for (int j = 0; j < 3; ++j) saved[j][i] = from ? from[j] : 0;
  }
  const Matrix q = Gather(tile, a.Queries(), *a.scale, space.q_rows, space.q);
  const Matrix cotangent = Gather(tile, a.Cotangents(), 1, space.cotangent_rows, space.cotangent);
  const Matrix dk{space.dk.data(), q.stride}, dv{space.dv.data(), cotangent.stride};
  const int64_t k_columns = RoundUp(a.head_dim, kLanes), v_columns = RoundUp(a.value_dim, kLanes);
  std::fill_n(space.sums.data(), padded * a.head_dim, 0.f);
  alignas(kLineBytes) PanelScores memory[3];
  const Matrix weights{memory[0], kPanelQueries}, gradients{memory[1], kPanelQueries};
  float* const slopes = a.soft_cap ? memory[2] : nullptr;

  for (WideBlock block(tile, space); block.Advance();) {
    std::fill(dk[0], dk[block.count], 0.f), std::fill(dv[0], dv[block.count], 0.f);
    for (int64_t first = 0; first < tile.queries(); first += kPanelQueries) {
      const Panel panel(tile, block, first);
      const int64_t rows = panel.rows, columns = panel.columns;
      if (!rows) continue;
      ScoresOf(panel, block, space, weights, slopes);
      const Matrix given = panel.Of(space.cotangent, a.value_dim);
      Product{block.v, given, gradients, a.value_dim}.Run(rows, columns, block);
      Differentiate(panel, saved, slopes, weights, gradients);
      const Matrix dq = panel.Of(space.sums, a.head_dim);
      Product{block.k.Transposed(), gradients, dq, rows, true}.Run(a.head_dim, columns, block);
      if (!a.dk) continue;
      const Matrix own_q{q[first], q.stride}, own_cotangent{cotangent[first], cotangent.stride};
      Product{gradients, own_q, dk, panel.queries, true}.Run(rows, k_columns, block);
      Product{weights, own_cotangent, dv, panel.queries, true}.Run(rows, v_columns, block);
    }
    for (int64_t r = 0; a.dk && r < block.count; ++r) {
      AddRow(dk[r], a.head_dim, a.dk + block.index[r] * a.k_width());
      AddRow(dv[r], a.value_dim, a.dv + (block.index[r] + a.values_after()) * a.v_width());
    }
  }
  Scatter(tile, space.sums, [](int64_t) { return 1.f; }, a.QueryGradients());
}
