#include "runtime/bytecode.h"

namespace anf::vm {
namespace {

std::string register_text(int index) { return "r" + std::to_string(index); }

std::string buffer_text(const Buffer& buffer) {
  if (buffer.place == Buffer::Place::Absent) return "_";
  const std::string base =
      buffer.place == Buffer::Place::Workspace ? "workspace" : register_text(buffer.index);
  return buffer.offset == 0 ? base : base + "+" + std::to_string(buffer.offset);
}

std::string instruction_text(const Instruction& instruction, const Bytecode& bytecode) {
  const std::string operands = comma_separated(instruction.operands, [&](const Source& source) {
    return source.is_constant ? bytecode.constants[source.index].str()
                              : register_text(source.index);
  });
  const std::string result = register_text(instruction.result) + " = ";
  const std::string results = comma_separated(
      instruction.results, [](int index) { return index < 0 ? "_" : register_text(index); });
  switch (instruction.opcode) {
    case Opcode::Aten:
      return result + "aten " + instruction.primitive->label + "(" + operands + ")";
    case Opcode::Branch:
    case Opcode::SwitchLayer:
    case Opcode::Loop: {
      std::string text = results + " = " + instruction.primitive->label;
      for (const int body : instruction.bodies) text += " " + std::to_string(body);
      return text + "(" + operands + ")";
    }
    case Opcode::Bind:
    case Opcode::BindStride:
      return "bind " + std::to_string(instruction.target) +
             (instruction.opcode == Opcode::Bind ? " = (" : " = stride(") + operands + ")";
    case Opcode::Evaluate:
      return result + operands;
    case Opcode::Yield:
      return "yield " + operands;
    case Opcode::Entries:
      return results + " = entries(" + operands + ")";
    case Opcode::Select:
    case Opcode::Slice:
    case Opcode::Update:
    case Opcode::Item:
    case Opcode::Length:
    case Opcode::Present:
    case Opcode::Append:
    case Opcode::Integer:
    case Opcode::Real:
    case Opcode::Check:
    case Opcode::Builtin:
      return result + instruction.primitive->label + "(" + operands + ")";
    case Opcode::Kernel:
      return comma_separated(instruction.outputs, buffer_text) + " = fused {" + instruction.label +
             "}(" + comma_separated(instruction.inputs, buffer_text) + ")";
    case Opcode::Conform:
      return result + "conform " + operands + " to " + instruction.layout->str();
    case Opcode::View:
      return result + "view " + operands + "+" + instruction.offset.str() + " as " +
             instruction.layout->str();
    case Opcode::Return:
      break;
  }
  return "return " + operands;
}

}  // namespace

std::string Bytecode::str() const {
  std::string text;
  for (size_t i = 0; i < codes.size(); ++i) {
    text += "code " + std::to_string(i) + " " + codes[i].name + "/" +
            std::to_string(codes[i].parameters) + ":";
    if (codes[i].native) text += "  # runs as machine code";
    if (!codes[i].obstacle.empty()) text += "  # no machine code for " + codes[i].obstacle;
    text += "\n";
    for (const Instruction& instruction : codes[i].instructions) {
      text += "  " + instruction_text(instruction, *this) + "\n";
    }
  }
  return text;
}

}  // namespace anf::vm
