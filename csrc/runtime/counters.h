// Counters in shared memory, by which the ranks on one node wait for each other.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "runtime/spin.h"

namespace chitu {

inline std::atomic<int64_t>& counter_at(uintptr_t address) {
  return *reinterpret_cast<std::atomic<int64_t>*>(address);
}

// Whoever sees the value also sees what this thread wrote before.
inline void announce(uintptr_t counter, int64_t value) {
  counter_at(counter).store(value, std::memory_order_release);
}

// -1 once every counter has reached the value; or else, after `seconds`, the first that has not.
// Sleeps are counted rather than timed, so a job that was suspended is not late.
inline int await_all(const std::vector<uintptr_t>& counters, int64_t value, double seconds) {
  constexpr auto kSleep = std::chrono::microseconds(100);
  const auto stop_spinning = std::chrono::steady_clock::now() + kSpinTime;
  double sleeps = std::chrono::duration<double>(seconds) / kSleep;
  for (int i = 0; i < int(counters.size()); ++i) {
    const auto reached = [&] {
      return counter_at(counters[i]).load(std::memory_order_acquire) >= value;
    };
    while (!spin_briefly(reached) && std::chrono::steady_clock::now() < stop_spinning) {
    }
    for (; !reached(); std::this_thread::sleep_for(kSleep)) {
      if (--sleeps < 0) return i;
    }
  }
  return -1;
}

}  // namespace chitu
