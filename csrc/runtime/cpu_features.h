// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#ifdef CHITU_AMX_BUILT
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace chitu {

// Linux lets a process use AMX only once it has asked. Kernels before 5.16 refuse.
inline bool request_amx() {
#ifdef CHITU_AMX_BUILT
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d & 1 << 22 && d & 1 << 25 &&  // BF16 and INT8
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// Best first.
inline std::vector<std::string> supported_builds() {
  std::vector<std::string> builds;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  if (bf16 && request_amx()) builds.push_back("amx");
  if (bf16) builds.push_back("avx512_bf16");
  if (vnni) builds.push_back("avx512_vnni");
  if (avx512) builds.push_back("avx512");
  if (avx2) builds.push_back("avx2");
#endif
  builds.push_back("generic");
  return builds;
}

}  // namespace chitu
