// What only some operating systems have. No other file of csrc/ asks them for anything.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace chitu {

// An empty list allows all CPUs, and so do systems other than Linux.
inline void pin_this_thread([[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
#endif
}

// Whether the file has all those bytes.
inline bool read_at(int file, int64_t start, void* to, int64_t bytes) {
  return pread(file, to, bytes, start) == bytes;
}

// Linux lets a process use AMX only once it has asked. Kernels before 5.16 refuse.
inline bool ask_for_amx_registers() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

struct ArmFeatures {
  bool dot = false, i8mm = false, bf16 = false;
};

inline ArmFeatures arm_features() {
#if defined(__aarch64__) && defined(__linux__)
  // Older C libraries have no names for these bits.
  const auto first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  return {
      .dot = bool(first >> 20 & 1), .i8mm = bool(second >> 13 & 1), .bf16 = bool(second >> 14 & 1)};
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  return {.dot = has("hw.optional.arm.FEAT_DotProd"),
          .i8mm = has("hw.optional.arm.FEAT_I8MM"),
          .bf16 = has("hw.optional.arm.FEAT_BF16")};
#else
  return {};
#endif
}

}  // namespace chitu
