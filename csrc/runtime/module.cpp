// The entry point of one instruction set's module.

#include <nanobind/nanobind.h>

#include "runtime/cpu_features.h"
#include "simd/amx.h"

namespace chitu {
void bind_all(nanobind::module_& module);  // in bindings.cpp
}

#define CHITU_DEFINE_MODULE(name, module) NB_MODULE(name, module)

CHITU_DEFINE_MODULE(CHITU_MODULE, module) {
  if (chitu::kHasAmx) chitu::request_amx();  // `supported_builds` tells whether that is granted
  module.attr("expands_quickly") = chitu::kHasByteLookUp;
  chitu::bind_all(module);
}
