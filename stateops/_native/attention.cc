// The XLA FFI handler of attention and its gradient. It checks every size that it is told against
// its buffer.

#include "attention.h"

#include <new>
#include <optional>
#include <type_traits>

#include "xla/ffi/api/ffi.h"

namespace stateops {
namespace {

namespace ffi = xla::ffi;
using ffi::AnyBuffer, ffi::DataType, ffi::Error;

constexpr DataType kFormats[] = {ffi::F32,      ffi::BF16,   ffi::F16,
                                 ffi::F8E4M3FN, ffi::F8E5M2, ffi::S8};

DataType TypeOf(Format format) { return kFormats[static_cast<int>(format)]; }

// That of the queries or the results, which are bfloat16 or else must be float32.
Format FormatOf(const AnyBuffer& buffer) {
  return buffer.element_type() == ffi::BF16 ? Format::kBFloat16 : Format::kFloat32;
}

// The operands and then the results in order, for one element of the batch. Each is `[batch...,
// elements]`, and an operand's batch axis of size 1 is shared. Bit `i` of `present` says whether
// the call has array `i`.
struct Arrays {
  const ffi::RemainingArgs& args;
  const ffi::RemainingRets& results;
  int64_t present;
  AnyBuffer::Dimensions output;
  int64_t element;
  size_t operand = 0, result = 0;
  bool valid = true;

  // An operand if `T` is const, and otherwise a result.
  template <typename T>
  void Take(T*& data, DataType type, std::initializer_list<int64_t> shape, bool needed) {
    const bool given = present & 1;
    present >>= 1, data = nullptr, valid &= given || !needed;
    if (!given) return;
    std::optional<AnyBuffer> buffer;
    if constexpr (std::is_const_v<T>) {
      if (auto found = args.get<AnyBuffer>(operand++); found.has_value()) buffer = *found;
    } else {
      if (auto found = results.get<AnyBuffer>(result++); found.has_value()) buffer = **found;
    }
    valid &= buffer.has_value() && buffer->dimensions().size() == output.size();
    if (!valid) return;
    double size = 1;  // which can't wrap around
    for (int64_t n : shape) size *= n;
    const auto dims = buffer->dimensions();
    int64_t offset = 0, stride = dims.back() * ffi::ByteWidth(type), rest = element;
    for (size_t axis = dims.size() - 1; axis--; rest /= output[axis], stride *= dims[axis]) {
      valid &= dims[axis] == output[axis] || (dims[axis] == 1 && std::is_const_v<T>);
      if (dims[axis] > 1) offset += rest % output[axis] * stride;
    }
    valid &= buffer->element_type() == type && size == dims.back();
    if (valid) data = reinterpret_cast<T*>(static_cast<char*>(buffer->untyped_data()) + offset);
  }
};

// Points `a` at its arrays. Returns whether they all have its sizes.
bool TakeArrays(Attention& a, Arrays x) {
  const bool paged = a.pages;
  const int64_t batches = a.packed ? 1 : a.slots, widest = std::max(a.head_dim, a.value_dim);
  const int64_t k_width = paged ? widest : a.head_dim, v_width = paged ? widest : a.value_dim;
  const int64_t outer = paged ? a.pages : a.slots, rows = paged ? a.page_size : a.capacity;
  auto stored = [&](auto& data, DataType type, int64_t width, bool needed) {
    x.Take(data, type, {outer, a.layers, rows, a.heads, 1 + paged, width}, needed);
  };
  auto by_query = [&](auto& data, DataType type, int64_t width, bool needed) {
    x.Take(data, type, {batches, a.tokens, a.q_heads, width}, needed);
  };
  const DataType format = TypeOf(a.format);
  by_query(a.q, TypeOf(a.q_format), a.head_dim, true);
  stored(a.k, format, k_width, true);
  stored(a.v, format, v_width, !paged);
  stored(a.k_scales, ffi::F32, 1, false);
  stored(a.v_scales, ffi::F32, 1, a.k_scales && !paged);
  x.Take(a.table, ffi::S32, {a.slots, a.layers, paged ? a.table_width : -1}, paged);
  x.Take(a.lengths, ffi::S32, {a.slots, a.layers}, true);
  x.Take(a.dropped, ffi::S32, {a.slots, a.layers}, true);
  x.Take(a.n, ffi::S32, {a.slots}, true);
  x.Take(a.layer, ffi::S32, {}, false);
  x.Take(a.scale, ffi::F32, {}, true);
  x.Take(a.window, ffi::S32, {}, false);
  x.Take(a.sinks, ffi::F32, {a.q_heads}, false);
  x.Take(a.bias, ffi::F32, {a.bias_slots, a.bias_heads, a.bias_tokens, a.capacity}, false);
  x.Take(a.forgotten, ffi::S32, {a.slots, a.layers}, false);
  by_query(a.saved, ffi::F32, 3, false);
  by_query(a.cotangent, ffi::F32, a.value_dim, a.saved);
  by_query(a.out, TypeOf(a.out_format), a.value_dim, !a.saved);
  by_query(a.statistics, ffi::F32, 2, false);
  by_query(a.dq, ffi::F32, a.head_dim, a.saved);
  stored(a.dk, ffi::F32, k_width, false);
  stored(a.dv, ffi::F32, v_width, a.dk && !paged);
  if (paged) a.v = a.k, a.dv = a.dk;
  if (paged || !a.k_scales) a.v_scales = a.k_scales;
  return x.valid && !(a.out && a.dq);
}

Error Run(ffi::ThreadPool pool, ffi::Span<const int64_t> sizes, int64_t format, int64_t present,
          bool packed, bool causal, float soft_cap, ffi::RemainingArgs args,
          ffi::RemainingRets results) {
  Attention a{};
  int64_t* const fields[] = {&a.slots,       &a.tokens, &a.q_heads,   &a.heads,      &a.head_dim,
                             &a.value_dim,   &a.layers, &a.capacity,  &a.bias_slots, &a.bias_heads,
                             &a.bias_tokens, &a.pages,  &a.page_size, &a.table_width};
  const bool paged = sizes.size() == std::size(fields);
  auto q = args.get<AnyBuffer>(0);
  auto first = results.get<AnyBuffer>(0);
  if ((!paged && sizes.size() != std::size(fields) - 3) || format < 0 || format > 5 ||
      *std::min_element(sizes.begin(), sizes.end()) < 1 || !q.has_value() || !first.has_value() ||
      !(*first)->dimensions().size() || !(*first)->dimensions().back()) {
    return Error::InvalidArgument("the sizes or the format are invalid");
  }
  for (size_t i = 0; i < sizes.size(); ++i) *fields[i] = sizes[i];
  a.packed = packed, a.causal = causal, a.soft_cap = soft_cap;
  a.format = static_cast<Format>(format), a.q_format = FormatOf(*q),
  a.out_format = FormatOf(**first);
  if (a.q_heads % a.heads) return Error::InvalidArgument("the heads don't divide the query heads");
  const auto output = (*first)->dimensions();
  try {
    std::vector<Attention> calls((*first)->element_count() / output.back(), a);
    for (int64_t i = 0; i < static_cast<int64_t>(calls.size()); ++i) {
      if (!TakeArrays(calls[i], {args, results, present, output, i})) {
        return Error::InvalidArgument("an array doesn't have the given sizes");
      }
    }
    const bool backward = !calls.empty() && calls[0].dq;
    backward ? AttendBackward(pool, Tuning{}, calls) : Attend(pool, Tuning{}, calls);
  } catch (const std::bad_alloc&) {
    return Error(ffi::ErrorCode::kResourceExhausted, "no memory for the attention");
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
                                  .RemainingRets());
#pragma GCC visibility pop

}  // namespace stateops
