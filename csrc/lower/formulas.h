// ATen's element-wise operators, as steps of a region.
#pragma once

#include <functional>
#include <map>

#include "ir/graph.h"
#include "kernels/region.h"

namespace anf::vm {

// A region's steps. Equal ones are shared.
class Steps {
 public:
  int add(const kernels::Step& step);

  std::vector<kernels::Step> list;

 private:
  std::map<std::tuple<kernels::Math, std::array<int, 3>, uint64_t>, int> known_;
};

struct Formula {
  // Adds the steps for a call, and returns the last. `operand` gives the step for an operand.
  using Emit =
      std::function<int(Steps&, const Node* call, const std::function<int(size_t)>& operand)>;

  Emit emit;
  bool gives_bool = false;    // It is right where the result is a Bool.
  bool is_expensive = false;  // It costs more than the memory traffic of its operands.
  bool reads_count = false;   // The count of elements is one of its constants.
};

const Formula* find_formula(const Primitive& primitive);

}  // namespace anf::vm
