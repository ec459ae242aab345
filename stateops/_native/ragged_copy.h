// The ragged copy on plain memory. It has no dependency on XLA, so that sanitizers can test it.
//
// Threads divide the output, not the segments: each takes a block of it at a time, and applies the
// segments that reach that block in their given order. No two threads write the same byte, and
// neither a sum nor the winner of an overlap depends on the number of threads.

#ifndef STATEOPS_NATIVE_RAGGED_COPY_H_
#define STATEOPS_NATIVE_RAGGED_COPY_H_

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu.h"
#include "floats.h"

namespace stateops {

// Untrusted segments, in rows, and the true sizes of the arrays that they index.
struct Segments {
  const int32_t *n, *read, *write;
  int64_t count, input_rows, output_rows;
};

// The segments cut down to the rows within both arrays, and indexed by the blocks that they write.
// Offsets are in units of the caller's choice, `row` of them to a row.
class Spans {
 public:
  Spans(const Segments segments, int64_t row) : spans_(new Span[segments.count]) {
    // Each index is read once, so the bounds hold even if the output overlaps the indices.
    Span* next = spans_.get();
    int64_t low = segments.output_rows, high = 0;
    uint64_t rows = 0;
    bool in_order = true;
    for (int64_t i = 0; i < segments.count; ++i) {
      const int64_t read = segments.read[i], write = segments.write[i];
      const int64_t room = std::min(segments.input_rows - read, segments.output_rows - write);
      const int64_t n = std::min<int64_t>(segments.n[i], room);
      if (n <= 0 || (read | write) < 0) continue;
      in_order &= write >= high;
      low = std::min(low, write), high = std::max(high, write + n), rows += n;
      *next++ = {read * row, write * row, (write + n) * row};
    }
    count_ = next - spans_.get(), ascending = in_order;
    begin = std::min(low, high) * row, end = high * row;
    size = std::min<uint64_t>(rows, segments.output_rows) * row;
  }

  // Prepares `InBlock` for blocks of `1 << block_shift` units. Until then, block 0 is everything.
  void Index(int block_shift) {
    shift = block_shift;
    if (ascending || end <= int64_t{1} << shift) return;  // `InBlock` needs no lists
    const int64_t first = begin >> shift;
    auto each = [&](auto visit) {
      for (int64_t i = count_; i-- > 0;) {
        const int64_t last = (spans_[i].end - 1) >> shift;
        for (int64_t b = spans_[i].begin >> shift; b <= last; ++b) visit(i, b - first);
      }
    };
    starts_.assign((end >> shift) - first + 2, 0);  // a counting sort, which keeps the order
    each([&](int64_t, int64_t block) { ++starts_[block]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    members_.resize(starts_.back());
    each([&](int64_t i, int64_t block) { members_[--starts_[block]] = i; });
  }

  // Calls `f(read, write, length)` for the part of each span that lies in `block`, in order. A few
  // spans earlier it calls `prefetch(read, length)`: hardware can't predict short runs.
  template <typename F, typename Hint>
  void InBlock(int64_t block, const F f, const Hint prefetch) const {
    constexpr int64_t kAhead = 8;
    const int64_t low = block << shift, high = (block + 1) << shift;
    auto visit = [&](const Span& s, const Span& later) {
      prefetch(later.read, later.end - later.begin);
      const int64_t write = std::max(s.begin, low);
      f(s.read + (write - s.begin), write, std::min(s.end, high) - write);
    };
    const Span *s = spans_.get(), *stop = s + count_;
    if (low >= end || high <= begin) return;
    if (starts_.empty()) {
      if (low) s = std::partition_point(s, stop, [&](const Span& x) { return x.end <= low; });
      for (; s != stop && s->begin < high; ++s) {
        visit(*s, s[std::min<int64_t>(kAhead, stop - s - 1)]);
      }
    } else {
      const int64_t b = block - (begin >> shift);
      for (int64_t k = starts_[b], last = starts_[b + 1] - 1; k <= last; ++k) {
        visit(s[members_[k]], s[members_[std::min(k + kAhead, last)]]);
      }
    }
  }

  int64_t begin, end, size;  // the range that is written, and the most units written within it
  bool ascending;            // whether each span begins after the one before has ended
  int shift = 62;            // log2 of the units in a block

 private:
  struct Span {
    int64_t read, begin, end;
  };
  std::unique_ptr<Span[]> spans_;
  int64_t count_;
  std::vector<int64_t> starts_, members_;  // from the first block written, each one's spans
};

alignas(kLineBytes) inline constexpr char kZeros[kLineBytes] = {};

// Up to this size a run is moved inline. Above it, streaming or the C library is faster.
inline constexpr int64_t kShortBytes = 2048;

// `memcpy`, or with `kZero` a `memset` that ignores `from`, which can stream.
template <bool kZero, typename Vectors>
void WriteBytes(Vectors, char* to, const char* from, int64_t size, bool stream) {
  if (size < kLineBytes || (size > kShortBytes && !(stream && Vectors::kStreams))) {
    kZero ? std::memset(to, 0, size) : std::memcpy(to, from, size);
    return;
  }
  auto source = [from](int64_t i) { return kZero ? kZeros : from + i; };
  const int64_t last = size - kLineBytes;
  int64_t i = -reinterpret_cast<uintptr_t>(to) % kLineBytes;
  if (i) Vectors::Move(to, source(0));
  if (size > kShortBytes) {
    for (; i <= last; i += kLineBytes) Vectors::Stream(to + i, source(i));
    if (i == size) return;
  }
  for (; i < last; i += kLineBytes) Vectors::Move(to + i, source(i));
  Vectors::Move(to + last, source(last));
}

inline void PrefetchStart(const void* run, int64_t bytes) {
  for (int64_t i = 0; i < 8; ++i) {  // a fixed count, which saves a mispredicted branch
    Prefetch(static_cast<const char*>(run) + std::min(i * kLineBytes, bytes - 1));
  }
}

// Calls `f(vectors, block)` on the blocks from byte `begin` to `end`. It writes `size` bytes.
template <typename Pool, typename F>
void ForBlocks(Pool& pool, const Tuning& tuning, Spans& spans, int64_t begin, int64_t end,
               int64_t size, const F f) {
  auto run = [&](int64_t block) {
    WithIsa(tuning.isa, [&](auto vectors) {
      f(vectors, block);
      if (size >= tuning.stream_bytes) vectors.Fence();
    });
  };
  const int64_t threads = ThreadsFor(pool, tuning, size);
  if (threads <= 1) return run(0);
  // Several blocks for each thread even out their loads. Sparse writes need wider blocks.
  int shift = tuning.task_shift - 2;
  while (shift <= tuning.task_shift && (size >> shift) > 8 * threads) ++shift;
  while (((end - begin) >> shift) > 512 * threads) ++shift;
  spans.Index(shift);
  const int64_t first = begin >> shift, last = (end - 1) >> shift;
  ParallelFor(pool, threads, last - first + 1, [&](int64_t i) { run(first + i); });
}

// Copies the segments' rows from `input` to `output`, or with `kZero` clears them.
template <bool kZero, typename Pool>
void Write(Pool& pool, const Tuning& tuning, const Segments& segments, int64_t row_bytes,
           const char* input, char* output) {
  Spans spans(segments, row_bytes);
  // The first part stays in the caches for whatever reads it next. The rest would only evict it.
  const double cached = std::min(1.0, static_cast<double>(tuning.stream_bytes) / (spans.size + 1));
  const int64_t stream_from =
      spans.begin + static_cast<int64_t>(cached * (spans.end - spans.begin));
  ForBlocks(pool, tuning, spans, spans.begin, spans.end, spans.size, [&](auto vectors, int64_t i) {
    auto write = [=](int64_t read, int64_t at, int64_t size) {
      WriteBytes<kZero>(vectors, output + at, input + read, size, at + size > stream_from);
    };
    spans.InBlock(i, write, [=](int64_t read, int64_t size) {
      if (!kZero) PrefetchStart(input + read, size);
    });
  });
}

// The usual sum has one term for each row, and needs no arithmetic. If the segments ascend, this
// copies their rows, clears the rest of `output`, and returns true.
template <typename Pool>
bool TrySpread(Pool& pool, const Tuning& tuning, const Segments& segments, int64_t row_bytes,
               const char* input, char* output) {
  Spans spans(segments, row_bytes);
  if (!spans.ascending) return false;
  const int64_t total = segments.output_rows * row_bytes, cached = tuning.stream_bytes;
  ForBlocks(pool, tuning, spans, 0, total, total, [&](auto vectors, int64_t block) {
    int64_t done = block << spans.shift;
    auto clear_until = [&](int64_t stop) {
      if (stop == done) return;
      WriteBytes<true>(vectors, output + done, nullptr, stop - done, stop > cached);
    };
    auto write = [&](int64_t read, int64_t at, int64_t size) {
      clear_until(at);
      WriteBytes<false>(vectors, output + at, input + read, size, at + size > cached);
      done = at + size;
    };
    spans.InBlock(block, write, [](int64_t, int64_t) {});
    clear_until(std::min(total, (block + 1) << spans.shift));
  });
  return true;
}

// Sums the segments' rows of `input` into all of `output`, starting from zero or, with `add`, from
// what it holds. `Out` is the reader's own type, or else `uint16_t` for a rounded bfloat16.
template <typename Reader, typename Out, typename Pool>
void Sum(Pool& pool, const Tuning& tuning, const Segments& segments, int64_t width,
         const Reader input, Out* output, bool add) {
  using Total = decltype(input(0));
  constexpr int kShift = 12;  // a block of totals stays in the first-level cache
  constexpr int64_t kBlock = 1 << kShift, kItem = sizeof(Out);
  Spans spans(segments, width);
  spans.Index(kShift);
  const int64_t size = segments.output_rows * width, blocks = (size + kBlock - 1) / kBlock;
  const bool stream = !add && size * kItem >= tuning.stream_bytes;

  auto sum_block = [&](auto vectors, int64_t block) {
    const int64_t low = block * kBlock, count = std::min(kBlock, size - low);
    char* const to = reinterpret_cast<char*>(output + low);
    alignas(kLineBytes) Total totals[kBlock];
    bool empty = true;
    auto add_span = [&](int64_t read, int64_t write, int64_t length) {
      if (std::exchange(empty, false)) {
        add ? std::memcpy(totals, to, count * kItem) : std::memset(totals, 0, sizeof(totals));
      }
      Total* const at = totals + (write - low);
      for (int64_t i = 0; i < length; ++i) at[i] += input(read + i);
    };
    spans.InBlock(block, add_span, [](int64_t, int64_t) {});
    if (empty) {
      if (!add) WriteBytes<true>(vectors, to, nullptr, count * kItem, stream);
    } else if constexpr (std::is_same_v<Out, Total>) {
      WriteBytes<false>(vectors, to, reinterpret_cast<char*>(totals), count * kItem, stream);
    } else {
      alignas(kLineBytes) Out rounded[kBlock];
      for (int64_t i = 0; i < count; ++i) rounded[i] = Reader::Round(totals[i]);
      WriteBytes<false>(vectors, to, reinterpret_cast<char*>(rounded), count * kItem, stream);
    }
  };
  const int64_t group = std::max<int64_t>(1, (int64_t{1} << tuning.task_shift) / (kBlock * kItem));
  const int64_t threads = ThreadsFor(pool, tuning, (add ? spans.size : size) * kItem);
  ParallelFor(pool, threads, (blocks + group - 1) / group, [&](int64_t task) {
    WithIsa(tuning.isa, [&](auto vectors) {
      const int64_t stop = std::min(blocks, (task + 1) * group);
      for (int64_t block = task * group; block < stop; ++block) sum_block(vectors, block);
      if (stream) vectors.Fence();
    });
  });
}

}  // namespace stateops

#endif  // STATEOPS_NATIVE_RAGGED_COPY_H_
