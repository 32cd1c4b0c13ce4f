# Builds the kernels once per instruction set, each as a module of its own: the linker then can't
# hand one set's copy of an inline function to another. What uses no vectors is compiled once, for
# any processor, and linked into them all. Without a compiler this builds nothing, which leaves
# chitu its GPU ops and its reference ops.
cmake_minimum_required(VERSION 3.18...3.31)
project(chitu LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found: chitu will have no kernels for the CPU.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

option(CHITU_SANITIZE "For script/sanitize.sh" OFF)
option(CHITU_OPTIMIZE_AVX512 "Off, its builds and AMX's compile quickly, and are unfit for use" ON)
option(CHITU_EVERY_PROCESSOR "Off, only this processor's best build and the generic one" ON)
set(checks -fsanitize=address,undefined -fno-sanitize-recover=all)

function(configure target)
  target_include_directories(${target} PRIVATE csrc)
  # A multiply and an add fuse only where the source says so, or tiles would round differently.
  target_compile_options(${target} PRIVATE -O3 -Wall -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  if(CHITU_SANITIZE)  # at -O3 the unrolled checks take very long to compile
    target_compile_options(${target} PRIVATE -O1 -g1 -w ${checks})
    target_link_options(${target} PRIVATE ${checks})
  endif()
endfunction()

function(add_objects target)
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
endfunction()

file(GLOB kernels CONFIGURE_DEPENDS csrc/formats/*.cpp csrc/gemm/*.cpp csrc/ops/*.cpp)
if(SKBUILD_SABI_COMPONENT)  # one wheel then serves this Python and every later one
  set(abi STABLE_ABI)
endif()

function(add_kernels isa)
  # These don't see Python, so the wheels for several Pythons share them.
  set(objects kernels_${isa})
  add_objects(${objects} ${kernels})
  configure(${objects} -fno-stack-protector -ffunction-sections -fdata-sections ${ARGN})
  # Parsing these would otherwise be most of the time that a small file takes.
  target_precompile_headers(${objects} PRIVATE
    <algorithm> <atomic> <cmath> <memory> <numeric> <span> <thread> <vector>)
  if("-mavx2" IN_LIST ARGN)
    target_precompile_headers(${objects} PRIVATE <immintrin.h>)
  endif()

  set(target _native_${isa})
  nanobind_add_module(${target} NOMINSIZE ${abi} NB_DOMAIN chitu_${isa}
    csrc/runtime/module.cpp $<TARGET_OBJECTS:runtime> $<TARGET_OBJECTS:${objects}>)
  configure(${target} ${ARGN})
  foreach(each ${objects} ${target})
    target_compile_definitions(${each} PRIVATE CHITU_MODULE=${target})
  endforeach()
  set(builds ${builds} ${isa} PARENT_SCOPE)
endfunction()

# Asks the code that will choose at run time.
function(find_best_build result)
  set(probe ${CMAKE_BINARY_DIR}/best_build.cpp)
  file(WRITE ${probe} [[
    #include <cstdio>
    #include "runtime/cpu_features.h"
    int main() { std::fputs(chitu::supported_builds()[0].c_str(), stdout); }
  ]])
  get_directory_property(definitions COMPILE_DEFINITIONS)
  list(TRANSFORM definitions PREPEND -D)
  try_run(failed compiled ${CMAKE_BINARY_DIR} ${probe}
    COMPILE_DEFINITIONS ${definitions} CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${CMAKE_SOURCE_DIR}/csrc
    COMPILE_OUTPUT_VARIABLE errors RUN_OUTPUT_VARIABLE best)
  if(NOT compiled OR failed)
    message(FATAL_ERROR "Cannot tell which kernels this processor runs: ${errors}${best}")
  endif()
  set(${result} ${best} PARENT_SCOPE)
endfunction()

add_objects(runtime csrc/runtime/bindings.cpp csrc/runtime/pool.cpp)
configure(runtime)

add_kernels(generic)
get_target_property(libraries _native_generic LINK_LIBRARIES)  # for nanobind's headers and flags
target_link_libraries(runtime PRIVATE ${libraries})

include(csrc/instruction_sets.cmake)

if(NOT CHITU_EVERY_PROCESSOR)
  find_best_build(best)
endif()
foreach(isa ${builds})
  if(CHITU_EVERY_PROCESSOR OR isa STREQUAL "generic" OR isa STREQUAL best)
    install(TARGETS _native_${isa} LIBRARY DESTINATION chitu/ops/cpu)
  else()
    set_target_properties(_native_${isa} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endforeach()
