// The Python face of the kernels. A call runs at once, or goes on a tape to be replayed.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "counters.h"
#include "kernels/attention.h"
#include "kernels/ceilings.h"
#include "kernels/choose.h"
#include "kernels/experts.h"
#include "kernels/hyper.h"
#include "kernels/linear.h"
#include "kernels/pointwise.h"
#include "kernels/recurrent.h"
#include "kernels/sample.h"
#include "processor.h"
#include "stopwatch.h"

namespace nb = nanobind;

namespace chitu {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

struct WatchedPool : Pool {
  using Pool::Pool;
  Stopwatch stopwatch;
};

struct Tape {
  std::vector<std::pair<const char*, std::function<void(Step)>>> calls;
};

// Python passes an address where C++ takes a pointer.
template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, uintptr_t, std::remove_cvref_t<T>>;

template <class Struct, class... Fields>
nb::class_<Struct> bind_struct(nb::module_& module, const char* name) {
  return nb::class_<Struct>(module, name).def("__init__", [](Struct* self, Passed<Fields>... f) {
    new (self) Struct{(Fields)f...};
  });
}

template <class Result, class... Args>
void bind_function(nb::module_& module, const char* name, Result (*function)(Args...)) {
  module.def(
      name, [function](Passed<Args>... args) { return function((Args)args...); }, Unlocked());
}

// Pool.name(rows, ...) runs the kernel, and Tape.name(rows, ...) records it for any rows.
template <class... Args>
void bind_kernel(nb::class_<WatchedPool>& pools, nb::class_<Tape>& tapes, const char* name,
                 void (*kernel)(Step, Args...)) {
  const auto run = [=](WatchedPool& pool, int rows, Passed<Args>... args) {
    if (rows > 0) pool.stopwatch.time(name, rows, [&] { kernel({pool, rows}, (Args)args...); });
  };
  pools.def(name, run, Unlocked());
  tapes.def(name, [=](Tape& tape, int, Passed<Args>... args) {
    tape.calls.emplace_back(name, [=](Step step) { kernel(step, (Args)args...); });
  });
}

void replay(WatchedPool& pool, const Tape& tape, int rows) {
  if (rows == 0) return;
  for (const auto& call : tape.calls) {
    pool.stopwatch.time(call.first, rows, [&] { call.second({pool, rows}); });
  }
}

void bind(nb::module_& module) {
  if (kHasAmx && !obtain_amx()) throw nb::import_error("this process may not use AMX");
  module.def("supported_builds", supported_builds);
  module.def("announce", announce).def("await_all", await_all, Unlocked());
  nb::enum_<DType>(module, "DType")
      .value("bfloat16", DType::bfloat16)
      .value("float16", DType::float16)
      .value("float32", DType::float32)
      .value("float8_e4m3fn", DType::float8)
      .value("int8", DType::int8)
      .value("nibble", DType::nibble)
      .value("compressed", DType::compressed);
  module.attr("expands_quickly") = kHasByteLookUp;
  bind_function(module, "compressed_bytes", compressed_bytes);
  bind_function(module, "compress_panels", compress_panels);
  bind_function(module, "attach_spill", attach_spill);
  bind_struct<Rows, float*, int64_t, int>(module, "Rows");
  bind_struct<Cache, void*, DType, int64_t, int, int, int, const int32_t*, int64_t, int, int>(
      module, "Cache");
  bind_struct<Heads, float*, int64_t, int64_t, int, int>(module, "Heads");
  bind_struct<Scales, const void*, DType, const uint8_t*, int, const int32_t*, bool, const float*>(
      module, "Scales");
  bind_struct<Matrix, const void*, DType, int, int, const float*, DType, Scales>(module, "Matrix");
  nb::enum_<Scoring>(module, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid)
      .value("sqrtsoftplus", Scoring::sqrtsoftplus);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh);
  bind_struct<Sight, int, const int32_t*, int, bool>(module, "Sight");
  bind_struct<Recent, Heads, Cache>(module, "Recent");
  bind_struct<Routing, int, Scoring, bool, float, int, int, bool, bool>(module, "Routing");

  nb::class_<Tape> tapes(module, "Tape");
  nb::class_<WatchedPool> pools(module, "Pool");
  tapes.def(nb::init<>());
  pools.def(nb::init<std::vector<std::vector<int>>>()).def("replay", replay, Unlocked());
  pools.def("watch", [](WatchedPool& pool) { pool.stopwatch.start(); });
  pools.def("laps", [](WatchedPool& pool) { return pool.stopwatch.take(); });
  pools.def("multiply_in_registers", [](WatchedPool& pool, DType operand, int steps) {
    return multiply_in_registers(pool, operand, steps);
  });
  bind_kernel(pools, tapes, "read_memory", read_memory);
  bind_kernel(pools, tapes, "embed", embed);
  bind_kernel(pools, tapes, "linear", linear);
  bind_kernel(pools, tapes, "linear_by_head", linear_by_head);
  bind_kernel(pools, tapes, "route", route);
  bind_kernel(pools, tapes, "experts", experts);
  bind_kernel(pools, tapes, "norm", norm);
  bind_kernel(pools, tapes, "add_norm", add_norm);
  bind_kernel(pools, tapes, "add", add);
  bind_kernel(pools, tapes, "copy", copy);
  bind_kernel(pools, tapes, "rotate", rotate);
  bind_kernel(pools, tapes, "store_entries", store_entries);
  bind_kernel(pools, tapes, "attend", attend);
  bind_kernel(pools, tapes, "merge", merge);
  bind_kernel(pools, tapes, "choose", choose);
  bind_kernel(pools, tapes, "layer_norm", layer_norm);
  bind_kernel(pools, tapes, "gate_by", gate_by);
  bind_kernel(pools, tapes, "convolve", convolve);
  bind_kernel(pools, tapes, "compress", compress);
  bind_kernel(pools, tapes, "delta_rule", delta_rule);
  bind_kernel(pools, tapes, "connect", chitu::connect);
  bind_kernel(pools, tapes, "mix", mix);
  bind_kernel(pools, tapes, "sample", sample);
}

}  // namespace
}  // namespace chitu

#define CHITU_DEFINE_MODULE(name) \
  NB_MODULE(name, module) { chitu::bind(module); }
CHITU_DEFINE_MODULE(CHITU_MODULE)
