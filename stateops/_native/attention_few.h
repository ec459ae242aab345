// Attention for a tile of few queries, as in decoding. It reads each row where and as it is stored.

// The queries that share each load of a row. Four accumulators for each must fit in registers.
inline constexpr int kGroup = kLanes == 16 ? 4 : 2;

// One block of the rows of one head.
struct Rows {
  const char* data;
  const int64_t* index;
  int64_t bytes;
  const char* operator[](int64_t r) const { return data + index[r] * bytes; }
  // Starts to fetch `kBytes` of row `r`, from byte `first`.
  template <int kBytes>
  void Fetch(int64_t r, int64_t first) const {
    for (int i = 0; i < kBytes; i += kLineBytes) Prefetch<1>((*this)[r] + first + i);
  }
};

struct Block {
  Rows k, v, next_k, next_v;  // the next ones are fetched meanwhile
  int64_t start, count, q_width, v_width, sums_stride;
  alignas(kLineBytes) float k_scales[kBlockRows], v_scales[kBlockRows];
};

using Weights = float[kBlockRows];

// Adds the products of `kVectors` of each query with those of the four keys from `r`.
template <Format kFormat, int kQueries, int kVectors>
inline void AddProducts(const Block& block, int64_t r, int64_t d, const float* q,
                        V (&sums)[kQueries][4]) {
  for (int i = 0; i < 4; ++i) {
    block.next_k.Fetch<kVectors * kLanes * ItemBytes(kFormat)>(r + i, d * ItemBytes(kFormat));
  }
#pragma GCC unroll 4
  for (int j = 0; j < kVectors * kLanes; j += kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const V key = Read<kFormat>(block.k[r + i], d + j);
#pragma GCC unroll 4
      for (int g = 0; g < kQueries; ++g) {
        sums[g][i] = Fma(key, Load<V>(q + g * block.q_width + d + j), sums[g][i]);
      }
    }
  }
}

// The product of each query with the first `count` keys.
template <Format kFormat, int kQueries>
void Scores(const Block& block, int64_t count, const float* q, Weights* scores) {
  const int64_t width = block.q_width;
  for (int64_t r = 0; r < count; r += kLanes) {
    V parts[kQueries][kLanes / 4];
    for (int part = 0; part < kLanes / 4; ++part) {
      V sums[kQueries][4] = {};
      int64_t d = 0;
      for (; d + 4 * kLanes <= width; d += 4 * kLanes) {
        AddProducts<kFormat, kQueries, 4>(block, r + 4 * part, d, q, sums);
      }
      for (; d < width; d += kLanes) {
        AddProducts<kFormat, kQueries, 1>(block, r + 4 * part, d, q, sums);
      }
      for (int g = 0; g < kQueries; ++g) {
        parts[g][part] = Pairs(Pairs(sums[g][0], sums[g][1]), Pairs(sums[g][2], sums[g][3]));
      }
    }
    for (int g = 0; g < kQueries; ++g) {
      for (int n = kLanes / 8; n; n /= 2) {
        for (int i = 0; i < n; ++i) parts[g][i] = Pairs(parts[g][2 * i], parts[g][2 * i + 1]);
      }
      Store(scores[g] + r, parts[g][0]);
    }
  }
}

// Turns one query's scores into weights. Returns the factor by which its earlier sums shrink.
inline float Softmax(const Tile& tile, const Block& block, int64_t count, int64_t h, int64_t query,
                     float* weights, float& peak, float& total) {
  const Attention& a = *tile.call;
  const int64_t stop = a.causal ? tile.position + query / a.group() + 1 - block.start : count;
  const float low = a.causal ? stop - tile.window : 0, high = std::min(stop, count);
  alignas(kLineBytes) float bias[kBlockRows];
  if (a.bias) {
    tile.ReadBias(h, query, block.start, count, bias, 1);
    std::fill(bias + count, bias + kBlockRows, 0.f);
  }
  V lane, peaks = Splat(peak), totals = {};
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  const V hidden = Splat(-kInfinity);
  for (int64_t r = 0; r < count; r += kLanes, lane += float{kLanes}) {
    V x = Load<V>(weights + r);
    if (a.k_scales) x *= Load<V>(block.k_scales + r);
    if (a.soft_cap) x = a.soft_cap * Tanh(x / a.soft_cap);
    if (a.bias) x = Load<V>(bias + r) == hidden ? hidden : x + Load<V>(bias + r);
    x = lane < low ? hidden : x;
    x = lane < high ? x : hidden;
    peaks = Max(x, peaks);
    Store(weights + r, x);
  }
  const float before = peak;
  float lanes[kLanes];
  Store(lanes, peaks);
  for (int n = kLanes / 2; n; n /= 2) {
    for (int i = 0; i < n; ++i) lanes[i] = std::max(lanes[i], lanes[i + n]);
  }
  peak = lanes[0];
  for (int64_t r = 0; r < count; r += kLanes) {
    const V x = Exp(Load<V>(weights + r) - lanes[0]);
    totals += x;
    Store(weights + r, a.v_scales ? x * Load<V>(block.v_scales + r) : x);
  }
  const float fade = Exp(Splat(before - lanes[0]))[0];
  total = fade * total + SumOfLanes(totals);
  return fade;
}

// Adds `kVectors` of each weighted value, from element `d`.
template <Format kFormat, int kQueries, int kVectors>
void AddValues(const Block& block, int64_t count, int64_t d, const Weights* weights,
               const float* fades, float* out) {
  V sums[kQueries][kVectors] = {};
  for (int64_t r = 0; r < count; ++r) {
    const char* const row = block.v[r];
    block.next_v.Fetch<kVectors * kLanes * ItemBytes(kFormat)>(r, d * ItemBytes(kFormat));
    for (int i = 0; i < kVectors; ++i) {
      const V value = Read<kFormat>(row, d + i * kLanes);
      for (int g = 0; g < kQueries; ++g) sums[g][i] = Fma(value, Splat(weights[g][r]), sums[g][i]);
    }
  }
  for (int g = 0; g < kQueries; ++g) {
    for (int i = 0; i < kVectors; ++i) {
      float* const at = out + g * block.sums_stride + d + i * kLanes;
      Store(at, Fma(Load<V>(at), Splat(fades[g]), sums[g][i]));
    }
  }
}

// Adds a block to the running softmax of the queries of head `h`, from `first` on.
template <Format kFormat, int kQueries = kGroup>
void AddBlock(const Tile& tile, const Task& task, const Block& block, const float* q, int64_t h,
              int64_t first) {
  const int64_t queries = tile.queries();
  for (; first + kQueries <= queries; first += kQueries) {
    const int64_t i = h * queries + first, last = tile.Token(first + kQueries - 1) - tile.token;
    int64_t count = block.count, d = 0;
    if (tile.call->causal) count = std::min(count, tile.position + last + 1 - block.start);
    if (count <= 0) continue;
    alignas(kLineBytes) Weights weights[kQueries];
    float fades[kQueries];
    Scores<kFormat, kQueries>(block, count, q + i * block.q_width, weights);
    for (int g = 0; g < kQueries; ++g) {
      fades[g] = Softmax(tile, block, count, h, first + g, weights[g], task.peaks[i + g],
                         task.totals[i + g]);
    }
    float* const out = task.sums + i * block.sums_stride;
    for (; d + 4 * kLanes <= block.v_width; d += 4 * kLanes) {
      AddValues<kFormat, kQueries, 4>(block, count, d, weights, fades, out);
    }
    for (; d < block.v_width; d += kLanes) {
      AddValues<kFormat, kQueries, 1>(block, count, d, weights, fades, out);
    }
  }
  if constexpr (kQueries > 1) AddBlock<kFormat, kQueries - 1>(tile, task, block, q, h, first);
}

// A block of rows that don't end with a whole vector, copied and padded with zeros.
struct Padded {
  int64_t bytes, padded_bytes;
  char* memory;
  int64_t index[kBlockRows] = {};

  Rows Of(Rows rows) {
    if (bytes == padded_bytes) return rows;
    for (int64_t r = 0; r < kBlockRows; ++r) {
      char* const to = memory + (index[r] = r) * padded_bytes;
      std::fill(std::copy_n(rows[r], bytes, to), to + padded_bytes, 0);
    }
    return {memory, index, padded_bytes};
  }
};

inline void AttendFew(const Tile& tile, const Task& task, const Workspace& space) {
  const Attention& a = *tile.call;
  const int64_t item = ItemBytes(a.format), queries = tile.queries(), all = tile.heads * queries;
  Block block;
  block.q_width = RoundUp(a.head_dim, kLanes), block.v_width = RoundUp(a.value_dim, kLanes);
  block.sums_stride = RoundUp(a.value_dim, kLineFloats);
  std::fill_n(task.peaks, all, kLowest), std::fill_n(task.totals, all, 0.f);
  std::fill_n(task.sums, all * block.sums_stride, 0.f);
  float* const q = space.q.data();
  for (int64_t i = 0; i < all; ++i) {
    const char* const from = a.Queries()[tile.Query(i / queries, i % queries)];
    WidenRow(a.q_format, from, a.head_dim, *a.scale, q + i * block.q_width);
  }
  const int64_t after = a.values_after(), k_bytes = a.k_width() * item,
                v_bytes = a.v_width() * item;
  Padded keys{a.head_dim * item, block.q_width * item, reinterpret_cast<char*>(space.keys.data())};
  Padded values{a.value_dim * item, block.v_width * item,
                reinterpret_cast<char*>(space.values.data())};
  // The last row is repeated for two more blocks, so that no load or prefetch reaches a stale one.
  int64_t rows[kTaskRows + 2 * kBlockRows];
  tile.FindRows(task.begin, task.end, rows);
  std::fill_n(rows + (task.end - task.begin), 2 * kBlockRows, rows[task.end - task.begin - 1]);
  constexpr decltype(&AddBlock<Format::kFloat32>) kAdd[] = {
      AddBlock<Format::kFloat32>, AddBlock<Format::kBFloat16>, AddBlock<Format::kFloat16>,
      AddBlock<Format::kE4M3>,    AddBlock<Format::kE5M2>,     AddBlock<Format::kInt8>};
  for (block.start = task.begin; block.start < task.end; block.start += kBlockRows) {
    const int64_t* const index = &rows[block.start - task.begin];
    block.count = std::min(kBlockRows, task.end - block.start);
    for (int64_t h = 0; h < tile.heads; ++h) {
      block.k = keys.Of({a.k + 2 * h * k_bytes, index, k_bytes});
      block.v = values.Of({a.v + (2 * h + after) * v_bytes, index, v_bytes});
      const int64_t next = (h + 1) % tile.heads, *const later = next ? index : index + kBlockRows;
      block.next_k = {a.k + 2 * next * k_bytes, later, k_bytes};
      block.next_v = {a.v + (2 * next + after) * v_bytes, later, v_bytes};
      for (int64_t r = 0; a.k_scales && r < kBlockRows; ++r) {
        block.k_scales[r] = a.k_scales[index[r] + 2 * h];
        block.v_scales[r] = a.v_scales[index[r] + 2 * h + after];
      }
      kAdd[static_cast<int>(a.format)](tile, task, block, q, h, 0);
    }
  }
}
