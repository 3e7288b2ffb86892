// A compiled program, stage by stage, for a person to read.
#pragma once

#include <map>

#include "pipeline/function.h"

namespace anf {

struct Explanation {
  // Backward is shown for the usual call: a dout for each result, and every gradient wanted.
  Explanation(Graph* source, const Compiled& compiled);

  // By stage: "imported", "gradient", "optimized" and, as text only, "bytecode". Besides,
  // "modes" has a line for each choice between Taylor mode and reverse mode.
  std::map<std::string, std::string> texts;
  std::map<std::string, std::string> drawings;
  std::map<std::string, int64_t> counts;

 private:
  void add(const std::string& stage, Graph* graph);
  void add(const vm::Bytecode& bytecode);
};

}  // namespace anf
