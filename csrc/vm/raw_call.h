// The instructions of the raw tier.
#pragma once

#include "vm/bytecode.h"
#include "vm/values.h"

namespace anf::vm {

// Planned memory for one run. Each thread keeps its blocks, so a warm run allocates nothing.
class Workspace {
 public:
  explicit Workspace(int64_t bytes);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  std::byte* data() const { return static_cast<std::byte*>(block_.memory.get()); }

 private:
  struct Block {
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, nullptr};
    int64_t bytes = 0;
  };

  // A stack, since a callback may start another run.
  static std::vector<Block>& spare_blocks();

  Block block_;
};

void run_raw(const Instruction& instruction, IValue* registers, std::byte* workspace);

void conform(IValue& value, const TensorType& type);

}  // namespace anf::vm
