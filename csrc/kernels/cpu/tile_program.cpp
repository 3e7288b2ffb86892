#include "kernels/cpu/tile_program.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/cpu/nodes.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace {

Address operand_address(size_t operand) { return {kOperandBase + static_cast<int32_t>(operand)}; }

bool is_dense(const Layout& layout) { return layout.starts.size() == 1 && layout.stride == 1; }

template <class T>
void append_copies(std::vector<char>& bytes, T value, int64_t copies) {
  const char* first = reinterpret_cast<const char*>(&value);
  for (int64_t i = 0; i < copies; ++i) bytes.insert(bytes.end(), first, first + sizeof(T));
}

// Emits the setup. A copy of it then goes on to emit the body, for each size of tile.
class Emitter {
 public:
  Emitter(const Region& region, const Tiling& tiling, int64_t lanes, TileProgram& program)
      : region_(region),
        tiling_(tiling),
        lanes_(lanes),
        program_(program),
        nodes_(analyse_steps(region, tiling)),
        values_(nodes_.size()),
        last_read_(region.inputs.size()),
        tile_(tiling.tile),
        slot_size_(
            round_up((element_count(tile_) + lanes) * element_bytes(region.compute), kCacheLine)) {
    for (size_t step = 0; step < nodes_.size(); ++step) {
      if (nodes_[step].uses == 0) continue;
      note_read(step, step);
      for (const int operand : nodes_[step].operands) note_read(operand, step);
      if (region.steps[step].math == Math::Constant) values_[step] = constant(step);
    }
  }

  Code setup() {
    const int64_t last_count = element_count(tile_) / tile_[0].size * tiling_.last_size;
    whole_vectors_ = element_count(tile_) % lanes_ == 0 && last_count % lanes_ == 0;
    for (size_t step = 0; step < nodes_.size(); ++step) {
      if (nodes_[step].invariant) emit_step(step);
    }
    // What the body reads must last for every tile, so it gets a use that never comes.
    for (int& references : references_) references += references > 0 ? 1 : 0;
    return std::exchange(code_, {});
  }

  Code body(int64_t outer_size) && {
    tile_[0].size = outer_size;
    whole_vectors_ = element_count(tile_) % lanes_ == 0;
    for (size_t step = 0; step < nodes_.size(); ++step) {
      if (!nodes_[step].invariant) emit_step(step);
      for (size_t output = 0; output < region_.outputs.size(); ++output) {
        if (std::cmp_equal(region_.outputs[output].step, step)) emit_output(output);
      }
    }
    // These come last because an output may share its memory with an input.
    code_.insert(code_.end(), scatters_.begin(), scatters_.end());
    return std::move(code_);
  }

  Code finish(bool last) {
    Code code;
    for (size_t i = 0; i < tiling_.accumulated.size(); ++i) {
      const size_t operand = tiling_.accumulated[i];
      code.push_back(scatter(Element::F64, accumulator_address(i), operand,
                             accumulator_dimensions(tiling_, operand, last)));
    }
    return code;
  }

 private:
  void note_read(size_t step, size_t reader) {
    const Step& load = region_.steps[step];
    if (load.math == Math::Load) last_read_[load.operands[0]] = reader;
  }

  Address constant(size_t step) {
    const Address address{kConstantBase, static_cast<int32_t>(program_.constants.size())};
    const double value = region_.steps[step].constant;
    if (region_.compute == Element::F32) {
      append_copies(program_.constants, static_cast<float>(value), lanes_);
    } else {
      append_copies(program_.constants, value, lanes_);
    }
    return address;
  }

  Address acquire(int uses) {
    const int64_t slot = std::ranges::find(references_, 0) - references_.begin();
    if (slot == std::ssize(references_)) references_.push_back(0);
    references_[slot] = uses;
    program_.slot_bytes = std::max(program_.slot_bytes, (slot + 1) * slot_size_);
    return {kSlotBase, static_cast<int32_t>(slot * slot_size_)};
  }

  void release(Address value) {
    if (value.base == kSlotBase) --references_[value.offset / slot_size_];
  }

  const Layout* keep(const Layout& layout) {
    return program_.layouts.emplace_back(std::make_unique<Layout>(layout)).get();
  }

  [[nodiscard]] Address accumulator_address(size_t index) const {
    return operand_address(region_.inputs.size() + region_.outputs.size() + index);
  }

  [[nodiscard]] Routine mover(Move move, Element stored) const {
    return routines().move(region_.compute, move, stored);
  }

  void emit_step(size_t step) {
    const Math math = region_.steps[step].math;
    if (nodes_[step].uses == 0 || math == Math::Constant) return;
    values_[step] = math == Math::Load ? load(step) : compute(step);
  }

  Address load(size_t step) {
    const size_t input = region_.steps[step].operands[0];
    const Element stored = region_.inputs[input].element;
    const Address memory = operand_address(input);
    if (nodes_[step].uniform) {
      code_.push_back({mover(Move::Splat, stored), acquire(nodes_[step].uses), {memory}});
      return code_.back().out;
    }
    Layout layout = layout_of(input, tile_);
    if (whole_vectors_ && stored == region_.compute && is_dense(layout) && !is_copied(step)) {
      return memory;
    }
    return gather(memory, stored, std::move(layout), nodes_[step].uses);
  }

  // Whether the step itself is scattered, by which time another output may have overwritten it.
  [[nodiscard]] bool is_copied(size_t step) const {
    for (size_t output = 0; output < region_.outputs.size(); ++output) {
      if (std::cmp_equal(region_.outputs[output].step, step) && !is_sum(output)) return true;
    }
    return false;
  }

  [[nodiscard]] bool is_sum(size_t output) const {
    const size_t operand = region_.inputs.size() + output;
    const auto sums = [&](const Dimension& d) { return d.size > 1 && d.strides[operand] == 0; };
    return std::ranges::any_of(tile_, sums) || std::ranges::any_of(tiling_.loops, sums);
  }

  Address gather(Address from, Element stored, Layout layout, int uses) {
    const bool permutes = routines().isa != Isa::Default && stored == region_.compute &&
                          find_windows(layout, lanes_, element_bytes(stored));
    code_.push_back({mover(permutes ? Move::Permute : Move::Gather, stored),
                     acquire(uses),
                     {from},
                     element_count(tile_),
                     keep(layout)});
    return code_.back().out;
  }

  Address compute(size_t step) {
    const Node& node = nodes_[step];
    Instruction instruction;
    instruction.count = node.uniform ? lanes_ : round_up(element_count(tile_), lanes_);
    UniformMask uniform = 0;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      instruction.in[i] = values_[node.operands[i]];
      release(instruction.in[i]);
      if (!node.uniform && nodes_[node.operands[i]].uniform) uniform |= 1U << i;
    }
    instruction.routine = node.pair
                              ? routines().pair(region_.compute, *node.pair, uniform)
                              : routines().step(region_.compute, region_.steps[step].math, uniform);
    const std::optional<Address> output = direct_output(step);
    instruction.out = output ? *output : acquire(node.uses);
    code_.push_back(instruction);
    return instruction.out;
  }

  // An output that the step can be computed into, with no scatter.
  [[nodiscard]] std::optional<Address> direct_output(size_t step) const {
    if (!whole_vectors_ || nodes_[step].uniform || nodes_[step].invariant) return std::nullopt;
    for (size_t i = 0; i < region_.outputs.size(); ++i) {
      const Output& output = region_.outputs[i];
      const size_t operand = region_.inputs.size() + i;
      if (std::cmp_equal(output.step, step) && output.access.element == region_.compute &&
          output.scale == 1 && !is_sum(i) && is_dense(layout_of(operand, tile_)) &&
          !may_be_read_after(operand, step)) {
        return operand_address(operand);
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] bool may_be_read_after(size_t output, size_t step) const {
    for (size_t input = 0; region_.may_overwrite && input < last_read_.size(); ++input) {
      const auto same = [&](const Dimension& d) { return d.strides[input] == d.strides[output]; };
      if (last_read_[input] > step && region_.inputs[input].element == region_.compute &&
          std::ranges::all_of(tile_, same) && std::ranges::all_of(tiling_.loops, same)) {
        return true;
      }
    }
    return false;
  }

  void emit_output(size_t output) {
    const size_t operand = region_.inputs.size() + output;
    const size_t step = region_.outputs[output].step;
    Address value = values_[step];
    if (value.base == operand_address(operand).base) return;
    if (nodes_[step].uniform && element_count(tile_) > lanes_) {
      const Layout repeat{.length = element_count(tile_), .stride = 0, .starts = {0}};
      release(std::exchange(value, gather(value, region_.compute, repeat, 1)));
    }
    value = fold(value, operand);

    const std::vector<Dimension> kept = kept_by(operand, tile_);
    const auto sum = std::ranges::find(tiling_.accumulated, operand);
    if (sum == tiling_.accumulated.end()) {
      scatters_.push_back(scatter(region_.compute, value, operand, kept));
      return;
    }
    code_.push_back({mover(Move::Accumulate, Element::F64),
                     accumulator_address(sum - tiling_.accumulated.begin()),
                     {value},
                     element_count(kept)});
    release(value);
  }

  // Sums over the tile's dimensions that the operand does not keep, adjacent ones together.
  Address fold(Address value, size_t operand) {
    int64_t count = element_count(tile_);
    int32_t summed = 1;
    int32_t inner = 1;
    for (size_t d = tile_.size(); d-- > 0;) {
      const bool is_kept = tile_[d].strides[operand] != 0;
      (is_kept ? inner : summed) *= static_cast<int32_t>(tile_[d].size);
      if (summed == 1 || (d > 0 && tile_[d - 1].strides[operand] == 0)) continue;
      count /= summed;
      code_.push_back(
          {mover(Move::Fold, region_.compute), acquire(1), {value}, count, nullptr, summed, inner});
      release(std::exchange(value, code_.back().out));
      summed = 1;
    }
    return value;
  }

  Instruction scatter(Element from, Address value, size_t operand,
                      const std::vector<Dimension>& dimensions) {
    const Output& output = region_.outputs[operand - region_.inputs.size()];
    Layout layout = layout_of(operand, dimensions);
    layout.scale = output.scale;
    const bool is_copy = is_dense(layout) && layout.scale == 1 && from == output.access.element;
    return {routines().move(from, is_copy ? Move::Store : Move::Scatter, output.access.element),
            operand_address(operand),
            {value},
            element_count(dimensions),
            keep(layout)};
  }

  const Region& region_;
  const Tiling& tiling_;
  int64_t lanes_;
  TileProgram& program_;
  std::vector<Node> nodes_;
  std::vector<Address> values_;    // For each step
  std::vector<size_t> last_read_;  // For each input, the last step that may read its memory
  std::vector<Dimension> tile_;
  int64_t slot_size_;
  std::vector<int> references_;  // For each slot, the uses still to come
  bool whole_vectors_ = false;   // Arithmetic has no tails, so only then may it touch an operand.
  Code code_, scatters_;
};

// The hardware prefetches an operand only while an instruction reads it, so memory would be idle
// for the rest of a long body. This spreads requests for the next tile among the instructions.
Code with_prefetches(const Region& region, const Tiling& tiling, Code body) {
  constexpr int64_t kCachedElements = int64_t{1024} * 1024;
  constexpr int64_t kBurst = 8 * kCacheLine;
  if (element_count(tiling.loops) * element_count(tiling.tile) <= kCachedElements) return body;
  const Routine prefetch = routines().move(region.compute, Move::Prefetch, region.compute);
  const size_t inputs = region.inputs.size();
  Code requests;
  for (size_t operand = 0; operand < inputs + region.outputs.size(); ++operand) {
    const Access& access =
        operand < inputs ? region.inputs[operand] : region.outputs[operand - inputs].access;
    const int64_t bytes = element_count(tiling.tile) * element_bytes(access.element);
    if (!is_dense(layout_of(operand, tiling.tile)) ||
        tiling.loops.back().strides[operand] != element_count(tiling.tile) ||
        kept_by(operand, tiling.loops).size() < tiling.loops.size()) {
      continue;
    }
    for (int64_t offset = bytes; offset < 2 * bytes; offset += kBurst) {
      const Address next{operand_address(operand).base, static_cast<int32_t>(offset)};
      requests.push_back({prefetch, {}, {next}, std::min(kBurst, 2 * bytes - offset)});
    }
  }
  if (requests.size() > 3 * body.size()) return body;
  Code code;
  for (size_t i = 0, request = 0; i < body.size(); ++i) {
    while (request < requests.size() * (i + 1) / body.size()) code.push_back(requests[request++]);
    code.push_back(body[i]);
  }
  return code;
}

}  // namespace

TileProgram compile_tiles(const Region& region, const Tiling& tiling, int64_t lanes) {
  TileProgram program;
  Emitter emitter(region, tiling, lanes, program);
  program.setup = emitter.setup();
  program.body[0] = with_prefetches(region, tiling, Emitter(emitter).body(tiling.tile[0].size));
  program.finish[0] = emitter.finish(false);
  if (tiling.last_size != tiling.tile[0].size) {
    program.body[1] = Emitter(emitter).body(tiling.last_size);
    program.finish[1] = emitter.finish(true);
  }
  return program;
}

}  // namespace anf::kernels::cpu
