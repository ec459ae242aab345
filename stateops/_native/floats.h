// Reading narrow floats, one element at a time.

#ifndef STATEOPS_NATIVE_FLOATS_H_
#define STATEOPS_NATIVE_FLOATS_H_

#include <cstdint>
#include <cstring>

namespace stateops {

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// Readers give element `i` of the input in the type in which it is summed.
template <typename T>
struct Plain {
  const T* data;
  T operator()(int64_t i) const { return data[i]; }
};

struct BFloat16 {
  const uint16_t* data;
  float operator()(int64_t i) const { return BitCast<float>(uint32_t{data[i]} << 16); }
  // To nearest even. A NaN stays one, since in a sum of bfloat16 its low bits are zero.
  static uint16_t Round(float x) {
    const uint32_t bits = BitCast<uint32_t>(x);
    return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }
};

struct Float16 {
  const uint16_t* data;
  float operator()(int64_t i) const {
    const int32_t magnitude = data[i] & 0x7FFF;
    const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224 : 112) << 23);
    const uint32_t subnormal = BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    const uint32_t small = magnitude < 0x400 ? ~0u : 0u;  // a branch wouldn't be vectorised
    return BitCast<float>((subnormal & small) | (normal & ~small) | (data[i] & 0x8000u) << 16);
  }
};

// Any type of 1, 2, 4 or 8 bits, packed from the low end of a byte, given the value of each code.
struct Coded {
  const uint8_t* data;
  const float* values;
  int bits;
  float operator()(int64_t i) const {
    return values[data[i * bits >> 3] >> (i * bits & 7) & ((1 << bits) - 1)];
  }
};

}  // namespace stateops

#endif  // STATEOPS_NATIVE_FLOATS_H_
