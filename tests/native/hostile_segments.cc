// A property test of the kernels on hostile segments, for the sanitizers, which `.ci/native` runs.
//
// It is C++ because they see little under XLA, which puts many buffers in one allocation and has
// uninstrumented threads. Each kernel must match a plain loop, bit for bit, with every tuning.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>

#include "ragged_copy.h"
#include "random_pool.h"

namespace stateops {
namespace {

struct Case {
  int64_t width = OneOf({1, 2, 3, 16, 33, 128, 1000, 5000});
  int64_t input_rows = 1 + Below(60'000 / width), output_rows = 1 + Below(60'000 / width);
  std::vector<int32_t> n, read, write;
  Tuning tuning{static_cast<Isa>(Below(static_cast<int>(BestIsa()) + 1)), OneOf({1, 1, 1 << 14}),
                OneOf({0, 1 << 13, 1 << 30}), static_cast<int>(OneOf({4, 10, 14, 18}))};

  Case() {
    using Limits = std::numeric_limits<int32_t>;
    const int64_t count = OneOf({0, 1, 2, 7, 60, 600}), longest = 2 * output_rows / (count + 1) + 2;
    const bool ascending = Below(2);
    for (int64_t i = 0, end = Below(2) * Below(output_rows); i < count; ++i) {
      n.push_back(Below(longest));
      read.push_back(Below(input_rows + 1));
      write.push_back(ascending ? end + Below(2) * Below(longest) : Below(output_rows + 1));
      end = write.back() + n.back();
      for (int32_t* x : {&n.back(), &read.back(), &write.back()}) {
        if (Below(ascending ? 4 * count : 12)) continue;
        *x = OneOf({Limits::min(), Limits::min() + 1, -1, 0, input_rows - 1, input_rows,
                    output_rows - 1, output_rows, Limits::max() - 1, Limits::max()});
      }
    }
  }

  Segments segments() const {
    return {n.data(),   read.data(), write.data(), std::distance(n.begin(), n.end()),
            input_rows, output_rows};
  }

  // Calls `f(from, to)` for each element that moves, in order.
  template <typename F>
  void Moves(F f) const {
    for (size_t i = 0; i < n.size(); ++i) {
      if (read[i] < 0 || write[i] < 0) continue;
      for (int64_t k = 0; k < n[i] && read[i] + k < input_rows && write[i] + k < output_rows; ++k) {
        for (int64_t j = 0; j < width; ++j)
          f((read[i] + k) * width + j, (write[i] + k) * width + j);
      }
    }
  }
};

template <typename T>
bool Same(const std::vector<T>& actual, const std::vector<T>& expected) {
  return std::memcmp(actual.data(), expected.data(), actual.size() * sizeof(T)) == 0;
}

template <bool kZero>
bool Writes(const Case& c, Pool& pool) {
  const auto input = Filled<char>(c.input_rows * c.width, std::ref(generator));
  auto output = Filled<char>(c.output_rows * c.width, std::ref(generator)), expected = output;
  c.Moves([&](int64_t from, int64_t to) { expected[to] = kZero ? 0 : input[from]; });
  Write<kZero>(pool, c.tuning, c.segments(), c.width, input.data(), output.data());
  return Same(output, expected);
}

bool Spreads(const Case& c, Pool& pool) {
  const auto input = Filled<char>(c.input_rows * c.width, std::ref(generator));
  auto output = Filled<char>(c.output_rows * c.width, std::ref(generator)), before = output;
  std::vector<char> expected(output.size());
  int64_t last = -1;
  bool ascending = true;
  c.Moves([&](int64_t from, int64_t to) {
    expected[to] = input[from];
    ascending &= std::exchange(last, to) < to;
  });
  const bool done = TrySpread(pool, c.tuning, c.segments(), c.width, input.data(), output.data());
  return done == ascending && Same(output, done ? expected : before);
}

// Numbers of many magnitudes, whose sum depends on its order.
double Number() { return std::ldexp(Below(1 << 20) - (1 << 19), Below(30) - 30); }

// `value(i)` is what `reader(i)` should give.
template <typename Out, typename Reader, typename Value>
bool Sums(const Case& c, Pool& pool, Reader reader, Value value) {
  using Total = decltype(reader(0));
  constexpr bool kRounds = !std::is_same_v<Out, Total>;
  const bool add = !kRounds && Below(2);
  auto output = Filled<Out>(c.output_rows * c.width, [] { return Below(100); }), expected = output;
  std::vector<Total> totals(output.size());
  if (add) totals.assign(output.begin(), output.end());
  c.Moves([&](int64_t from, int64_t to) { totals[to] += value(from); });
  for (size_t i = 0; i < totals.size(); ++i) {
    if constexpr (kRounds) {
      expected[i] = Reader::Round(totals[i]);
    } else {
      expected[i] = totals[i];
    }
  }
  Sum(pool, c.tuning, c.segments(), c.width, reader, output.data(), add);
  return Same(output, expected);
}

template <typename T>
bool SumsPlain(const Case& c, Pool& pool) {
  const auto input = Filled<T>(c.input_rows * c.width, Number);
  return Sums<T>(c, pool, Plain<T>{input.data()}, [&](int64_t i) { return input[i]; });
}

// The Python tests check how narrow floats are read and rounded, against NumPy.
template <typename Reader, typename Out>
bool SumsHalves(const Case& c, Pool& pool) {
  const auto input = Filled<uint16_t>(c.input_rows * c.width, [] { return generator() & 0xBFFF; });
  return Sums<Out>(c, pool, Reader{input.data()}, Reader{input.data()});
}

bool SumsCoded(const Case& c, Pool& pool) {
  const int bits = c.width % 8 ? 8 : OneOf({1, 2, 4, 8}), per_byte = 8 / bits;
  const auto input = Filled<uint8_t>(c.input_rows * c.width / per_byte, std::ref(generator));
  const auto values = Filled<float>(1 << bits, Number);
  return Sums<float>(c, pool, Coded{input.data(), values.data(), bits}, [&](int64_t i) {
    return values[input[i / per_byte] / (1 << i % per_byte * bits) % values.size()];
  });
}

int Main(int seeds) {
  const std::pair<const char*, bool (*)(const Case&, Pool&)> properties[] = {
      {"copy", Writes<false>},
      {"zero", Writes<true>},
      {"spread", Spreads},
      {"float32 sum", SumsPlain<float>},
      {"float64 sum", SumsPlain<double>},
      {"bfloat16 sum", SumsHalves<BFloat16, uint16_t>},
      {"float16 sum", SumsHalves<Float16, float>},
      {"coded sum", SumsCoded},
  };
  for (int seed = 0; seed < seeds; ++seed) {
    for (const auto& [name, holds] : properties) {
      generator.seed(seed);
      Pool pool;
      if (holds(Case(), pool)) continue;
      std::printf("The %s is wrong for seed %d.\n", name, seed);
      return 1;
    }
  }
  std::printf("%d cases passed.\n", seeds * static_cast<int>(std::size(properties)));
  return 0;
}

}  // namespace
}  // namespace stateops

int main(int argc, char** argv) { return stateops::Main(argc > 1 ? std::atoi(argv[1]) : 300); }
