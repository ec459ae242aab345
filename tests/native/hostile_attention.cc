// A property test of attention on hostile counts and page tables, for the sanitizers.
//
// It must match a plain loop, and give the same bits with any number of threads.

#include <cstdio>

#include "attention.h"
#include "random_pool.h"

namespace stateops {
namespace {

int32_t Hostile(int64_t usual) {
  using Limits = std::numeric_limits<int32_t>;
  return Below(10) ? usual : OneOf({Limits::min(), -1, 0, 1 << 20, Limits::max()});
}

// The bits of -1.5, -1, 0, 0.5 and 1 in each format, and for int8 their doubles.
constexpr double kValues[] = {-1.5, -1, 0, 0.5, 1};
constexpr uint32_t kCodes[][5] = {{0xBFC00000, 0xBF800000, 0, 0x3F000000, 0x3F800000},
                                  {0xBFC0, 0xBF80, 0, 0x3F00, 0x3F80},
                                  {0xBE00, 0xBC00, 0, 0x3800, 0x3C00},
                                  {0xBC, 0xB8, 0, 0x30, 0x38},
                                  {0xBE, 0xBC, 0, 0x38, 0x3C},
                                  {0xFD, 0xFE, 0, 1, 2}};

struct Stored {
  std::vector<double> values;
  std::vector<char> bytes;
  std::vector<float> scales;

  Stored(Format format, int64_t rows, int64_t width)
      : values(rows * width), bytes(rows * width * ItemBytes(format)) {
    scales = Filled<float>(rows, [] { return 1.f / OneOf({1, 2, 4}); });
    for (int64_t i = 0; i < rows * width; ++i) {
      const int64_t k = Below(5), item = ItemBytes(format);
      values[i] = kValues[k] * (format == Format::kInt8 ? 2 : 1);
      std::memcpy(&bytes[i * item], &kCodes[static_cast<int>(format)][k], item);
    }
  }
};

// One query's result by the definition, in double.
void Expect(const Attention& a, const Stored& k, const Stored& v, int64_t slot, int64_t token,
            int64_t head, int64_t begin, int64_t end, double* out) {
  const int64_t widest = std::max(a.head_dim, a.value_dim), h = head / a.group();
  double total = a.sinks ? std::exp(a.sinks[head]) : 0;
  for (int64_t at = begin; at < end; ++at) {
    int64_t row = ((slot * a.heads + h) * a.layers + *a.layer) * a.capacity + at;
    if (a.table) {
      const int64_t entry = (slot * a.layers + *a.layer) * a.table_width() + at / a.page_size;
      const int64_t page = *a.layer * a.pages + std::clamp<int64_t>(a.table[entry], 0, a.pages - 1);
      row = 2 * ((page * a.page_size + at % a.page_size) * a.heads + h);
    }
    const double* key = &k.values[row * (a.table ? widest : a.head_dim)];
    const double* value = &v.values[a.table ? (row + 1) * widest : row * a.value_dim];
    const float* q = a.q + (token * a.q_heads + head) * a.head_dim;
    double score = 0;
    for (int64_t d = 0; d < a.head_dim; ++d) score += q[d] * key[d];
    score *= *a.scale * (a.k_scales ? a.k_scales[row] : 1);
    if (a.soft_cap) score = a.soft_cap * std::tanh(score / a.soft_cap);
    if (a.bias) score += a.bias[(slot * a.q_heads + head) * a.capacity + at];
    const double weight = std::exp(score), scale = a.v_scales ? a.v_scales[row + !!a.table] : 1;
    total += weight;
    for (int64_t d = 0; d < a.value_dim; ++d) out[d] += weight * scale * value[d];
  }
  for (int64_t d = 0; total && d < a.value_dim; ++d) out[d] /= total;
}

bool Holds() {
  Attention a{};
  a.slots = 1 + Below(3), a.tokens = OneOf({1, 1, 2, 5, 40}), a.heads = 1 + Below(2);
  a.q_heads = a.heads * OneOf({1, 1, 3, 5}), a.layers = 1 + Below(2);
  a.head_dim = OneOf({1, 7, 16, 64, 80}), a.value_dim = OneOf({a.head_dim, 3, 64});
  a.capacity = OneOf({1, 9, 70, a.tokens > 5 ? 130 : 600}), a.soft_cap = OneOf({0, 2});
  a.packed = Below(2), a.causal = Below(3), a.format = static_cast<Format>(Below(6));
  const bool paged = Below(2);
  if (paged) a.pages = 1 + Below(20), a.page_size = OneOf({1, 3, 16});
  const int64_t rows =
      a.layers * a.heads * (paged ? 2 * a.pages * a.page_size : a.slots * a.capacity);
  const int64_t tokens = a.tokens * (a.packed ? 1 : a.slots), width = a.q_heads * a.value_dim;
  const Stored k(a.format, rows, paged ? std::max(a.head_dim, a.value_dim) : a.head_dim);
  const Stored v = paged ? k : Stored(a.format, rows, a.value_dim);
  auto number = [] { return Below(200) / 100.f - 1; };
  const auto q = Filled<float>(tokens * a.q_heads * a.head_dim, number);
  const auto sinks = Filled<float>(a.q_heads, number);
  const auto bias = Filled<float>(a.slots * a.q_heads * a.capacity,
                                  [&] { return Below(4) ? number() : -kInfinity; });
  auto counts = [](int64_t size, int64_t stop) {
    return Filled<int32_t>(size, [stop] { return Hostile(Below(stop)); });
  };
  const auto n = counts(a.slots, a.tokens + 1),
             lengths = counts(a.slots * a.layers, a.capacity + 1);
  const auto dropped = counts(a.slots * a.layers, OneOf({1, 1, 3}));
  const auto table = counts(paged ? a.slots * a.layers * a.table_width() : 0, a.pages);
  const int32_t layer = Hostile(Below(a.layers)), window = Hostile(OneOf({1, 5, 100, 1000}));
  const float scale = 0.3f;
  a.q = q.data(), a.k = k.bytes.data(), a.v = v.bytes.data(), a.scale = &scale, a.layer = &layer;
  a.n = n.data(), a.lengths = lengths.data(), a.dropped = dropped.data(), a.window = &window;
  if (paged) a.table = table.data();
  if (Below(2)) a.k_scales = k.scales.data(), a.v_scales = v.scales.data();
  if (Below(2)) a.sinks = sinks.data();
  if (Below(2)) a.bias = bias.data(), a.bias_slots = a.slots, a.bias_heads = a.q_heads;
  a.bias_tokens = 1;

  std::vector<double> expected(tokens * width);
  for (int64_t slot = 0, token = 0; slot < a.slots; ++slot) {
    if (!a.packed) token = slot * a.tokens;
    const int64_t count = std::clamp<int64_t>(n[slot], 0, a.packed ? tokens - token : a.tokens);
    const bool exists = 0 <= layer && layer < a.layers;
    const int64_t at = exists ? slot * a.layers + layer : 0, lost = std::max(dropped[at], 0);
    const int64_t length = std::clamp<int64_t>(lengths[at], 0, a.capacity);
    for (int64_t t = 0; t < count; ++t, ++token) {
      const int64_t end = a.causal ? length + lost - count + t + 1 : length;
      const int64_t begin = a.causal ? std::max<int64_t>(0, end - window) : 0;
      double* const out = &expected[token * width];
      if (!exists || (a.causal ? end <= t || end > length : lost > 0)) {
        std::fill_n(out, width, NAN);
        continue;
      }
      for (int64_t head = 0; head < a.q_heads; ++head) {
        Expect(a, k, v, slot, token, head, begin, end, out + head * a.value_dim);
      }
    }
  }

  const Tuning tuning{static_cast<Isa>(Below(static_cast<int>(BestIsa()) + 1)), 1};
  std::vector<float> outs[2];
  for (auto& out : outs) {
    out.assign(tokens * width, 7), a.out = out.data();
    Pool pool;
    Attend(pool, tuning, {a});
  }
  auto close = [](double x, float y) {
    return std::isnan(x) ? std::isnan(y) : std::abs(x - y) < 1e-5;
  };
  return !std::memcmp(outs[0].data(), outs[1].data(), 4 * outs[0].size()) &&
         std::equal(expected.begin(), expected.end(), outs[0].begin(), close);
}

}  // namespace
}  // namespace stateops

int main() {
  constexpr int kSeeds = 1000;
  for (int seed = 0; seed < kSeeds; ++seed) {
    stateops::generator.seed(seed);
    if (stateops::Holds()) continue;
    std::printf("Attention is wrong for seed %d.\n", seed);
    return 1;
  }
  std::printf("%d cases passed.\n", kSeeds);
}
