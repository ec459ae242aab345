// One call of attention, the pieces that it is cut into, and the memory in which they are worked.

#ifndef STATEOPS_NATIVE_ATTENTION_CALL_H_
#define STATEOPS_NATIVE_ATTENTION_CALL_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>

#include "cpu.h"
#include "floats.h"

namespace stateops {

enum class Format { kFloat32, kBFloat16, kFloat16, kE4M3, kE5M2, kInt8 };

constexpr int64_t ItemBytes(Format format) {
  return format == Format::kFloat32 ? 4 : format <= Format::kFloat16 ? 2 : 1;
}

inline constexpr int64_t kBlockRows = 64;  // these fit in the first-level cache
inline constexpr int64_t kTileQueries = 256, kPanelQueries = 64, kFewQueries = 16, kTaskRows = 512;
inline constexpr int64_t kLineFloats = kLineBytes / 4;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLowest = std::numeric_limits<float>::lowest();

constexpr int64_t RoundUp(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

// The floats between rows of a workspace. An odd number of lines spreads a column over the cache.
constexpr int64_t Stride(int64_t width) { return RoundUp(width, kLineFloats) | kLineFloats; }

// An array of float32 or bfloat16 with a row for each query.
template <typename Byte>
struct ByQuery {
  Byte* data;
  Format format;
  int64_t width;

  Byte* operator[](int64_t query) const { return data + query * width * ItemBytes(format); }
  void Fetch(int64_t query) const { PrefetchAll((*this)[query], width * ItemBytes(format)); }

  // Sets a row to `element(d)` for each `d`.
  template <typename Element>
  void Set(int64_t query, const Element& element) const {
    const int64_t count = width;
    if (format == Format::kFloat32) {
      float* const to = reinterpret_cast<float*>((*this)[query]);
      for (int64_t d = 0; d < count; ++d) to[d] = element(d);
      return;
    }
    uint16_t* const to = reinterpret_cast<uint16_t*>((*this)[query]);
    for (int64_t d = 0; d < count; ++d) {
      const float x = element(d);
      to[d] = std::isnan(x) ? 0x7FC0 : BFloat16::Round(x);
    }
  }
};

// The sizes are true, but no value in an array is trusted. `Operands` in `_ops/attention/case.py`
// describes the arrays. Those that a call doesn't have are null.
struct Attention {
  int64_t slots, tokens, q_heads, heads, head_dim, value_dim, layers, capacity;
  int64_t pages, page_size, table_width;  // 0 for a dense cache
  int64_t bias_slots, bias_heads, bias_tokens;
  bool packed, causal;
  float soft_cap;  // 0 for none
  Format format, q_format, out_format;
  const float *scale, *k_scales, *v_scales, *sinks, *bias;
  const char *q, *k, *v;
  const int32_t *n, *lengths, *dropped, *table, *layer, *window, *forgotten;
  // The results: for each query its values and, if wanted, its peak and the inverse of its total.
  char* out;
  float* statistics;
  // The backward pass takes those two numbers and `cotangent . out`, for each query. It gives the
  // gradient of the scaled queries and, if wanted, those of the rows, in the layout of the rows.
  const float* saved;
  const char* cotangent;
  char* dq;
  float *dk, *dv;

  ByQuery<const char> Queries() const { return {q, q_format, head_dim}; }
  ByQuery<char> Results() const { return {out, out_format, value_dim}; }
  ByQuery<const char> Cotangents() const { return {cotangent, Format::kFloat32, value_dim}; }
  ByQuery<char> QueryGradients() const { return {dq, Format::kFloat32, head_dim}; }

  int64_t group() const { return q_heads / heads; }
  // In a page, the values of a head follow its keys, and both have the wider one's size.
  int64_t values_after() const { return table != nullptr; }
  int64_t k_width() const { return table ? std::max(head_dim, value_dim) : head_dim; }
  int64_t v_width() const { return table ? std::max(head_dim, value_dim) : value_dim; }
  const char* Key(int64_t row) const { return k + row * k_width() * ItemBytes(format); }
  const char* Value(int64_t row) const { return v + row * v_width() * ItemBytes(format); }
  int64_t rows() const {
    return layers * heads * (table ? 2 * pages * page_size : slots * capacity);
  }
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
  bool few() const { return queries() <= kFewQueries; }
  int64_t Token(int64_t query) const { return token + query / call->group(); }
  int64_t Head(int64_t h, int64_t query) const {
    return (head + h) * call->group() + query % call->group();
  }
  // Its number among all the queries of the call.
  int64_t Query(int64_t h, int64_t query) const {
    return Token(query) * call->q_heads + Head(h, query);
  }

  // Copies a query's bias for `count` positions from `start`, to every `stride`th float.
  void ReadBias(int64_t h, int64_t query, int64_t start, int64_t count, float* to,
                int64_t stride) const {
    const Attention& a = *call;
    const int64_t t = Token(query) - (a.packed ? 0 : slot * a.tokens);
    const int64_t plane = slot % a.bias_slots * a.bias_heads + Head(h, query) % a.bias_heads;
    const float* const row = a.bias + (plane * a.bias_tokens + t % a.bias_tokens) * a.capacity;
    const int64_t column = start % a.capacity, straight = std::min(count, a.capacity - column);
    for (int64_t r = 0; r < straight; ++r) to[r * stride] = row[column + r];
    for (int64_t r = straight; r < count; ++r) to[r * stride] = row[r - straight];
  }

  // The index among all rows of the keys of the first head, for each position up to `stop`.
  // Positions go round a slot's rows, or its pages, which matters if the cache has a window.
  void FindRows(int64_t at, int64_t stop, int64_t* index) const {
    const Attention& a = *call;
    while (at < stop) {
      int64_t row = ((slot * a.heads + head) * a.layers + layer) * a.capacity + at % a.capacity;
      int64_t run = a.capacity - at % a.capacity, stride = 1;
      if (a.table) {
        const int64_t entry = at / a.page_size % a.table_width;
        const int64_t page = a.table[(slot * a.layers + layer) * a.table_width + entry];
        const int64_t first = layer * a.pages + std::clamp<int64_t>(page, 0, a.pages - 1);
        stride = 2 * a.heads, run = a.page_size - at % a.page_size;
        row = (first * a.page_size + at % a.page_size) * stride + 2 * head;
      }
      for (; run-- && at < stop; ++at, row += stride) *index++ = row;
    }
  }
};

// The running softmax of a tile's few queries, over the rows from `begin` to `end`. A tile with
// many queries is one task, which has no sums of its own.
struct Task {
  int64_t tile, begin, end;
  float *peaks, *totals, *sums;  // a row of `sums` is `value_dim`, in whole lines
};

// Floats that start on a cache line, and hold anything at first.
class Floats {
 public:
  explicit Floats(int64_t size) : memory_(size ? new float[size + kLineFloats] : nullptr) {}
  float* data() const {
    return memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes / 4;
  }

 private:
  std::unique_ptr<float[]> memory_;
};

// What one thread needs for tiles of up to `queries`, so that no task allocates.
struct Workspace {
  Floats q, q_rows, sums, statistics, keys, values;
  Floats cotangent, cotangent_rows, dk, dv;  // for the backward pass

  Workspace(const Attention& a, int64_t queries)
      : Workspace(RoundUp(queries, kPanelQueries), Stride(std::max(a.head_dim, a.value_dim)),
                  a.dq != nullptr) {}

 private:
  Workspace(int64_t queries, int64_t width, bool backward)
      : q(queries * width),
        q_rows(queries * width),
        sums(queries * width),
        statistics(3 * queries),
        keys(kBlockRows * width),
        values(kBlockRows * width),
        cotangent(backward * queries * width),
        cotangent_rows(backward * queries * width),
        dk(backward * kBlockRows * width),
        dv(backward * kBlockRows * width) {}
};

// Ends the softmax of query number `query`, whose sums are shifted by `peak`. Returns their factor.
inline float Finish(const Attention& a, int64_t query, float peak, float total) {
  const float inverse = total == 0 ? 0 : 1 / total;
  if (a.statistics) a.statistics[2 * query] = peak, a.statistics[2 * query + 1] = inverse;
  return inverse;
}

}  // namespace stateops

#endif  // STATEOPS_NATIVE_ATTENTION_CALL_H_
