#include "runtime/bindings.h"

#include <algorithm>

namespace anf::vm {

Bindings::Bindings(const Bytecode& bytecode)
    : has_lists_(bytecode.layouts->has_lists),
      values_(bytecode.symbols, kUnbound),
      last_values_(values_),
      layouts_(bytecode.layouts->symbolic_count()),
      launches_(bytecode.symbolic_kernels),
      constants_(bytecode.constants.size()) {}

void Bindings::restart() { std::ranges::fill(values_, kUnbound); }

void Bindings::bind(int symbol, int64_t value) {
  values_[symbol] = value;
  if (std::exchange(last_values_[symbol], value) != value) ++version_;
}

const Layout& Bindings::layout_of(const Layout& symbolic) {
  auto& [entry, version] = layouts_[symbolic.number];
  if (version == version_) return *entry.layout;
  entry.own = Layout(*symbolic.symbolic, values_);
  const bool suits_block = entry.own.suits_block();
  entry.own.fits_block = suits_block && !has_lists_;
  entry.layout = suits_block && has_lists_ ? lasting_layout(entry.own) : nullptr;
  if (!entry.layout) entry.layout = &entry.own;
  version = version_;
  return *entry.layout;
}

void Bindings::update(Cached<Launch>& entry, const Instruction& fused) {
  Launch& launch = entry.value;
  launch.inputs = fused.inputs;
  launch.outputs = fused.outputs;
  for (auto* buffers : {&launch.inputs, &launch.outputs}) {
    for (Buffer& buffer : *buffers) {
      if (buffer.layout && buffer.layout->symbolic) buffer.layout = &layout_of(*buffer.layout);
    }
  }
  for (const auto& [input, offset] : fused.recipe->offsets) {
    launch.inputs[input].offset += value_of(offset);
  }
  launch.kernel = fused.kernel ? fused.kernel : fused.recipe->make(values_);
  entry.version = version_;
}

const Register& Bindings::constant(int index, const Value& symbolic) {
  auto& [reg, version] = constants_[index];
  if (version != version_) reg = Register(to_runtime(symbolic, values_));
  version = version_;
  return reg;
}

}  // namespace anf::vm
