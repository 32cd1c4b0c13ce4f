// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "runtime/os.h"

#ifdef CHITU_AMX_BUILT
#include <cpuid.h>
#endif

namespace chitu {

// Whether the processor has it, and this process may now use it.
inline bool request_amx() {
#ifdef CHITU_AMX_BUILT
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d & 1 << 22 && d & 1 << 25 &&  // BF16 and INT8
         ask_for_amx_registers();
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
#elif defined(__aarch64__)
  const ArmFeatures has = arm_features();
  if (has.dot && has.i8mm && has.bf16) builds.push_back("neon_bf16");
  if (has.dot) builds.push_back("neon_dot");
#endif
  builds.push_back("generic");
  return builds;
}

}  // namespace chitu
