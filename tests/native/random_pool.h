// Seeded random choices, and a thread pool of a random size, for the tests of the kernels.

#ifndef STATEOPS_TESTS_RANDOM_POOL_H_
#define STATEOPS_TESTS_RANDOM_POOL_H_

#include <cfenv>
#include <cstdint>
#include <functional>
#include <new>
#include <random>
#include <thread>
#include <vector>

namespace stateops {

inline std::mt19937_64 generator;
inline thread_local bool is_helper = false;

inline int64_t Below(int64_t stop) { return generator() % stop; }
inline int64_t OneOf(std::initializer_list<int64_t> values) {
  return values.begin()[Below(values.size())];
}

// Exactly `size` elements on the heap, where the address sanitizer guards both ends.
template <typename T, typename F>
std::vector<T> Filled(int64_t size, F make) {
  std::vector<T> result(size);
  for (T& x : result) x = static_cast<T>(make());
  return result;
}

// If `busy`, it starts no helper until the kernel has returned. It may run out of memory.
struct Pool {
  int64_t threads = OneOf({0, 1, 2, 3, 8});
  bool busy = Below(4) == 0;
  std::vector<std::thread> started;
  std::vector<std::function<void()>> waiting;

  int64_t num_threads() const { return threads; }
  void Schedule(std::function<void()> task) {
    if (!Below(20)) throw std::bad_alloc();
    if (busy) return waiting.push_back(task);
    started.emplace_back([task] {
      std::fesetround(FE_UPWARD);  // the kernel must not let this reach a sum
      is_helper = true;
      task();
    });
  }
  ~Pool() {
    for (auto& task : waiting) task();
    for (auto& thread : started) thread.join();
  }
};

}  // namespace stateops

#endif  // STATEOPS_TESTS_RANDOM_POOL_H_
