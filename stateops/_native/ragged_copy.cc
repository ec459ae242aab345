// The XLA FFI handlers of the ragged copy. They take every size from the buffers themselves.

#include "ragged_copy.h"

#include <cstdint>
#include <new>
#include <optional>

#include "xla/ffi/api/ffi.h"

namespace stateops {
namespace {

namespace ffi = xla::ffi;
using ffi::AnyBuffer, ffi::DataType, ffi::Error, ffi::ThreadPool;
using Indices = ffi::BufferR1<ffi::S32>;
using Output = ffi::Result<AnyBuffer>;

// XLA packs types that are narrower than a byte, though `ByteWidth` claims a byte for each.
// A type that is newer than this code has 0 bits, and is refused.
int64_t Bits(const AnyBuffer& x) {
  const DataType type = x.element_type();
  if (type == DataType::S1 || type == DataType::U1) return 1;
  if (type == DataType::S2 || type == DataType::U2) return 2;
  if (type == DataType::S4 || type == DataType::U4 || type == DataType::F4E2M1FN) return 4;
  if (type <= DataType::F8E8M0FNU) return 8 * ffi::ByteWidth(type);
  constexpr int kF8E5M3FNU = 37;  // newer than the oldest headers
  return static_cast<int>(type) == kF8E5M3FNU ? 8 : 0;
}

// Calls `kernel` with the segments between two arrays that have `width` elements in a row.
template <typename Kernel>
Error Run(int64_t width, Indices n, Indices read, Indices write, const AnyBuffer& input,
          const AnyBuffer& output, const Kernel& kernel) {
  const int64_t count = n.dimensions()[0];
  if (read.dimensions()[0] != count || write.dimensions()[0] != count) {
    return Error::InvalidArgument("the index vectors differ in length");
  }
  const int64_t inputs = input.element_count(), outputs = output.element_count();
  if (width <= 0 || width > std::min(inputs, outputs) || inputs % width || outputs % width) {
    return Error::InvalidArgument("the arrays don't consist of rows of the given width");
  }
  if (!Bits(input) || !Bits(output) || width * Bits(input) % 8) {
    return Error::InvalidArgument("the dtype is unknown, or its rows aren't whole bytes");
  }
  try {
    return kernel(Segments{n.typed_data(), read.typed_data(), write.typed_data(), count,
                           inputs / width, outputs / width});
  } catch (const std::bad_alloc&) {
    return Error(ffi::ErrorCode::kResourceExhausted, "no memory to index the segments");
  }
}

bool Aliased(const AnyBuffer& destination, Output output) {
  return destination.untyped_data() == output->untyped_data();
}

template <typename T>
T* Data(const AnyBuffer& x) {
  return static_cast<T*>(x.untyped_data());
}

// Zeroing clears the rows that a copy from `source` would write.
template <bool kZero>
Error WriteRows(ThreadPool pool, int64_t width, Indices n, Indices read, Indices write,
                AnyBuffer source, AnyBuffer destination, Output output) {
  if (!Aliased(destination, output)) return Error::InvalidArgument("the output isn't aliased");
  if (source.element_type() != output->element_type()) {
    return Error::InvalidArgument("the dtypes differ");
  }
  return Run(width, n, read, write, source, *output, [&](const Segments& segments) {
    Write<kZero>(pool, Tuning{}, segments, width * Bits(source) / 8, Data<char>(source),
                 Data<char>(*output));
    return Error::Success();
  });
}

// `values` has the value of each code of a source of at most 8 bits. With a `destination` the sums
// are added to it, and otherwise they start from zero.
Error SumRows(ThreadPool pool, int64_t width, Indices n, Indices read, Indices write,
              AnyBuffer source, ffi::BufferR1<ffi::F32> values,
              std::optional<AnyBuffer> destination, Output output) {
  const bool add = destination.has_value();
  if (add && !Aliased(*destination, output)) {
    return Error::InvalidArgument("the output isn't aliased");
  }
  return Run(width, n, read, write, source, *output, [&](const Segments& segments) {
    const DataType from = source.element_type(), to = output->element_type();
    if (from == to && !add &&
        TrySpread(pool, Tuning{}, segments, width * Bits(source) / 8, Data<char>(source),
                  Data<char>(*output))) {
      return Error::Success();
    }
    auto sum = [&](auto reader, auto out, int parts = 1) {
      Sum(pool, Tuning{}, segments, width * parts, reader, Data<decltype(out)>(*output), add);
      return Error::Success();
    };
    auto same = [&](auto zero, int parts = 1) {
      return sum(Plain<decltype(zero)>{Data<decltype(zero)>(source)}, zero, parts);
    };
    if (from == to) {
      if (to == ffi::F32 || to == ffi::C64) return same(0.f, to == ffi::C64 ? 2 : 1);
      if (to == ffi::F64 || to == ffi::C128) return same(0., to == ffi::C128 ? 2 : 1);
      if (to == ffi::BF16 && !add) return sum(BFloat16{Data<uint16_t>(source)}, uint16_t{});
    } else if (to == ffi::F32) {
      if (from == ffi::BF16) return sum(BFloat16{Data<uint16_t>(source)}, 0.f);
      if (from == ffi::F16) return sum(Float16{Data<uint16_t>(source)}, 0.f);
      if (const int bits = Bits(source); bits <= 8 && values.element_count() == 1u << bits) {
        return sum(Coded{Data<uint8_t>(source), values.typed_data(), bits}, 0.f);
      }
    }
    return Error::InvalidArgument("no sum is defined for these dtypes");
  });
}

// The pool, the width, the three index vectors and the source.
auto Bind() {
  return ffi::Ffi::Bind()
      .Ctx<ThreadPool>()
      .Attr<int64_t>("width")
      .Arg<Indices>()
      .Arg<Indices>()
      .Arg<Indices>()
      .Arg<AnyBuffer>();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(stateops_ragged_copy, WriteRows<false>,
                              Bind().Arg<AnyBuffer>().Ret<AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(stateops_ragged_zero, WriteRows<true>,
                              Bind().Arg<AnyBuffer>().Ret<AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    stateops_ragged_sum, SumRows,
    Bind().Arg<ffi::BufferR1<ffi::F32>>().OptionalArg<AnyBuffer>().Ret<AnyBuffer>());
#pragma GCC visibility pop

}  // namespace stateops
