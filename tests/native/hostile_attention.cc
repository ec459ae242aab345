// A property test of attention and its gradient on hostile counts and page tables, for the
// sanitizers.
//
// It must match a plain loop, and give the same bits with any number of threads.

#include <cstdio>
#include <cstdlib>
#include <numeric>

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

// The result and the gradients by the definition, in double.
struct Expected {
  const Attention& a;
  const Stored &q, &k, &v;
  const std::vector<float>& cotangent;
  std::vector<double> out = std::vector<double>(cotangent.size());
  std::vector<double> dq = std::vector<double>(q.values.size());
  std::vector<double> dk = std::vector<double>(k.values.size());
  std::vector<double> dv = std::vector<double>(v.values.size());

  int64_t Row(int64_t slot, int64_t h, int64_t at) const {
    if (!a.table)
      return ((slot * a.heads + h) * a.layers + *a.layer) * a.capacity + at % a.capacity;
    const int64_t entry =
        (slot * a.layers + *a.layer) * a.table_width + at / a.page_size % a.table_width;
    const int64_t page = *a.layer * a.pages + std::clamp<int64_t>(a.table[entry], 0, a.pages - 1);
    return 2 * ((page * a.page_size + at % a.page_size) * a.heads + h);
  }

  void AddQuery(int64_t slot, int64_t token, int64_t head, int64_t begin, int64_t end) {
    struct Term {
      int64_t key, value;
      double k_scale, v_scale, weight, slope, worth;
    };
    const int64_t query = token * a.q_heads + head;
    const double* const x = &q.values[query * a.head_dim];
    const float* const given = &cotangent[query * a.value_dim];
    std::vector<Term> terms;
    double total = a.sinks ? std::exp(a.sinks[head]) : 0, mean = 0;
    for (int64_t at = begin; at < end; ++at) {
      const int64_t i = Row(slot, head / a.group(), at), j = i + !!a.table;
      Term t{i * a.k_width(),
             j * a.v_width(),
             a.k_scales ? a.k_scales[i] : 1,
             a.v_scales ? a.v_scales[j] : 1,
             0,
             1,
             0};
      double score = 0;
      for (int64_t d = 0; d < a.head_dim; ++d) score += x[d] * k.values[t.key + d];
      score *= *a.scale * t.k_scale;
      if (a.soft_cap) {
        t.slope = 1 / std::pow(std::cosh(score / a.soft_cap), 2);
        score = a.soft_cap * std::tanh(score / a.soft_cap);
      }
      if (a.bias) score += a.bias[(slot * a.q_heads + head) * a.capacity + at % a.capacity];
      for (int64_t d = 0; d < a.value_dim; ++d)
        t.worth += given[d] * v.values[t.value + d] * t.v_scale;
      total += t.weight = std::exp(score), mean += t.weight * t.worth;
      terms.push_back(t);
    }
    if (!total) return;
    for (const Term& t : terms) {
      const double weight = t.weight / total, slope = weight * (t.worth - mean / total) * t.slope;
      for (int64_t d = 0; d < a.value_dim; ++d) {
        out[query * a.value_dim + d] += weight * t.v_scale * v.values[t.value + d];
        (a.table ? dk : dv)[t.value + d] += weight * given[d];
      }
      for (int64_t d = 0; d < a.head_dim; ++d) {
        dq[query * a.head_dim + d] += slope * t.k_scale * k.values[t.key + d];
        dk[t.key + d] += slope * *a.scale * x[d];
      }
    }
  }

  void AddAll() {
    const int64_t layer = *a.layer, width = a.q_heads * a.value_dim;
    const bool exists = 0 <= layer && layer < a.layers;
    for (int64_t slot = 0, token = 0; slot < a.slots; ++slot) {
      if (!a.packed) token = slot * a.tokens;
      const int64_t count = std::clamp<int64_t>(a.n[slot], 0, a.tokens - (a.packed ? token : 0));
      const int64_t at = exists ? slot * a.layers + layer : 0, lost = std::max(a.dropped[at], 0);
      const int64_t oldest = a.forgotten ? std::max(a.forgotten[at], 0) : 0;
      const int64_t length = std::clamp<int64_t>(a.lengths[at], 0, oldest + a.capacity);
      for (int64_t t = 0; t < count; ++t, ++token) {
        const int64_t end = a.causal ? length + lost - count + t + 1 : length;
        const int64_t begin = a.causal ? std::max<int64_t>(0, end - std::max(*a.window, 0)) : 0;
        if (!exists || begin < oldest || (a.causal ? end <= t || end > length : lost > 0)) {
          std::fill_n(&out[token * width], width, NAN);
          continue;
        }
        for (int64_t head = 0; head < a.q_heads; ++head) AddQuery(slot, token, head, begin, end);
      }
    }
  }
};

// Whether `run(pool, got)` fills `got` with what is `expected`, twice with the same bits.
template <typename Run>
bool Gives(const std::vector<const std::vector<double>*>& expected, double error, const Run& run) {
  std::vector<std::vector<float>> results[2];
  for (auto& got : results) {
    for (const auto* x : expected) got.emplace_back(x->size(), 7);
    Pool pool;
    run(pool, got);
  }
  auto close = [error](double x, float y) {
    return std::isnan(x) ? std::isnan(y) : std::abs(x - y) < error * (1 + std::abs(x));
  };
  for (size_t i = 0; i < expected.size(); ++i) {
    const std::vector<float>&first = results[0][i], &second = results[1][i];
    if (std::memcmp(first.data(), second.data(), 4 * first.size())) return false;
    if (!std::equal(expected[i]->begin(), expected[i]->end(), first.begin(), close)) return false;
  }
  return true;
}

char* Bytes(std::vector<float>& x) { return reinterpret_cast<char*>(x.data()); }

bool Holds() {
  Attention a{};
  a.slots = 1 + Below(3), a.tokens = OneOf({1, 1, 2, 5, 5, 23, 60}), a.heads = 1 + Below(2);
  a.q_heads = a.heads * OneOf({1, 1, 3, 5}), a.layers = 1 + Below(2);
  a.head_dim = OneOf({1, 7, 16, 64, 80}), a.value_dim = OneOf({a.head_dim, 3, 64});
  a.capacity = OneOf({1, 9, 70, a.tokens > 5 ? 130 : 600}), a.soft_cap = OneOf({0, 2});
  a.packed = Below(2), a.causal = Below(3), a.format = static_cast<Format>(Below(6));
  const bool paged = Below(2);
  const bool forgets = !Below(3);
  if (paged) {
    a.pages = 1 + Below(20), a.page_size = OneOf({1, 3, 16});
    a.table_width = (a.capacity + a.page_size - 1) / a.page_size + forgets;
  }
  a.q_format = static_cast<Format>(Below(2));
  const int64_t rows =
      a.layers * a.heads * (paged ? 2 * a.pages * a.page_size : a.slots * a.capacity);
  const int64_t queries = a.tokens * (a.packed ? 1 : a.slots) * a.q_heads;
  const Stored k(a.format, rows, paged ? std::max(a.head_dim, a.value_dim) : a.head_dim);
  const Stored v = paged ? k : Stored(a.format, rows, a.value_dim);
  auto number = [] { return Below(200) / 100.f - 1; };
  const Stored q(a.q_format, queries, a.head_dim);
  auto cotangent = Filled<float>(queries * a.value_dim, number);
  const auto sinks = Filled<float>(a.q_heads, number);
  const auto bias = Filled<float>(a.slots * a.q_heads * a.capacity,
                                  [&] { return Below(4) ? number() : -kInfinity; });
  auto counts = [](int64_t size, int64_t stop) {
    return Filled<int32_t>(size, [stop] { return Hostile(Below(stop)); });
  };
  const auto n = counts(a.slots, a.tokens + 1);
  const auto forgotten = counts(a.slots * a.layers, OneOf({1, 50, 1 << 30}));
  auto lengths = counts(a.slots * a.layers, a.capacity + 1);
  for (size_t i = 0; forgets && i < lengths.size(); ++i) {
    lengths[i] = static_cast<int32_t>(int64_t{lengths[i]} + forgotten[i]);
  }
  const auto dropped = counts(a.slots * a.layers, OneOf({1, 1, 3}));
  const auto table = counts(paged ? a.slots * a.layers * a.table_width : 0, a.pages);
  const int32_t layer = Hostile(Below(a.layers)), window = Hostile(OneOf({1, 5, 100, 1000}));
  const float scale = 0.3f;
  a.q = q.bytes.data(), a.k = k.bytes.data(), a.v = v.bytes.data(), a.scale = &scale,
  a.layer = &layer;
  a.n = n.data(), a.lengths = lengths.data(), a.dropped = dropped.data(), a.window = &window;
  if (paged) a.table = table.data();
  if (forgets) a.forgotten = forgotten.data();
  if (Below(2)) a.k_scales = k.scales.data(), a.v_scales = v.scales.data();
  if (Below(2)) a.sinks = sinks.data();
  if (Below(2)) a.bias = bias.data(), a.bias_slots = a.slots, a.bias_heads = a.q_heads;
  a.bias_tokens = 1;

  Expected expected{a, q, k, v, cotangent};
  expected.AddAll();
  const Tuning tuning{static_cast<Isa>(Below(static_cast<int>(BestIsa()) + 1)), 1};
  std::vector<float> statistics(2 * queries), saved;
  const bool forward = Gives({&expected.out}, 1e-5, [&](Pool& pool, auto& got) {
    Attention call = a;
    call.out = Bytes(got[0]), call.statistics = statistics.data();
    Attend(pool, tuning, {call});
  });
  const bool narrow = Gives({&expected.out}, 5e-3, [&](Pool& pool, auto& got) {
    std::vector<uint16_t> out(got[0].size());
    Attention call = a;
    call.out = reinterpret_cast<char*>(out.data()), call.out_format = Format::kBFloat16;
    Attend(pool, tuning, {call});
    for (size_t i = 0; i < out.size(); ++i) got[0][i] = BFloat16{out.data()}(i);
  });

  for (int64_t i = 0; i < queries; ++i) {
    const double* const out = &expected.out[i * a.value_dim];
    const float mean = std::inner_product(out, out + a.value_dim, &cotangent[i * a.value_dim], 0.0);
    saved.insert(saved.end(), {statistics[2 * i], statistics[2 * i + 1], mean});
  }
  std::vector<const std::vector<double>*> gradients{&expected.dq, &expected.dk, &expected.dv};
  gradients.resize(Below(4) ? 3 - paged : 1);
  return forward && narrow && Gives(gradients, 2e-4, [&](Pool& pool, auto& got) {
           Attention call = a;
           call.saved = saved.data(), call.cotangent = Bytes(cotangent), call.dq = Bytes(got[0]);
           if (got.size() > 1) call.dk = got[1].data(), call.dv = got.back().data();
           AttendBackward(pool, tuning, {call});
         });
}

}  // namespace
}  // namespace stateops

// No helper of a pool finds any memory. If a task asked for some, the process would end.
void* operator new(size_t size) {
  if (stateops::is_helper) throw std::bad_alloc();
  return std::malloc(size);
}
void* operator new[](size_t size) { return operator new(size); }
__attribute__((noinline)) void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { operator delete(memory); }
void operator delete[](void* memory) noexcept { operator delete(memory); }
void operator delete[](void* memory, size_t) noexcept { operator delete(memory); }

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
