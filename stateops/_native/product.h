// A product of small matrices, in tiles of registers.

// 24 sums for the 32 registers of AVX-512, and otherwise 12 for 16.
inline constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;

struct Matrix {
  float* data;
  int64_t stride, step = 1;  // between rows, and between columns
  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix Transposed() const { return {data, step, stride}; }
};

// `c = a b`, where only `a` may be transposed. With `adds` it is `c += a b`, after each column of
// `c` is multiplied by its `fades`, if there are any.
struct Product {
  Matrix a, b, c;
  int64_t depth;
  bool adds = false;
  const float* fades = nullptr;

  // `columns` is a number of whole vectors. It calls `meanwhile.Step()` between tiles.
  template <int kVectors = kTileVectors, typename Meanwhile>
  void Run(int64_t rows, int64_t columns, Meanwhile& meanwhile, int64_t column = 0) const {
    for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) {
      int64_t row = 0;
      // Eight rows are faster as four and four.
      for (; row + kTileRows <= rows && rows - row != 8; row += kTileRows) {
        meanwhile.Step();
        RunTile<kTileRows, kVectors>(row, column);
      }
      for (; row + 4 <= rows; row += 4) RunTile<4, kVectors>(row, column);
      for (; row < rows; ++row) RunTile<1, kVectors>(row, column);
    }
    if constexpr (kVectors > 1) Run<kVectors / 2>(rows, columns, meanwhile, column);
  }

  template <int kRows, int kVectors>
  void RunTile(int64_t row, int64_t column) const {
    V sums[kRows][kVectors] = {};
    const float *left = a[row], *right = b.data + column;
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        const V x = Splat(left[i * a.stride + k * a.step]);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) {
          sums[i][j] = Fma(x, Load<V>(right + k * b.stride + j * kLanes), sums[i][j]);
        }
      }
    }
    const Product self = *this;  // or it would be read again after each store
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const V fade = self.fades ? Load<V>(self.fades + column + j * kLanes) : Splat(1);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        float* const to = self.c[row + i] + column + j * kLanes;
        Store(to, self.adds ? Fma(Load<V>(to), fade, sums[i][j]) : sums[i][j]);
      }
    }
  }
};
