#include "lower/base_cases.h"

#include <algorithm>

namespace anf::vm {
namespace {

bool is_invoke(const Instruction& x) { return x.primitive && x.primitive->op == Op::Invoke; }

bool only_branches(const Code& code) {
  constexpr size_t kMostTests = 24;
  const std::span<const Instruction> all = code.instructions;
  if (all.size() < 2 || all.size() > kMostTests + 2) return false;
  const Instruction& branch = all[all.size() - 2];
  const auto is_test = [](const Instruction& x) {
    using enum Opcode;
    constexpr std::array kQuick = {Integer, Real, Length, Entries, Check, Item};
    return std::ranges::count(kQuick, x.opcode) > 0;
  };
  const auto is_same = [](const Source& given, int result) {
    return !given.is_constant && given.index == result;
  };
  return (branch.opcode == Opcode::Branch || branch.opcode == Opcode::SwitchLayer) &&
         !is_invoke(branch) && std::ranges::equal(all.back().operands, branch.results, is_same) &&
         std::ranges::all_of(all.first(all.size() - 2), is_test);
}

// All of the callee but its yield.
void copy_into(Code& caller, const Instruction& call, const Code& callee) {
  const int shift = caller.registers - callee.parameters;
  caller.registers += callee.registers - callee.parameters;
  for (Instruction step : std::span(callee.instructions).first(callee.instructions.size() - 1)) {
    for (Source& source : step.operands) {
      if (source.is_constant) continue;
      // An invoke is a branch on `true`, which comes before its arguments.
      source = source.index < callee.parameters ? call.operands[source.index + 1]
                                                : Source{source.index + shift};
    }
    if (step.result >= 0) step.result += shift;
    for (int& result : step.results) result += shift;
    caller.instructions.push_back(std::move(step));
  }
  caller.instructions.back().results = call.results;
}

}  // namespace

void test_base_cases_in_callers(std::span<Code> codes) {
  std::vector<bool> is_copied;
  for (const Code& code : codes) is_copied.push_back(only_branches(code));
  const auto is_replaced = [&](const Instruction& x) {
    return is_invoke(x) && is_copied[x.bodies[0]];
  };
  for (Code& code : codes) {
    if (std::ranges::none_of(code.instructions, is_replaced)) continue;
    for (Instruction& next : std::exchange(code.instructions, {})) {
      if (is_replaced(next)) {
        copy_into(code, next, codes[next.bodies[0]]);
      } else {
        code.instructions.push_back(std::move(next));
      }
    }
  }
}

}  // namespace anf::vm
