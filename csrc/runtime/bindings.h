// The values of a program's symbols in one run, and the layouts, kernels and constants that they
// decide. Each of those is worked out at its first use, and again only once a symbol has changed.
#pragma once

#include "runtime/bytecode.h"
#include "runtime/register.h"

namespace anf::vm {

class Bindings {
 public:
  explicit Bindings(const Bytecode& bytecode);

  // Unbinds every symbol, for another run of the same bytecode.
  void restart();
  void bind(int symbol, int64_t value);

  SymbolValues values() const { return values_; }
  int64_t value_of(const Size& size) const { return size.at(values_); }
  const Layout& layout_of(const Layout& symbolic);
  const Launch& launch_of(const Instruction& fused) {
    Cached<Launch>& entry = launches_[fused.target];
    if (entry.version != version_) update(entry, fused);
    return entry.value;
  }
  const Register& constant(int index, const Value& symbolic);

 private:
  template <typename T>
  struct Cached {
    T value;
    uint64_t version = 0;
  };

  struct Evaluated {
    Layout own;
    const Layout* layout = nullptr;  // That one, or a lasting copy.
  };

  void update(Cached<Launch>& entry, const Instruction& fused);

  bool has_lists_;
  uint64_t version_ = 1;
  Ints values_, last_values_;
  std::vector<Cached<Evaluated>> layouts_;
  std::vector<Cached<Launch>> launches_;
  std::vector<Cached<Register>> constants_;
};

}  // namespace anf::vm
