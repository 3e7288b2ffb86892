#include "lower/rows/blocks.h"

#include <algorithm>

#include "kernels/cpu/tasks.h"
#include "lower/first_fit.h"

namespace anf::vm::rows {
namespace {

using kernels::cpu::RowBlocks;
using Pointer = RowBlocks::Pointer;
using Base = Pointer::Base;

class BlockWriter {
 public:
  BlockWriter(const std::vector<Member>& members, const Forms& forms, RowBlocks& blocks,
              const Operands& operands)
      : members_(members), forms_(forms), operands_(operands), blocks_(blocks) {}

  void run() {
    for (size_t i = 0; i < members_.size(); ++i) add_member(i);
    // Weights stay in place from block to block, so they come after what is reused.
    blocks_.scratch_bytes = scratch_.peak;
    for (const size_t stage : transposed_weights_) copy_in_rows(blocks_.stages[stage]);
  }

 private:
  // Where column 0 of a value is, in each form that it has so far.
  struct Places {
    std::optional<Pointer> rows, planes;
    std::vector<int64_t> held;  // Scratch memory.
  };

  Pointer operand(const Use& use, int64_t offset) const {
    const auto found = std::ranges::find(operands_, std::pair(use.index, use.shift));
    return {Base::Operand, static_cast<int>(found - operands_.begin()), offset * use.item_bytes(),
            use.stride * use.item_bytes()};
  }

  Pointer new_place(const Use& use, bool in_planes) {
    const Moving& value = forms_.values.at(Moving::key_of(use));
    if (!in_planes && value.is_outside) return operand(use, use.offset / use.stride * use.stride);
    const int64_t column = blocks_.height * value.item_bytes;
    const int64_t start = scratch_.allocate((value.end - value.begin) * column);
    places_[Moving::key_of(use)].held.push_back(start);
    return {Base::Scratch, 0, start - value.begin * column};
  }

  // Transposes the value if it has only the other form.
  Pointer place_in(const Use& use, bool in_planes) {
    const Moving& value = forms_.values.at(Moving::key_of(use));
    Places& places = places_[Moving::key_of(use)];
    if (!value.is_made && !places.rows) places.rows = new_place(use, false);
    std::optional<Pointer>& wanted = in_planes ? places.planes : places.rows;
    if (wanted) return *wanted;
    const std::optional<Pointer> other = in_planes ? places.rows : places.planes;
    wanted = new_place(use, in_planes);
    if (!other) return *wanted;
    const kernels::cpu::Transposition turn{value.item_bytes, in_planes, value.end - value.begin,
                                           use.stride, blocks_.height};
    blocks_.stages.push_back({turn,
                              {at_column(*other, value.begin, value.item_bytes, !in_planes),
                               at_column(*wanted, value.begin, value.item_bytes, in_planes)}});
    return *wanted;
  }

  Pointer at_column(Pointer pointer, int64_t column, int64_t item_bytes, bool in_planes) const {
    pointer.offset += column * item_bytes * (in_planes ? blocks_.height : 1);
    return pointer;
  }

  Pointer pointer_for(const Use& use, bool in_planes) {
    if (use.role == Use::Role::Absent) return {};
    if (!use.has_forms()) return operand(use, use.offset);
    return at_column(place_in(use, in_planes), use.offset % use.stride, use.item_bytes(),
                     in_planes);
  }

  Pointer add_sum(const Use& use, kernels::Element total, const Size& count, Pointer addend = {}) {
    blocks_.sums.push_back({use.element, total, count, operand(use, 0), addend});
    return {Base::Total, static_cast<int>(blocks_.sums.size()) - 1};
  }

  void add_step(const Step& step, bool in_planes) {
    std::vector<Pointer> x;
    for (const Use& use : step.uses) x.push_back(pointer_for(use, in_planes));
    const Use& last = step.uses.back();
    RowBlocks::Stage stage;
    if (const auto* region = std::get_if<kernels::Region>(&step.work)) {
      for (size_t i = region->inputs.size(); i < x.size(); ++i) {
        const Use& use = step.uses[i];
        if (use.stride == 0) x[i] = add_sum(use, kernels::Element::F64, use.span);
      }
      stage.work = for_block(*region, blocks_.height, in_planes);
    } else if (const auto* product = std::get_if<kernels::Product>(&step.work)) {
      if (step.sums_rows) x[2] = x[3] = add_sum(last, last.element, last.span, x[2]);
      if (in_planes) std::swap(x[0], x[1]);
      if (!in_planes && !step.sums_rows && product->right[1] == 1 && product->right[2] != 1)
        transposed_weights_.push_back(blocks_.stages.size());
      stage.work = for_block(*product, step.sums_rows, blocks_.height, in_planes);
    } else {
      const auto& work = std::get<kernels::Indexed>(step.work);
      if (work.adds)
        x[3] = add_sum(last, last.element, work.table_rows * work.width, std::exchange(x[0], {}));
      stage.work = work;
    }
    stage.pointers = std::move(x);
    blocks_.stages.push_back(std::move(stage));
  }

  // A member that starts by copying a value that then dies takes over its memory instead.
  bool takes_over(size_t index) {
    const std::vector<Step>& steps = members_[index].steps;
    if (steps.size() < 2 || steps[0].uses.size() != 2) return false;
    const auto& copy = std::get<kernels::Region>(steps[0].work);
    const Use& from = steps[0].uses[0];
    const Use& to = steps[0].uses[1];
    if (copy.inputs[0].strides != copy.outputs[0].access.strides || to.span != to.stride ||
        !from.has_forms() || from.offset % from.stride != 0)
      return false;
    const Moving& source = forms_.values.at(Moving::key_of(from));
    const bool in_planes = forms_.in_planes[index];
    const auto reads_it = [&](const Step& step) { return step.uses[0].index == from.index; };
    if (source.users.back() != index || std::any_of(steps.begin() + 1, steps.end(), reads_it) ||
        (!in_planes && (source.is_outside || forms_.values.at(Moving::key_of(to)).is_outside))) {
      return false;
    }
    const Pointer place = pointer_for(from, in_planes);
    Places& result = places_[Moving::key_of(to)];
    (in_planes ? result.planes : result.rows) = place;
    std::erase(places_[Moving::key_of(from)].held, place.offset);
    result.held = {place.offset};
    return true;
  }

  void add_member(size_t index) {
    const std::vector<Step>& steps = members_[index].steps;
    for (const Step& step : std::span(steps).subspan(takes_over(index) ? 1 : 0))
      add_step(step, forms_.in_planes[index]);
    for (const Use& use : steps.back().uses) {
      if (use.role == Use::Role::Written && use.has_forms() &&
          forms_.values.at(Moving::key_of(use)).is_outside)
        place_in(use, false);
    }
    for (const Step& step : steps) {
      for (const Use& use : step.uses) {
        if (!use.has_forms() || forms_.values.at(Moving::key_of(use)).users.back() != index)
          continue;
        for (const int64_t start : std::exchange(places_[Moving::key_of(use)].held, {}))
          scratch_.free(start);
      }
    }
  }

  void copy_in_rows(RowBlocks::Stage& stage) {
    auto& product = std::get<kernels::SymbolicProduct>(stage.work);
    const int64_t item_bytes = kernels::cpu::element_bytes(product.element);
    const int64_t lanes = vector_bytes(kernels::cpu::routines().isa) / item_bytes;
    const int64_t n = product.n.at({});
    const int64_t k = product.k.at({});
    if (n < lanes) return;  // Dot products read it as it is.
    const int64_t padded = kernels::cpu::round_up(n, lanes);
    const Pointer copy{Base::Scratch, 0, blocks_.scratch_bytes};
    blocks_.scratch_bytes +=
        kernels::cpu::round_up(k * padded * item_bytes, kernels::cpu::kCacheLine);
    blocks_.copies.push_back({{item_bytes, true, k, product.right[2].at({}), padded},
                              n,
                              std::exchange(stage.pointers[1], copy),
                              copy});
    product.right = {0, padded, 1};
  }

  const std::vector<Member>& members_;
  const Forms& forms_;
  const Operands& operands_;
  RowBlocks& blocks_;
  FirstFit scratch_;
  std::map<Moving::Key, Places> places_;
  std::vector<size_t> transposed_weights_;  // The stages that read one.
};

}  // namespace

RowBlocks write_blocks(const std::vector<Member>& members, const Forms& forms, const Size& rows,
                       int64_t height, const Operands& operands) {
  RowBlocks blocks{.rows = rows, .height = height, .cycles_per_row = forms.cycles};
  BlockWriter(members, forms, blocks, operands).run();
  return blocks;
}

}  // namespace anf::vm::rows
