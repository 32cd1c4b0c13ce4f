# Builds the kernels once per instruction set, each as a module of its own: the linker then can't
# hand one set's copy of an inline function to another. What uses no vectors is compiled once, for
# any processor, and linked into them all. Without a compiler this builds nothing, and chitu runs
# on its reference ops.
cmake_minimum_required(VERSION 3.18...3.31)
project(chitu LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found: chitu will run on its slow reference ops.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

option(CHITU_SANITIZE "For script/sanitize.sh" OFF)
option(CHITU_OPTIMIZE_AVX512 "Off, its builds and AMX's compile quickly, and are unfit for use" ON)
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

file(GLOB kernels CONFIGURE_DEPENDS csrc/formats/*.cpp csrc/gemm/*.cpp csrc/ops/*.cpp)
# Python.h must come before any system header.
set_source_files_properties(csrc/runtime/module.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

function(add_kernels isa)
  set(target _native_${isa})
  nanobind_add_module(${target} NOMINSIZE NB_DOMAIN chitu_${isa}
    csrc/runtime/module.cpp ${kernels} $<TARGET_OBJECTS:runtime>)
  configure(${target} ${ARGN})
  target_compile_definitions(${target} PRIVATE CHITU_MODULE=${target})
  # Parsing these would otherwise be most of the time that a small file takes.
  target_precompile_headers(${target} PRIVATE
    <algorithm> <atomic> <cmath> <memory> <numeric> <span> <thread> <vector>)
  if("-mavx2" IN_LIST ARGN)
    target_precompile_headers(${target} PRIVATE <immintrin.h>)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION chitu/ops/cpu)
endfunction()

add_library(runtime OBJECT csrc/runtime/bindings.cpp csrc/runtime/pool.cpp)
configure(runtime)
set_target_properties(runtime PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

add_kernels(generic)
get_target_property(libraries _native_generic LINK_LIBRARIES)  # for nanobind's headers and flags
target_link_libraries(runtime PRIVATE ${libraries})

include(csrc/instruction_sets.cmake)
