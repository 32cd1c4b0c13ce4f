# The builds beyond the generic one, for the processor that is the target.

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(NOT CHITU_OPTIMIZE_AVX512)
    list(APPEND avx512 -O0)
  endif()
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  add_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
  include(CheckCXXSourceCompiles)  # AMX needs GCC 11 or Clang 12, and binutils 2.36
  set(CMAKE_REQUIRED_FLAGS "-mamx-tile -mamx-bf16 -mamx-int8")
  check_cxx_source_compiles([[int main() { asm("tilerelease"); }]] COMPILES_AMX)
  if(COMPILES_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_kernels(amx ${avx512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
    add_compile_definitions(CHITU_AMX_BUILT)
  else()
    message(STATUS "No AMX kernels: they need Linux and a newer compiler and assembler.")
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Every such processor has NEON, so the generic build uses it too.
  add_kernels(neon_dot -march=armv8.2-a+dotprod)
  add_kernels(neon_bf16 -march=armv8.2-a+dotprod+i8mm+bf16)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # it would load so far ahead that the tiles' sums spill
    string(APPEND CMAKE_CXX_FLAGS " -fno-schedule-insns -Wno-psabi")
  endif()
endif()
