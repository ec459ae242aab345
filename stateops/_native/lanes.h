// Reading stored rows into vectors, and functions of each lane.

template <typename T>
T Load(const void* from) {
  T x;
  std::memcpy(&x, from, sizeof(x));
  return x;
}

inline void Store(float* to, V x) { std::memcpy(to, &x, sizeof(x)); }
inline V Splat(float x) { return x - V{}; }
inline V Max(V x, V other) { return x > other ? x : other; }  // `other` if `x` is NaN

// Elements `d` onwards of a stored row, as floats.
template <Format kFormat>
V Read(const char* row, int64_t d) {
  row += d * ItemBytes(kFormat);
  if constexpr (kFormat == Format::kFloat32) return Load<V>(row);
  if constexpr (kFormat == Format::kBFloat16) return FromBFloat16(Load<H>(row));
  if constexpr (kFormat == Format::kFloat16) return FromFloat16(Load<H>(row));
  if constexpr (kFormat == Format::kInt8) return FromInt8(Load<B>(row));
  const H x = Widen(Load<B>(row));
  if constexpr (kFormat == Format::kE5M2) return FromFloat16(x << 8);
  // As a float16 its exponent has a bias that is 8 larger. Only NaN carries into the top bit.
  const H magnitude = (x & 0x7F) << 7, nan = (magnitude + 0x80) & 0x4000;
  return FromFloat16(magnitude | nan | (x & 0x80) << 8) * 256.f;
}

// A whole stored row times `scale`, as floats, with zeros to the end of the last vector.
template <Format kFormat>
void WidenAs(const char* row, int64_t width, float scale, float* to) {
  int64_t d = 0;
  for (; d + kLanes <= width; d += kLanes) Store(to + d, Read<kFormat>(row, d) * scale);
  if (d == width) return;
  char rest[sizeof(V)] = {};
  std::memcpy(rest, row + d * ItemBytes(kFormat), (width - d) * ItemBytes(kFormat));
  Store(to + d, Read<kFormat>(rest, 0) * scale);
}

inline void WidenRow(Format format, const void* row, int64_t width, float scale, float* to) {
  static constexpr decltype(&WidenAs<Format::kFloat32>) kWiden[] = {
      WidenAs<Format::kFloat32>, WidenAs<Format::kBFloat16>, WidenAs<Format::kFloat16>,
      WidenAs<Format::kE4M3>,    WidenAs<Format::kE5M2>,     WidenAs<Format::kInt8>};
  kWiden[static_cast<int>(format)](static_cast<const char*>(row), width, scale, to);
}

// `exp(x)` for `x <= 0`, to about one unit in the last place.
inline V Exp(V x) {
  const V rounded = Fma(x, Splat(1.44269504f), Splat(0x1.8p23f)), n = rounded - 0x1.8p23f;
  const V r = Fma(n, Splat(2.12194440e-4f), Fma(n, Splat(-0.693359375f), x));
  V series = Splat(1.f / 5040);
  for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = Fma(series, r, Splat(c));
  }
  return x < -87.f ? V{} : series * (V)((((I)rounded + 127) & 255) << 23);
}

inline V Tanh(V x) {
  const V size = x < 0 ? -x : x, e = Exp(-2 * size), square = x * x, far = (1 - e) / (1 + e);
  const V near = x * (1 + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315))));
  return size < 0.125f ? near : x < 0 ? -far : far;
}

inline float SumOfLanes(V x) {
  for (int lanes = kLanes; lanes > 1; lanes /= 2) x = Pairs(x, x);
  return x[0];
}
