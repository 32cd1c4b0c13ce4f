#include "runtime/pool.h"

#include "runtime/os.h"
#include "runtime/spin.h"

namespace chitu {

Pool::Pool(std::vector<std::vector<int>> cpus) : cpus_(std::move(cpus)), shares_(cpus_.size()) {
  for (int thread = 1; thread < threads(); ++thread) {
    workers_.emplace_back(&Pool::serve, this, thread);
  }
}

Pool::~Pool() {
  closing_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::dispatch(int count) {
  if (caller_ != std::this_thread::get_id()) {
    caller_ = std::this_thread::get_id();
    pin_this_thread(cpus_[0]);
  }
  unfinished_.store(count, std::memory_order_relaxed);
  const auto edge = [&](uint64_t thread) { return count * thread / threads(); };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].range.store(edge(thread + 1) << 32 | edge(thread), std::memory_order_release);
  }
  ++epoch_;
  epoch_.notify_all();
  work(0);
  while (!spin_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void Pool::work(int thread) {
  const auto left = [](uint64_t range) { return int(range >> 32) - int(uint32_t(range)); };
  int done = 0;
  for (int i = 0; i < threads(); ++i) {
    auto& range = shares_[(thread + i) % threads()].range;
    while (left(range.load(std::memory_order_relaxed)) > 0) {
      const uint64_t claim = range.fetch_add(1, std::memory_order_acquire);
      if (left(claim) <= 0) break;
      call_(body_, Task{int(uint32_t(claim)), i == 0 && left(claim) > 1, shares_[thread].scratch});
      ++done;
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  pin_this_thread(cpus_[thread]);
  for (int seen = 0; !closing_;) {
    const auto stop_spinning = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin_briefly([&] { return epoch_.load() != seen; })) {
      if (std::chrono::steady_clock::now() > stop_spinning) epoch_.wait(seen);
    }
    seen = epoch_.load();
    work(thread);
  }
}

}  // namespace chitu
