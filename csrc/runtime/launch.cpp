#include "runtime/launch.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/walk.h"

namespace anf::vm {
namespace {

[[gnu::noinline]] std::byte* checked_data(Register& reg, const Buffer& input) {
  alignas(Block) static std::array<std::byte, kMaxBlockBytes> zeros;
  if (reg.is_zero()) {
    TORCH_CHECK(input.may_be_absent, "a kernel was given an absent gradient");
    return zeros.data();
  }
  reg.own();
  reg.conform(*input.layout);
  return reg.data();
}

// The elements of `base` from `data` on, which have the layout's sizes and these strides.
Register part_of(Register& base, std::byte* data, std::span<const int64_t> strides,
                 const Layout& layout, Need need) {
  if (std::ranges::equal(strides, layout.strides)) return Register(base).view(layout, data);
  // Its strides depend on a size that the plan doesn't know, so its readers would copy it anyway.
  if (need != Need::Memory || !layout.fits_block) return {};
  Register copy = Register::empty(layout);
  kernels::cpu::Walk(layout.sizes, layout.strides, strides)
      .copy(copy.data(), data, layout.item_bytes);
  return copy;
}

// Unless the part must be a tensor, and `base` is none.
std::optional<Elements> elements_for(const Register& base, const Layout& layout, Need need) {
  const bool needs_tensor = need == Need::Tensor || !layout.fits_block;
  const std::optional<Elements> from = base.elements();
  if (!from || from->dtype != layout.dtype || (needs_tensor && base.is(Register::Tag::Block)))
    return {};
  return from;
}

}  // namespace

void run_launch(const Launch& launch, Register* registers, const Workspace& memory) {
  std::byte* workspace = memory.data();
  std::array<void*, kMaxBuffers> pointers;
  std::array<double, kMaxBuffers> numbers;
  size_t next = 0;
  for (const Buffer& input : launch.inputs) {
    void* pointer = nullptr;
    if (input.place == Buffer::Place::Tensor) {
      Register& reg = registers[input.index];
      pointer =
          (reg.layout() == input.layout ? reg.data() : checked_data(reg, input)) + input.offset;
    } else if (input.place == Buffer::Place::Workspace) {
      pointer = workspace + input.offset;
    } else if (input.place == Buffer::Place::Number) {
      pointer = &(numbers[next] = registers[input.index].to_double());
    } else if (input.place == Buffer::Place::Presence) {
      pointer = &(numbers[next] = registers[input.index].is_zero() ? 0 : 1);
    }
    pointers[next++] = pointer;
  }
  for (const Buffer& output : launch.outputs) {
    if (output.place != Buffer::Place::Tensor) {
      const bool is_planned = output.place == Buffer::Place::Workspace;
      pointers[next++] = is_planned ? workspace + output.offset : nullptr;
      continue;
    }
    Register& reg = registers[output.index];
    const Layout& layout = *output.layout;
    if (output.reusable < 0 ||
        !reg.take_over(registers[output.reusable], layout, output.needs_tensor)) {
      reg = output.needs_tensor || !layout.fits_block
                ? Register::empty_tensor(layout)
                : Register::in_block(layout, memory.blocks().take(layout.bytes, layout.varies));
    }
    pointers[next++] = reg.data();
  }
  launch.kernel->run(pointers.data());
}

void run_with_absent_inputs(const Presences& presences, const Launch& launch, Register* registers,
                            const Workspace& memory) {
  c10::SmallVector<bool, 64> holds;
  for (const Presences::Rule& rule : presences.rules) {
    const auto is_there = [&](int earlier) { return holds[earlier]; };
    holds.push_back(rule.input >= 0  ? !registers[launch.inputs[rule.input].index].is_zero()
                    : rule.needs_all ? std::ranges::all_of(rule.operands, is_there)
                                     : std::ranges::any_of(rule.operands, is_there));
  }
  const auto& outputs = presences.outputs;
  const auto is_wanted = [&](const auto& output) { return holds[output.second]; };
  if (outputs.size() < launch.outputs.size() || std::ranges::any_of(outputs, is_wanted))
    run_launch(launch, registers, memory);
  for (const auto& output : outputs) {
    if (!is_wanted(output)) registers[launch.outputs[output.first].index] = Register::zero();
  }
}

Register take_view(Register base, const Layout& layout, int64_t offset) {
  if (base.is_zero()) return base;
  if (base.is(Register::Tag::Block) && !layout.fits_block) {
    const Layout& whole = *base.layout();
    base = Register(std::move(base).value());
    base.conform(whole);
  }
  std::byte* data = base.data() + (layout.elements == 0 ? 0 : offset);
  return std::move(base).view(layout, data);
}

Register take_select(Register& base, int64_t dim, int64_t index, const Layout& layout, Need need) {
  const std::optional<Elements> from = elements_for(base, layout, need);
  if (dim < 0) dim += layout.rank() + 1;
  if (!from || std::ssize(from->sizes) != layout.rank() + 1 || dim < 0 || dim > layout.rank()) {
    return {};
  }
  if (index < 0) index += from->sizes[dim];
  if (index < 0 || index >= from->sizes[dim]) return {};
  c10::SmallVector<int64_t, 4> strides;
  for (int64_t d = 0; d < layout.rank(); ++d) {
    const int64_t source = d < dim ? d : d + 1;
    if (from->sizes[source] != layout.sizes[d]) return {};
    strides.push_back(from->strides[source]);
  }
  return part_of(base, from->data + index * from->strides[dim] * layout.item_bytes, strides, layout,
                 need);
}

Register take_slice(Register& base, int64_t dim, int64_t start, int64_t end, const Layout& layout,
                    Need need) {
  const std::optional<Elements> from = elements_for(base, layout, need);
  if (dim < 0) dim += layout.rank();
  if (!from || std::ssize(from->sizes) != layout.rank() || dim < 0 || dim >= layout.rank() ||
      start < 0 || end <= start || end > from->sizes[dim] || layout.elements == 0) {
    return {};
  }
  for (int64_t d = 0; d < layout.rank(); ++d) {
    if (layout.sizes[d] != (d == dim ? end - start : from->sizes[d])) return {};
  }
  return part_of(base, from->data + start * from->strides[dim] * layout.item_bytes, from->strides,
                 layout, need);
}

}  // namespace anf::vm
