// What the kernels share: the run-time choice of vector instructions, and parallel loops.

#ifndef STATEOPS_NATIVE_CPU_H_
#define STATEOPS_NATIVE_CPU_H_

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <thread>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define STATEOPS_X86 1
#define STATEOPS_AVX2 __attribute__((target("avx2,fma")))
#define STATEOPS_AVX512 __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#endif

namespace stateops {

inline constexpr int64_t kLineBytes = 64;

// Each instruction set moves one cache line. `Stream` writes an aligned line around the caches,
// and other threads are sure to see it only after a `Fence`.
struct Portable {
  static constexpr bool kStreams = false;
  static void Move(char* to, const char* from) { std::memcpy(to, from, kLineBytes); }
  static void Stream(char* to, const char* from) { Move(to, from); }
  static void Fence() {}
};

#ifdef STATEOPS_X86
struct Avx2 {
  static constexpr bool kStreams = true;
  STATEOPS_AVX2 static void Move(char* to, const char* from) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), Load(from));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 32), Load(from + 32));
  }
  STATEOPS_AVX2 static void Stream(char* to, const char* from) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), Load(from));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + 32), Load(from + 32));
  }
  static void Fence() { _mm_sfence(); }
  STATEOPS_AVX2 static __m256i Load(const char* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  }
  template <typename F>
  STATEOPS_AVX2 __attribute__((flatten)) static void Run(const F& f) {
    f(Avx2{});
  }
};

struct Avx512 {
  static constexpr bool kStreams = true;
  STATEOPS_AVX512 static void Move(char* to, const char* from) {
    _mm512_storeu_si512(to, _mm512_loadu_si512(from));
  }
  STATEOPS_AVX512 static void Stream(char* to, const char* from) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }
  static void Fence() { _mm_sfence(); }
  template <typename F>
  STATEOPS_AVX512 __attribute__((flatten)) static void Run(const F& f) {
    f(Avx512{});
  }
};
#endif

// A `kLocality` of 3 fetches into the first-level cache, and of 1 into a larger one.
template <int kLocality = 3>
void Prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address, 0, kLocality);
#endif
}

inline void PrefetchAll(const void* address, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kLineBytes) {
    Prefetch<2>(static_cast<const char*>(address) + i);
    // GCC drops a call to a function that only prefetches.
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
}

enum class Isa { kPortable, kAvx2, kAvx512 };

// The widest instruction set that this processor runs.
inline Isa BestIsa() {
#ifdef STATEOPS_X86
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::kAvx2;
#endif
  return Isa::kPortable;
}

// Calls `f` with one of the structs above. `f` is inlined into a function that is compiled for
// that instruction set, so its plain loops are vectorised for it too.
template <typename F>
void WithIsa([[maybe_unused]] Isa isa, const F& f) {
#ifdef STATEOPS_X86
  if (isa == Isa::kAvx512) return Avx512::Run(f);
  if (isa == Isa::kAvx2) return Avx2::Run(f);
#endif
  f(Portable{});
}

// What affects the speed of a kernel, and never its result.
struct Tuning {
  Isa isa = BestIsa();
  int64_t thread_bytes = 256 << 10;  // the least work that pays for waking a thread
  int64_t stream_bytes = 8 << 20;    // output beyond this much bypasses the caches
  int task_shift = 18;               // log2 of the bytes in a typical task
};

template <typename Pool>
int64_t ThreadsFor(Pool& pool, const Tuning& tuning, int64_t bytes) {
  const int64_t useful = bytes / tuning.thread_bytes;
  return useful < 2 ? 1 : std::min<int64_t>(useful, pool.num_threads());
}

// Calls `task(i, thread)` for each `i` below `count`, on at most `threads` threads: this one, which
// is number 0, and helpers from `pool`. They take tasks from a counter, so a busy pool delays
// nothing and can't deadlock. A task must not throw, and so not allocate: a pool would end the
// process.
template <typename Pool, typename Task>
void ParallelWork(Pool& pool, int64_t threads, int64_t count, const Task& task) {
  const int64_t helpers = std::min(threads, count) - 1;
  if (helpers <= 0) {
    for (int64_t i = 0; i < count; ++i) task(i, 0);
    return;
  }
  struct Progress {
    std::atomic<int64_t> next{0}, done{0};
  };
  // A helper may start after this function has returned. It then touches only `progress`.
  auto progress = std::make_shared<Progress>();
  auto work = [progress, count, task = &task](int64_t thread) {
    int64_t done = 0;
    for (int64_t i; (i = progress->next.fetch_add(1, std::memory_order_relaxed)) < count; ++done) {
      (*task)(i, thread);
    }
    progress->done.fetch_add(done, std::memory_order_release);
  };
  // Helpers round, and flush subnormals, as this thread does, or results would depend on timing.
  std::fenv_t ours;
  std::fegetenv(&ours);
  try {
    for (int64_t thread = 1; thread <= helpers; ++thread) {
      pool.Schedule([work, ours, thread] {
        std::fenv_t theirs;
        std::fegetenv(&theirs);
        std::fesetenv(&ours);
        work(thread);
        std::fesetenv(&theirs);
      });
    }
  } catch (const std::bad_alloc&) {
    // Earlier helpers may be using `task` already, so finish with those.
  }
  work(0);
  while (progress->done.load(std::memory_order_acquire) < count) std::this_thread::yield();
}

// The same for a `task(i)`.
template <typename Pool, typename Task>
void ParallelFor(Pool& pool, int64_t threads, int64_t count, const Task& task) {
  ParallelWork(pool, threads, count, [&task](int64_t i, int64_t) { task(i); });
}

}  // namespace stateops

#endif  // STATEOPS_NATIVE_CPU_H_
