// Waiting without the kernel, for what is about to happen.
#pragma once

#include <chrono>
#include <thread>

namespace chitu {

// Long enough to bridge the Python between two steps. After this, a thread that waits sleeps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Spins for some microseconds, then offers the core to whoever else wants it.
template <class Condition>
bool spin_briefly(const Condition& met) {
  for (int i = 0; i < 512; ++i) {
    if (met()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` takes no time on a core with one thread
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace chitu
