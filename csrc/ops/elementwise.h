// The element-wise part of the table of traits. An operator's row also has its formula, as steps.
#pragma once

#include <functional>
#include <map>

#include "ir/graph.h"
#include "ops/steps.h"

namespace anf {

// A region's steps. Equal ones are shared.
class Steps {
 public:
  int add(const Step& step);

  std::vector<Step> list;

 private:
  std::map<std::tuple<Math, std::array<int, 3>, uint64_t>, int> known_;
};

struct Formula {
  // Adds the steps for a call, and returns the last. `operand` gives the step for an operand.
  using Emit =
      std::function<int(Steps&, const Node* call, const std::function<int(size_t)>& operand)>;

  Emit emit;
  std::optional<Traits::Gives> gives;  // Nothing if the operator is of another family.
  bool gives_bool = false;             // It is right where the result is a Bool.
  bool is_expensive = false;           // It costs more than the memory traffic of its operands.
  bool reads_count = false;            // The count of elements is one of its constants.
};

const Formula* find_formula(const Primitive& primitive);

// Nothing, unless the operator is element-wise and has a formula.
std::optional<Traits> elementwise_traits(std::string_view name);

// Whether a kernel could take a call's operands straight from the steps before it. One that tests
// for equality doesn't count, since it must see the very bits that its operand had in forward.
bool is_fusible(const Node* call);

}  // namespace anf
