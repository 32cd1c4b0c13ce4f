// When each kernel ran, for a profile.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

namespace chitu {

class KernelTimer {
 public:
  using Record = std::tuple<const char*, int, int64_t, int64_t>;  // name, rows, start, end (ns)

  void start() { running_ = true; }

  template <class Work>
  void time(const char* name, int rows, const Work& work) {
    if (!running_) return work();
    const int64_t began = now();
    work();
    const std::lock_guard lock(mutex_);
    records_.emplace_back(name, rows, began, now());
  }

  // Those since the last call, which may be on another thread.
  std::vector<Record> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(records_, {});
  }

 private:
  static int64_t now() {  // on the clock of Python's time.monotonic
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  bool running_ = false;
  std::mutex mutex_;
  std::vector<Record> records_;
};

}  // namespace chitu
