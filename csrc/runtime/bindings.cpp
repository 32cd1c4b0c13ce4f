// The kernels' Python bindings. A call runs at once, or goes on a tape to be replayed.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "ops/ops.h"
#include "runtime/counters.h"
#include "runtime/cpu_features.h"
#include "runtime/kernel_timer.h"

namespace nb = nanobind;

namespace chitu {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

struct TimedPool : Pool {
  using Pool::Pool;
  KernelTimer timer;
};

struct Tape {
  std::vector<std::pair<const char*, std::function<void(Step)>>> calls;
};

// Python passes an address where C++ takes a pointer.
template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, uintptr_t, std::remove_cvref_t<T>>;

template <class Struct, class T>
struct Field {
  const char* name;
  T Struct::* member;
};

#define FIELD(Struct, name) \
  Field<Struct, decltype(Struct::name)> { #name, &Struct::name }

// Python gives every field, by name; or none, for a null struct.
template <class Struct, class... T>
void bind_struct(nb::module_& module, const char* name, Field<Struct, T>... fields) {
  const auto init = [=](Struct* self, Passed<T>... values) {
    new (self) Struct{};
    ((self->*fields.member = (T)values), ...);
  };
  nb::class_<Struct>(module, name)
      .def("__init__", init, nb::kw_only(), nb::arg(fields.name)...)
      .def("__init__", [](Struct* self) { new (self) Struct{}; });
}

template <class Result, class... Args>
void bind_function(nb::module_& module, const char* name, Result (*function)(Args...)) {
  module.def(
      name, [function](Passed<Args>... args) { return function((Args)args...); }, Unlocked());
}

// Pool.name(rows, ...) runs the kernel, and Tape.name(rows, ...) records it for any rows.
template <class... Args>
void bind_kernel(nb::class_<TimedPool>& pools, nb::class_<Tape>& tapes, const char* name,
                 void (*kernel)(Step, Args...)) {
  const auto run = [=](TimedPool& pool, int rows, Passed<Args>... args) {
    if (rows > 0) pool.timer.time(name, rows, [&] { kernel({pool, rows}, (Args)args...); });
  };
  pools.def(name, run, Unlocked());
  tapes.def(name, [=](Tape& tape, int, Passed<Args>... args) {
    tape.calls.emplace_back(name, [=](Step step) { kernel(step, (Args)args...); });
  });
}

void replay(TimedPool& pool, const Tape& tape, int rows) {
  if (rows == 0) return;
  for (const auto& call : tape.calls) {
    pool.timer.time(call.first, rows, [&] { call.second({pool, rows}); });
  }
}

// Drafts [depth, stop) from the logits that are there. Returns the rows whose next logits are
// ready.
int draft(TimedPool& pool, const Tape& forward, DraftRound round, int rows, int depth, int stop) {
  for (; rows && depth < stop; ++depth) {
    replay(pool, forward, rows = sample_drafts({pool, rows}, round, depth));
    if (rows && (round.logit_scale != 1 || round.soft_cap)) {
      scale_logits({pool, rows}, round.logits, round.logit_scale, round.soft_cap);
    }
  }
  return rows;
}

void bind_types(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("bfloat16", DType::bfloat16)
      .value("float16", DType::float16)
      .value("float32", DType::float32)
      .value("float8_e4m3fn", DType::float8_e4m3fn)
      .value("float8_e8m0fnu", DType::float8_e8m0fnu)
      .value("int8", DType::int8)
      .value("uint2", DType::uint2)
      .value("uint3", DType::uint3)
      .value("nibble", DType::nibble)
      .value("uint5", DType::uint5)
      .value("uint6", DType::uint6)
      .value("uint7", DType::uint7)
      .value("uint8", DType::uint8)
      .value("compressed", DType::compressed);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("sigmoid", Activation::sigmoid)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu2", Activation::relu2)
      .value("swiglu_oai", Activation::swiglu_oai);
  nb::enum_<Scoring>(module, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid)
      .value("sqrtsoftplus", Scoring::sqrtsoftplus);

  bind_struct(module, "Rows", FIELD(Rows, data), FIELD(Rows, stride), FIELD(Rows, width));
  bind_struct(module, "HeadRows", FIELD(HeadRows, data), FIELD(HeadRows, row_stride),
              FIELD(HeadRows, head_stride), FIELD(HeadRows, count), FIELD(HeadRows, width));
  bind_struct(module, "Scales", FIELD(Scales, data), FIELD(Scales, offsets), FIELD(Scales, dtype),
              FIELD(Scales, bits), FIELD(Scales, scale_zero), FIELD(Scales, group_size),
              FIELD(Scales, zeros), FIELD(Scales, zero), FIELD(Scales, super_scales),
              FIELD(Scales, super_offsets), FIELD(Scales, super_dtype), FIELD(Scales, super_groups),
              FIELD(Scales, group_of), FIELD(Scales, run), FIELD(Scales, levels));
  bind_struct(module, "ByteLevels", FIELD(ByteLevels, table), FIELD(ByteLevels, zero),
              FIELD(ByteLevels, step), FIELD(ByteLevels, on_amx));
  bind_struct(module, "Matrix", FIELD(Matrix, data), FIELD(Matrix, panel_stride),
              FIELD(Matrix, dtype), FIELD(Matrix, bits), FIELD(Matrix, outputs),
              FIELD(Matrix, inputs), FIELD(Matrix, bias), FIELD(Matrix, coarsest),
              FIELD(Matrix, scales), FIELD(Matrix, byte_levels));
  module.def("set_order", [](Matrix& w, uintptr_t order) { w.order = (const int32_t*)order; });
  bind_struct(module, "PanelPart", FIELD(PanelPart, data), FIELD(PanelPart, panel_stride),
              FIELD(PanelPart, elements), FIELD(PanelPart, element_bytes));
  bind_struct(module, "PagedCache", FIELD(PagedCache, data), FIELD(PagedCache, dtype),
              FIELD(PagedCache, page_stride), FIELD(PagedCache, heads),
              FIELD(PagedCache, page_size), FIELD(PagedCache, width), FIELD(PagedCache, table),
              FIELD(PagedCache, table_stride), FIELD(PagedCache, stride), FIELD(PagedCache, span),
              FIELD(PagedCache, transposed));
  bind_struct(module, "AttentionRange", FIELD(AttentionRange, window),
              FIELD(AttentionRange, causal), FIELD(AttentionRange, indices),
              FIELD(AttentionRange, top_k));
  module.def("set_bias", [](AttentionRange& range, Rows bias) { range.bias = bias; });
  bind_struct(module, "WithHistory", FIELD(WithHistory, x), FIELD(WithHistory, past));
  bind_struct(module, "DraftRound", FIELD(DraftRound, tokens), FIELD(DraftRound, positions),
              FIELD(DraftRound, logits), FIELD(DraftRound, logit_scale),
              FIELD(DraftRound, soft_cap), FIELD(DraftRound, width), FIELD(DraftRound, params),
              FIELD(DraftRound, drafts), FIELD(DraftRound, grades), FIELD(DraftRound, limits),
              FIELD(DraftRound, chances), FIELD(DraftRound, reach), FIELD(DraftRound, row_cost),
              FIELD(DraftRound, forward_cost), FIELD(DraftRound, bias), FIELD(DraftRound, counts),
              FIELD(DraftRound, penalties));
  bind_struct(module, "Routing", FIELD(Routing, top_k), FIELD(Routing, scoring),
              FIELD(Routing, normalize), FIELD(Routing, scale), FIELD(Routing, groups),
              FIELD(Routing, kept_groups), FIELD(Routing, shared), FIELD(Routing, balanced));
}

void bind_kernels(nb::module_& module) {
  nb::class_<Tape> tapes(module, "Tape");
  nb::class_<TimedPool> pools(module, "Pool");
  tapes.def(nb::init<>());
  pools.def(nb::init<std::vector<std::vector<int>>>()).def("replay", replay, Unlocked());
  pools.def("draft", draft, Unlocked());
  pools.def("start_timing", [](TimedPool& pool) { pool.timer.start(); });
  pools.def("take_timings", [](TimedPool& pool) { return pool.timer.take(); });
  pools.def("multiply_in_registers", [](TimedPool& pool, DType operand, int steps) {
    return multiply_in_registers(pool, operand, steps);
  });
  bind_kernel(pools, tapes, "embed", embed);
  bind_kernel(pools, tapes, "linear", linear);
  bind_kernel(pools, tapes, "activate_rows", activate_rows);
  bind_kernel(pools, tapes, "linear_by_head", linear_by_head);
  bind_kernel(pools, tapes, "route", route);
  bind_kernel(pools, tapes, "experts", experts);
  bind_kernel(pools, tapes, "norm", norm);
  bind_kernel(pools, tapes, "add_norm", add_norm);
  bind_kernel(pools, tapes, "layer_norm", layer_norm);
  bind_kernel(pools, tapes, "add", add);
  bind_kernel(pools, tapes, "copy", copy);
  bind_kernel(pools, tapes, "apply_gate", apply_gate);
  bind_kernel(pools, tapes, "rope", rope);
  bind_kernel(pools, tapes, "scale_by_position", scale_by_position);
  bind_kernel(pools, tapes, "write_kv", write_kv);
  bind_kernel(pools, tapes, "attend", attend);
  bind_kernel(pools, tapes, "merge_attention", merge_attention);
  bind_kernel(pools, tapes, "indexer_topk", indexer_topk);
  bind_kernel(pools, tapes, "causal_conv1d", causal_conv1d);
  bind_kernel(pools, tapes, "compress", compress);
  bind_kernel(pools, tapes, "delta_rule", delta_rule);
  bind_kernel(pools, tapes, "mamba_scan", mamba_scan);
  bind_kernel(pools, tapes, "hyper_connection", hyper_connection);
  bind_kernel(pools, tapes, "mix", mix);
  bind_kernel(pools, tapes, "sample", sample);
  bind_kernel(pools, tapes, "requantize", requantize);
  bind_kernel(pools, tapes, "read_memory", read_memory);
}

}  // namespace

void bind_all(nb::module_& module) {
  bind_types(module);
  bind_kernels(module);
  module.def("supported_builds", supported_builds);
  module.def("announce", announce).def("await_all", await_all, Unlocked());
  bind_function(module, "split_into_planes", split_into_planes);
  bind_function(module, "repack", repack);
  bind_function(module, "compressed_bytes", compressed_bytes);
  bind_function(module, "compress_rows", compress_rows);
  bind_function(module, "attach_spill", attach_spill);
  bind_function(module, "compress_from_files", compress_from_files);
}

}  // namespace chitu
