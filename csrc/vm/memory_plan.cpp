#include "vm/memory_plan.h"

#include <map>

namespace anf::vm {
namespace {

using Place = Buffer::Place;

// First fit. Recently freed memory is at the front, and still in cache.
class Workspace {
 public:
  int64_t allocate(int64_t bytes) {
    int64_t start = 0;
    for (auto [offset, size] : used_) {
      if (offset - start >= bytes) break;
      start = offset + size;
    }
    used_[start] = bytes;
    peak = std::max(peak, start + bytes);
    return start;
  }
  void free(int64_t offset) { used_.erase(offset); }

  int64_t peak = 0;

 private:
  std::map<int64_t, int64_t> used_;
};

struct Life {
  int last_use = -1;
  bool needs_tensor = false;
  int64_t offset = -1;  // In the workspace.
};

bool is_register(const Buffer& buffer) {
  return buffer.place == Place::Tensor || buffer.place == Place::Number;
}

int64_t padded_bytes(const TensorType& type) {
  constexpr int64_t kLine = 64;
  const int64_t bytes = type.numel() * static_cast<int64_t>(c10::elementSize(type.dtype));
  return (bytes + kLine - 1) / kLine * kLine;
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
    if (instruction.result >= 0 && instruction.opcode != Opcode::Call &&
        is_last(instruction.result)) {
      instruction.releases.push_back(instruction.result);
    }
    for (int& index : instruction.results) {
      if (lives[index].last_use < 0) index = -1;
    }
    for (int index : instruction.kept) {
      if (is_last(index)) instruction.releases.push_back(index);
      lives[index].needs_tensor = true;
    }
    for (const Buffer& output : instruction.outputs) {
      if (!instruction.slow.empty() && is_register(output)) lives[output.index].needs_tensor = true;
    }
    for (size_t i = instruction.operands.size(); i-- > 0;) {
      Source& source = instruction.operands[i];
      if (source.is_constant) continue;
      source.is_last_use = is_last(source.index);
      lives[source.index].needs_tensor = true;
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
    const Opcode opcode = instruction.opcode;
    const bool calls = opcode == Opcode::Call || opcode == Opcode::Branch || opcode == Opcode::Loop;
    calls_before.push_back(calls_before.back() + (calls ? 1 : 0));
  }
  Workspace workspace;
  for (int at = 0; at < std::ssize(code.instructions); ++at) {
    Instruction& instruction = code.instructions[at];
    for (Buffer& output : instruction.outputs) {
      if (output.place != Place::Tensor) continue;
      Life& life = lives[output.index];
      const int reusable = output.reusable;
      if (reusable >= 0 && (lives[reusable].last_use != at || lives[reusable].offset >= 0))
        output.reusable = -1;
      if (!output.type.device.is_cpu()) continue;
      if (life.needs_tensor || padded_bytes(output.type) > kMaxWorkspaceValue) continue;
      if (calls_before[life.last_use] != calls_before[at]) continue;
      output.place = Place::Workspace;
      output.offset = life.offset = workspace.allocate(padded_bytes(output.type));
    }
    for (Buffer& input : instruction.inputs) {
      if (input.place != Place::Tensor || lives[input.index].offset < 0) continue;
      input.place = Place::Workspace;
      input.offset += lives[input.index].offset;
    }
    std::erase_if(instruction.releases, [&](int index) {
      if (lives[index].offset >= 0) workspace.free(lives[index].offset);
      return lives[index].offset >= 0;
    });
  }
  return workspace.peak;
}

}  // namespace anf::vm
