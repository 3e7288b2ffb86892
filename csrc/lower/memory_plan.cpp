#include "lower/memory_plan.h"

#include <algorithm>
#include <set>
#include <utility>

#include "lower/first_fit.h"

namespace anf::vm {
namespace {

struct Life {
  int last_use = -1;
  Need need = Need::Memory;
  int64_t offset = -1;  // In the workspace.
  bool is_taken_over = false;
  bool is_operand = false;  // Of any instruction but a kernel.
};

bool is_register(const Buffer& buffer) {
  return buffer.place != Buffer::Place::Absent && buffer.place != Buffer::Place::Workspace;
}

Need need_of_operands(const Instruction& instruction) {
  switch (instruction.opcode) {
    case Opcode::Aten:
    case Opcode::Return:
      return Need::Tensor;
    case Opcode::View:
    case Opcode::Select:
    case Opcode::Slice:
      return std::max(instruction.need, Need::Register);
    case Opcode::Builtin: {
      const Op op = instruction.primitive->op;
      return op == Op::Tuple || op == Op::Callback || op == Op::ListUnbind ? Need::Tensor
                                                                           : Need::Register;
    }
    default:
      return Need::Register;
  }
}

template <typename Visit>
void each_register(Instruction& instruction, const Visit& visit) {
  const auto if_any = [&](int& index) {
    if (index >= 0) visit(index);
  };
  if_any(instruction.result);
  for (auto* list :
       {&instruction.results, &instruction.releases, &instruction.guards, &instruction.kept}) {
    std::ranges::for_each(*list, if_any);
  }
  for (Source& source : instruction.operands) {
    if (!source.is_constant) visit(source.index);
  }
  for (auto* buffers : {&instruction.inputs, &instruction.outputs}) {
    for (Buffer& buffer : *buffers) {
      if (is_register(buffer)) visit(buffer.index);
      if_any(buffer.reusable);
    }
  }
  for (Instruction& step : instruction.slow) each_register(step, visit);
}

// Values that aren't alive together share a register, since each call makes and clears a frame.
void share_registers(Code& code, const std::vector<Life>& lives) {
  const int fixed = code.parameters;
  std::vector<int> numbers(std::exchange(code.registers, fixed), -1);
  std::vector<int> unused;
  for (int at = 0; at < std::ssize(code.instructions); ++at) {
    std::set<int> ended;
    each_register(code.instructions[at], [&](int& index) {
      if (index < fixed) return;
      int& number = numbers[index];
      if (number < 0 && unused.empty()) unused.push_back(code.registers++);
      if (number < 0) {
        number = unused.back();
        unused.pop_back();
      }
      if (lives[index].last_use <= at) ended.insert(number);
      index = number;
    });
    unused.insert(unused.end(), ended.rbegin(), ended.rend());
  }
}

bool is_invariant(const Source& source, const Code& code) {
  return !source.is_constant && code.carries >= 0 && source.index >= code.carries &&
         source.index < code.parameters;
}

std::vector<Life> mark_last_uses(Code& code) {
  std::vector<Life> lives(code.registers);
  for (int index = code.carries; index >= 0 && index < code.parameters; ++index) {
    lives[index].last_use = static_cast<int>(code.instructions.size());
  }
  for (auto at = static_cast<int>(code.instructions.size()); at-- > 0;) {
    Instruction& instruction = code.instructions[at];
    const auto is_last = [&](int index) {
      return lives[index].last_use < 0 && (lives[index].last_use = at, true);
    };
    if (instruction.result >= 0 && is_last(instruction.result)) {
      instruction.releases.push_back(instruction.result);
    }
    const auto ask = [&](int index, Need need) {
      lives[index].need = std::max(lives[index].need, need);
    };
    if (instruction.result >= 0) instruction.need = lives[instruction.result].need;
    // A list that stays in place from trip to trip can't change or be freed.
    if (instruction.opcode == Opcode::Entries && is_invariant(instruction.operands[0], code)) {
      for (size_t i = 0; i < std::min<size_t>(instruction.results.size(), 64); ++i) {
        instruction.borrowed |= uint64_t{!lives[instruction.results[i]].is_operand} << i;
      }
    }
    for (int& index : instruction.results) {
      if (lives[index].last_use < 0) index = -1;
    }
    for (int index : instruction.kept) {
      if (is_last(index)) instruction.releases.push_back(index);
      ask(index, Need::Register);
    }
    for (int index : instruction.guards) ask(index, Need::Register);
    for (const Buffer& output : instruction.outputs) {
      if (!instruction.guards.empty() && is_register(output)) ask(output.index, Need::Register);
    }
    for (size_t i = instruction.operands.size(); i-- > 0;) {
      Source& source = instruction.operands[i];
      if (source.is_constant) continue;
      source.is_last_use = is_last(source.index);
      ask(source.index, need_of_operands(instruction));
      lives[source.index].is_operand = true;
    }
    for (const auto* buffers : {&instruction.outputs, &instruction.inputs}) {
      for (const Buffer& buffer : *buffers) {
        if (is_register(buffer) && is_last(buffer.index))
          instruction.releases.push_back(buffer.index);
      }
    }
  }
  return lives;
}

}  // namespace

int64_t plan_memory(Code& code) {
  std::vector<Life> lives = mark_last_uses(code);
  // Frames share one workspace, so a callee would overwrite it.
  std::vector<int> calls_before = {0};
  for (const Instruction& instruction : code.instructions) {
    calls_before.push_back(calls_before.back() + (instruction.bodies.empty() ? 0 : 1));
  }
  FirstFit workspace;
  for (int at = 0; at < std::ssize(code.instructions); ++at) {
    Instruction& instruction = code.instructions[at];
    for (Buffer& output : instruction.outputs) {
      if (output.place != Buffer::Place::Tensor) continue;
      Life& life = lives[output.index];
      const int reusable = output.reusable;
      if (reusable >= 0 && (lives[reusable].last_use != at || lives[reusable].offset >= 0))
        output.reusable = -1;
      output.needs_tensor = life.need == Need::Tensor;
      if (!output.layout->device.is_cpu() || output.layout->symbolic) continue;
      if (life.need != Need::Memory || output.layout->bytes > kMaxWorkspaceValue) continue;
      if (calls_before[life.last_use] != calls_before[at]) continue;
      output.place = Buffer::Place::Workspace;
      output.reusable = -1;
      // Writing over what was just read touches no more of the cache.
      const bool takes_over =
          reusable >= 0 && lives[reusable].last_use == at && lives[reusable].offset >= 0;
      if (takes_over) lives[reusable].is_taken_over = true;
      output.offset = life.offset =
          takes_over ? lives[reusable].offset : workspace.allocate(output.layout->bytes);
    }
    for (Buffer& input : instruction.inputs) {
      if (input.place != Buffer::Place::Tensor || lives[input.index].offset < 0) continue;
      input.place = Buffer::Place::Workspace;
      input.offset += lives[input.index].offset;
    }
    std::erase_if(instruction.releases, [&](int index) {
      if (lives[index].offset >= 0 && !lives[index].is_taken_over)
        workspace.free(lives[index].offset);
      return lives[index].offset >= 0;
    });
  }
  share_registers(code, lives);
  return workspace.peak;
}

}  // namespace anf::vm
