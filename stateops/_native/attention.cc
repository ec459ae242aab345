// The XLA FFI handler of attention. It checks every size that it is told against its buffer.

#include "attention.h"

#include <new>
#include <optional>

#include "xla/ffi/api/ffi.h"

namespace stateops {
namespace {

namespace ffi = xla::ffi;
using ffi::AnyBuffer, ffi::DataType, ffi::Error;

constexpr DataType kFormats[] = {ffi::F32,      ffi::BF16,   ffi::F16,
                                 ffi::F8E4M3FN, ffi::F8E5M2, ffi::S8};

// The operands in order, for one element of the batch. Each is `[batch..., elements]`, and a batch
// axis of size 1 is shared. Bit `i` of `present` says whether the call has operand `i`.
struct Operands {
  const ffi::RemainingArgs& args;
  int64_t present;
  AnyBuffer::Dimensions output;
  int64_t element;
  size_t next = 0;
  bool valid = true;

  template <typename T>
  void Take(const T*& data, DataType type, std::initializer_list<int64_t> shape, bool needed) {
    const bool given = present & 1;
    present >>= 1, data = nullptr, valid &= given || !needed;
    if (!given) return;
    const auto buffer = args.get<AnyBuffer>(next++);
    valid &= buffer.has_value() && buffer->dimensions().size() == output.size();
    if (!valid) return;
    double size = 1;  // which can't wrap around
    for (int64_t n : shape) size *= n;
    const auto dims = buffer->dimensions();
    int64_t offset = 0, stride = dims.back() * ffi::ByteWidth(type), rest = element;
    for (size_t axis = dims.size() - 1; axis--; rest /= output[axis], stride *= dims[axis]) {
      valid &= dims[axis] == 1 || dims[axis] == output[axis];
      if (dims[axis] > 1) offset += rest % output[axis] * stride;
    }
    valid &= buffer->element_type() == type && size == dims.back();
    if (valid)
      data = reinterpret_cast<const T*>(static_cast<char*>(buffer->untyped_data()) + offset);
  }
};

Error Run(ffi::ThreadPool pool, ffi::Span<const int64_t> sizes, int64_t format, int64_t present,
          bool packed, bool causal, float soft_cap, ffi::RemainingArgs args,
          ffi::Result<ffi::Buffer<ffi::F32>> out) {
  Attention a{};
  int64_t* const fields[] = {&a.slots,       &a.tokens, &a.q_heads,  &a.heads,      &a.head_dim,
                             &a.value_dim,   &a.layers, &a.capacity, &a.bias_slots, &a.bias_heads,
                             &a.bias_tokens, &a.pages,  &a.page_size};
  const bool paged = sizes.size() == std::size(fields);
  const auto output = out->dimensions();
  if ((!paged && sizes.size() != std::size(fields) - 2) || format < 0 || format > 5 ||
      *std::min_element(sizes.begin(), sizes.end()) < 1 || !output.size()) {
    return Error::InvalidArgument("the sizes or the format are invalid");
  }
  for (size_t i = 0; i < sizes.size(); ++i) *fields[i] = sizes[i];
  a.packed = packed, a.causal = causal, a.soft_cap = soft_cap;
  a.format = static_cast<Format>(format);
  const int64_t batches = packed ? 1 : a.slots, widest = std::max(a.head_dim, a.value_dim);
  if (a.q_heads % a.heads || 1.0 * batches * a.tokens * a.q_heads * a.value_dim != output.back()) {
    return Error::InvalidArgument("the output doesn't have the given sizes");
  }
  const int64_t outer = paged ? a.pages : a.slots, rows = paged ? a.page_size : a.capacity;
  try {
    std::vector<Attention> calls(out->element_count() / output.back(), a);
    for (int64_t i = 0; i < static_cast<int64_t>(calls.size()); ++i) {
      Attention& c = calls[i];
      Operands x{args, present, output, i};
      auto stored = [&](auto& data, DataType type, int64_t width, bool needed) {
        x.Take(data, type, {outer, a.layers, rows, a.heads, 1 + paged, width}, needed);
      };
      x.Take(c.q, ffi::F32, {batches, a.tokens, a.q_heads, a.head_dim}, true);
      stored(c.k, kFormats[format], paged ? widest : a.head_dim, true);
      stored(c.v, kFormats[format], paged ? widest : a.value_dim, !paged);
      stored(c.k_scales, ffi::F32, 1, false);
      stored(c.v_scales, ffi::F32, 1, c.k_scales && !paged);
      x.Take(c.table, ffi::S32, {a.slots, a.layers, paged ? a.table_width() : -1}, paged);
      x.Take(c.lengths, ffi::S32, {a.slots, a.layers}, true);
      x.Take(c.dropped, ffi::S32, {a.slots, a.layers}, true);
      x.Take(c.n, ffi::S32, {a.slots}, true);
      x.Take(c.layer, ffi::S32, {}, false);
      x.Take(c.scale, ffi::F32, {}, true);
      x.Take(c.window, ffi::S32, {}, false);
      x.Take(c.sinks, ffi::F32, {a.q_heads}, false);
      x.Take(c.bias, ffi::F32, {a.bias_slots, a.bias_heads, a.bias_tokens, a.capacity}, false);
      if (!x.valid) return Error::InvalidArgument("an operand doesn't have the given sizes");
      if (paged) c.v = c.k;
      if (paged || !c.k_scales) c.v_scales = c.k_scales;
      c.out = out->typed_data() + i * output.back();
    }
    Attend(pool, Tuning{}, calls);
  } catch (const std::bad_alloc&) {
    return Error(ffi::ErrorCode::kResourceExhausted, "no memory to plan the attention");
  }
  return Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(stateops_attention, Run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<ffi::Span<const int64_t>>("sizes")
                                  .Attr<int64_t>("format")
                                  .Attr<int64_t>("present")
                                  .Attr<bool>("packed")
                                  .Attr<bool>("causal")
                                  .Attr<float>("soft_cap")
                                  .RemainingArgs()
                                  .Ret<ffi::Buffer<ffi::F32>>());
#pragma GCC visibility pop

}  // namespace stateops
