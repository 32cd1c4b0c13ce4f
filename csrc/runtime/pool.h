// The threads that run kernels, and their scratch memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

namespace chitu {

// Memory that only grows. Its contents last until the next call of `get`.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_) {
      lines_ = lines + lines / 2;
      memory_.reset(new Line[lines_]);
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> memory_;
  size_t lines_ = 0;
};

struct Task {
  int index;
  bool followed;     // this thread is likely to run index + 1 next
  Scratch& scratch;  // this thread's own
};

// Each thread has a contiguous share of the tasks, so that it streams through memory, and then
// helps with the others' shares. A thread that is preempted holds up only the task it has begun.
class Pool {
 public:
  // One list of allowed CPUs per thread; an empty list allows all. The first is the caller's.
  explicit Pool(std::vector<std::vector<int>> cpus);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }
  Scratch& shared_scratch() { return shared_scratch_; }

  // Calls body(Task) for every index below count, and returns when all are done.
  template <class Body>
  void run(int count, const Body& body) {
    if (count == 1) return body(Task{0, false, shares_[0].scratch});
    body_ = &body;
    call_ = [](const void* f, Task task) { (*static_cast<const Body*>(f))(task); };
    dispatch(count);
  }

 private:
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // end << 32 | next: one word, so a claim is never stale
    Scratch scratch;
  };

  void dispatch(int count);
  void work(int thread);
  void serve(int thread);

  std::vector<std::vector<int>> cpus_;
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::thread::id caller_;
  Scratch shared_scratch_;
  const void* body_ = nullptr;
  void (*call_)(const void*, Task) = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> epoch_{0};
  std::atomic<bool> closing_{false};
};

}  // namespace chitu
