// The text form of the IR. docs/ir.md describes it, and ir/parse.h reads it back.
#pragma once

#include "ir/graph.h"

namespace anf {

struct PrintOptions {
  // Number the variables and graphs, so that programs equal up to renaming print alike.
  bool anonymous = false;
  bool parameter_types = true;
  bool call_types = false;
  bool origins = false;
};

std::string print(Graph* root, const PrintOptions& options = {});

}  // namespace anf
