#include "lower/row_blocking.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <unordered_set>

#include "kernels/cpu/row_blocks.h"
#include "lower/first_fit.h"
#include "lower/symbolic_region.h"

namespace anf::vm {
namespace {

using kernels::cpu::RowBlocks;
using kernels::cpu::RowUse;

constexpr int64_t kLeastRows = 128;
constexpr int64_t kRowBlockBytes = 16 << 10;  // Of the widest value.
// Every row block reads the weights and adds to the sums, so they must stay in the cache too.
constexpr int64_t kMostFixedBytes = 64 << 10, kMostFixedInAll = 512 << 10;
constexpr int64_t kLeastMovingBytes = 512 << 10;  // Less than this stays in the cache anyway.
constexpr size_t kMostPassedOver = 64;            // Keeps the search linear.

// It has no effect and no slow path, so only its operands say when it may run.
bool is_movable(const Instruction& instruction) {
  return instruction.opcode == Opcode::Kernel && instruction.kept.empty() &&
         instruction.slow.empty();
}

void count_reads(const Instruction& instruction, std::vector<int>& reads) {
  for (const Source& source : instruction.operands) {
    if (!source.is_constant) ++reads[source.index];
  }
  for (const Buffer& input : instruction.inputs) {
    if (input.index >= 0) ++reads[input.index];
  }
  for (const int index : instruction.kept) ++reads[index];
}

// The kernels that will run together.
class Group {
 public:
  explicit Group(const Size& rows)
      : count_(rows),
        rows_(rows.hint()),
        described_rows_(rows.constant().value_or(kernels::kAnyRows)) {}

  bool is_read_by(const Instruction& fused) const {
    return std::ranges::any_of(fused.inputs,
                               [&](const Buffer& x) { return made_.contains(x.index); });
  }

  bool add(const Instruction& fused) {
    const Recipe& recipe = *fused.recipe;
    if (!recipe.work || !recipe.offsets.empty()) return false;
    if ((recipe.is_symbolic || count_.is_symbolic()) && recipe.rows != count_) return false;
    const auto uses = kernels::cpu::row_uses(*recipe.work, described_rows_);
    if (!uses || buffers_ + uses->size() > kMaxBuffers) return false;
    int64_t fixed = 0;
    for (size_t i = 0; i < uses->size(); ++i) {
      const RowUse use = (*uses)[i];
      if (use.stride == 0) fixed += use.span;
      if (i < fused.inputs.size() && !is_ready(fused.inputs[i], use)) return false;
    }
    if (fixed > kMostFixedBytes || fixed_bytes_ + fixed > kMostFixedInAll) return false;
    fixed_bytes_ += fixed;
    for (size_t i = 0; i < fused.inputs.size(); ++i) note_input(fused.inputs[i], (*uses)[i]);
    for (size_t i = 0; i < fused.outputs.size(); ++i) {
      const int64_t stride = (*uses)[fused.inputs.size() + i].stride;
      made_[fused.outputs[i].index] = {stride};
      note_value(stride);
    }
    members_.push_back(&fused);
    return true;
  }

  bool pays() const {
    return reused_bytes_ >= kLeastMovingBytes / 2 && moving_bytes_ >= kLeastMovingBytes &&
           2 * height() <= rows_;
  }

  // `reads` counts each register's readers in the whole code.
  Instruction join(const std::vector<int>& reads) {
    Instruction joined{.opcode = Opcode::Kernel, .origin = members_[0]->origin};
    std::unordered_map<int, RowBlocks::Pointer> places = list_operands(reads, joined);
    RowBlocks blocks{described_rows_, height()};
    FirstFit scratch;
    for (const Instruction* member : members_) {
      RowBlocks::Stage& stage = blocks.stages.emplace_back(RowBlocks::Stage{*member->recipe->work});
      for (const Buffer& input : member->inputs) {
        const RowBlocks::Pointer base =
            input.index < 0 ? RowBlocks::Pointer() : places.at(input.index);
        stage.pointers.push_back({base.operand, base.offset + input.offset});
      }
      for (const Buffer& output : member->outputs) {
        const auto [place, is_new] = places.try_emplace(output.index);
        if (is_new) {
          place->second = {RowBlocks::kScratch,
                           scratch.allocate(made_[output.index].stride * height())};
        }
        stage.pointers.push_back(place->second);
      }
      for (const Buffer& input : member->inputs) {
        const auto made = made_.find(input.index);
        if (made == made_.end() || places[input.index].operand != RowBlocks::kScratch) continue;
        if (--made->second.reads == 0) scratch.free(places[input.index].offset);
      }
      joined.label += (joined.label.empty() ? "" : "; ") + member->label;
    }
    blocks.scratch_bytes = scratch.peak;
    Recipe recipe{.is_symbolic = count_.is_symbolic()};
    if (recipe.is_symbolic) {
      recipe.make = with_rows(kernels::cpu::prepare_for_any_rows(blocks), count_);
    } else {
      joined.kernel = kernels::cpu::prepare(blocks);
    }
    joined.recipe = std::make_shared<Recipe>(std::move(recipe));
    return joined;
  }

 private:
  struct Made {
    int64_t stride = 0;  // None for a sum over the rows.
    int reads = 0;       // By members.
  };

  // A row block can read only its own rows of what a member makes, and a sum only once it is
  // finished.
  bool is_ready(const Buffer& input, RowUse use) const {
    const auto made = made_.find(input.index);
    if (made == made_.end()) return true;
    const int64_t stride = made->second.stride;
    if (use.is_late) return stride == 0;
    return stride != 0 && use.stride == stride && input.offset + use.span <= stride;
  }

  void note_input(const Buffer& input, RowUse use) {
    if (input.index < 0) return;
    const auto made = made_.find(input.index);
    if (made != made_.end()) ++made->second.reads;
    if (made == made_.end() && given_.insert(input.index).second) return note_value(use.stride);
    reused_bytes_ += use.stride * rows_;
  }

  void note_value(int64_t stride) {
    ++buffers_;
    moving_bytes_ += stride * rows_;
    widest_ = std::max(widest_, stride);
  }

  // Blocks of equal height where that is possible, and of whole vectors.
  int64_t height() const {
    constexpr int64_t kUnit = 16;
    const int64_t most = std::max(kRowBlockBytes / widest_, 4 * kUnit);
    if (count_.is_symbolic()) return static_cast<int64_t>(std::bit_floor<uint64_t>(most));
    const int64_t blocks = (rows_ + most - 1) / most;
    return (rows_ + blocks * kUnit - 1) / (blocks * kUnit) * kUnit;
  }

  // What the members read from outside, and what they make for it.
  std::unordered_map<int, RowBlocks::Pointer> list_operands(const std::vector<int>& reads,
                                                            Instruction& joined) {
    std::unordered_map<int, RowBlocks::Pointer> places;
    const auto add = [&](std::vector<Buffer>& list, Buffer buffer) {
      if (!places.try_emplace(buffer.index, RowBlocks::Pointer{static_cast<int>(places.size())})
               .second)
        return;
      buffer.offset = 0;
      buffer.reusable = -1;
      list.push_back(buffer);
    };
    for (const Instruction* member : members_) {
      for (const Buffer& input : member->inputs) {
        if (given_.contains(input.index)) add(joined.inputs, input);
      }
    }
    for (const Instruction* member : members_) {
      for (const Buffer& output : member->outputs) {
        const Made made = made_[output.index];
        if (made.stride == 0 || made.reads < reads[output.index]) add(joined.outputs, output);
      }
    }
    return places;
  }

  Size count_;
  int64_t rows_;            // The likely count, which decides whether row blocks pay.
  int64_t described_rows_;  // What the members' work says.
  std::vector<const Instruction*> members_;
  std::unordered_map<int, Made> made_;  // By register.
  std::unordered_set<int> given_;
  size_t buffers_ = 0;
  int64_t widest_ = 1, fixed_bytes_ = 0, moving_bytes_ = 0, reused_bytes_ = 0;
};

enum class Turn : uint8_t { Before, Within, After };

// Grows a group from the first instruction. Kernels that can't join it are passed over, and run
// before it if they can.
std::vector<Turn> grow(Group& group, const std::deque<Instruction>& todo) {
  std::vector<Turn> turns;
  std::unordered_set<int> late;  // Registers that are written after the group.
  size_t last_member = 0;
  for (const Instruction& next : todo) {
    if (!is_movable(next) || turns.size() > last_member + kMostPassedOver) break;
    const bool waits =
        std::ranges::any_of(next.inputs, [&](const Buffer& x) { return late.contains(x.index); });
    if (!waits && group.add(next)) {
      turns.push_back(Turn::Within);
      last_member = turns.size();
    } else if (turns.empty()) {
      break;
    } else if (waits || group.is_read_by(next)) {
      turns.push_back(Turn::After);
      for (const Buffer& output : next.outputs) {
        if (output.index >= 0) late.insert(output.index);
      }
    } else {
      turns.push_back(Turn::Before);
    }
  }
  turns.resize(last_member);
  return turns;
}

}  // namespace

bool suits_row_blocks(const Type& type) {
  const TensorType* matrix = type.tensor();
  if (!matrix || !matrix->device.is_cpu() || matrix->rank() != 2 || !matrix->is_contiguous()) {
    return false;
  }
  const int64_t rows = matrix->sizes[0].hint();
  const int64_t width = matrix->sizes[1].constant().value_or(0);
  const int64_t row = width * static_cast<int64_t>(c10::elementSize(matrix->dtype));
  return rows >= kLeastRows && row * width <= kMostFixedBytes &&
         row * rows >= kLeastMovingBytes / 8;
}

void group_in_row_blocks(Code& code) {
  std::vector<int> reads(code.registers);
  for (const Instruction& instruction : code.instructions) count_reads(instruction, reads);
  std::deque<Instruction> todo(std::make_move_iterator(code.instructions.begin()),
                               std::make_move_iterator(code.instructions.end()));
  code.instructions.clear();
  while (!todo.empty()) {
    const Size rows = todo[0].recipe ? todo[0].recipe->rows : 0;
    Group group(rows);
    const std::vector<Turn> turns =
        rows.hint() >= kLeastRows ? grow(group, todo) : std::vector<Turn>();
    if (turns.empty() || !group.pays()) {
      // A part of this group would pay no better.
      const auto members = std::ranges::find_if(turns, [](Turn x) { return x != Turn::Within; });
      for (auto i = std::max<ptrdiff_t>(members - turns.begin(), 1); i > 0; --i) {
        code.instructions.push_back(std::move(todo[0]));
        todo.pop_front();
      }
      continue;
    }
    Instruction joined = group.join(reads);
    std::vector<Instruction> after;
    for (const Turn turn : turns) {
      if (turn == Turn::Before) code.instructions.push_back(std::move(todo[0]));
      if (turn == Turn::After) after.push_back(std::move(todo[0]));
      todo.pop_front();
    }
    code.instructions.push_back(std::move(joined));
    std::move(after.rbegin(), after.rend(), std::front_inserter(todo));
  }
}

}  // namespace anf::vm
