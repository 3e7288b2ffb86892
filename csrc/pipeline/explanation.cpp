#include "pipeline/explanation.h"

#include "ir/dot.h"
#include "ir/print.h"
#include "ops/aliasing.h"
#include "runtime/native_loop.h"

namespace anf {

Explanation::Explanation(Graph* source, const Compiled& compiled) {
  const Plan& plan = compiled.plan;
  add("imported", source);
  add("optimized", plan.graph);
  add(compiled.forward.bytecode());
  texts["gradient"];
  texts["kernels"];
  drawings["gradient"];
  std::string& modes = texts["modes"];
  for (const taylor::Choice& choice : plan.modes) {
    const std::string line = choice.origin.str() + (choice.is_taylor ? ": Taylor" : ": reverse") +
                             " mode (" + choice.reason + ")\n";
    if (modes.find(line) == std::string::npos) modes += line;
  }
  for (const Segment& segment : plan.segments) {
    Module module(plan.module.host());
    const std::vector wanted(segment.inputs().size(), true);
    add("gradient", segment.apply_rules(segment.usual_douts(), wanted, module));
    Graph* backward = segment.backward(segment.usual_douts(), wanted, module);
    add("optimized", backward);
    add(compile_bytecode(backward, plan.tier));
    ++counts["nodes"];
    for (const Segment::Saved& saved : segment.saved()) {
      const TensorType* type = saved.value->type.tensor();
      if (saved.value->type.is(Kind::List)) ++counts["tapes"];
      if (!type || !type->has_sizes() || memory_owner(saved.value)->is_parameter()) continue;
      counts["saved_bytes"] +=
          type->numel().hint() * static_cast<int64_t>(c10::elementSize(type->dtype));
    }
  }
}

void Explanation::add(const std::string& stage, Graph* graph) {
  texts[stage] += print(graph, {.call_types = stage != "imported"});
  std::string& drawing = drawings[stage];
  drawing += dot_statements(graph, "n" + std::to_string(drawing.size()) + "_");
}

void Explanation::add(const vm::Bytecode& bytecode) {
  texts["bytecode"] += bytecode.str();
  for (const vm::Code& code : bytecode.codes) {
    if (code.native) texts["kernels"] += code.native->text;
    counts["machine_loops"] += code.native ? 1 : 0;
    for (const vm::Instruction& instruction : code.instructions) {
      counts["kernels"] += instruction.opcode == vm::Opcode::Kernel ? 1 : 0;
      counts["operators"] += instruction.opcode == vm::Opcode::Aten ? 1 : 0;
      counts["loops"] += instruction.opcode == vm::Opcode::Loop ? 1 : 0;
    }
  }
}

}  // namespace anf
