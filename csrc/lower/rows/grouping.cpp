#include "lower/rows/grouping.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <unordered_set>

#include "lower/rows/blocks.h"

namespace anf::vm {
namespace rows {
namespace {

constexpr int64_t kRowBlockBytes = 16 << 10;  // Of the widest value.
// Every row block reads the weights and adds to the sums, so they must stay in the cache too.
constexpr int64_t kMostFixedBytes = 64 << 10, kMostFixedInAll = 512 << 10;
constexpr int64_t kLeastMovingBytes = 512 << 10;  // Less than this stays in the cache anyway.
constexpr size_t kMostPassedOver = 128;           // Keeps the search linear.

// It has no effect and no slow path, so only its operands say when it may run.
bool is_movable(const Instruction& x) {
  switch (x.opcode) {
    case Opcode::Kernel:
      return x.kept.empty() && x.guards.empty();
    case Opcode::Aten:
      return !x.primitive->has_effect && !x.primitive->happens_once() &&
             !x.primitive->traits.in_place;
    case Opcode::Builtin:
      return x.primitive->op == Op::Tuple || x.primitive->op == Op::GetItem;
    default:
      return x.opcode == Opcode::View || x.opcode == Opcode::Evaluate;
  }
}

std::vector<int> read_by(const Instruction& instruction) {
  std::vector<int> registers = instruction.kept;
  for (const Source& source : instruction.operands) {
    if (!source.is_constant) registers.push_back(source.index);
  }
  for (const Buffer& input : instruction.inputs) {
    if (input.index >= 0) registers.push_back(input.index);
  }
  return registers;
}

// The kernels that will run together.
class Group {
 public:
  // `reads` counts each register's readers in the whole code.
  Group(const Size& rows, const std::vector<int>& reads) : rows_(rows), reads_(reads) {}

  bool is_read_by(const Instruction& instruction) const {
    return std::ranges::any_of(read_by(instruction), [&](int x) { return made_.contains(x); });
  }

  bool add(const Instruction& fused) {
    std::optional<Member> member = by_rows(fused, rows_, multiplies_rows_);
    if (!member || operands_ + fused.inputs.size() + fused.outputs.size() > kMaxBuffers)
      return false;
    // A constant may be a multiple of the rows by chance.
    if (member->has_subrows && !rows_.is_symbolic() && !members_.empty() && !is_read_by(fused))
      return false;
    int64_t fixed = 0;
    for (const Step& step : member->steps) {
      for (const Use& use : step.uses) {
        if (use.stride == 0) fixed += use.span * use.item_bytes();
        if (!is_ready(use)) return false;
      }
    }
    if (fixed > kMostFixedBytes || fixed_bytes_ + fixed > kMostFixedInAll) return false;
    fixed_bytes_ += fixed;
    for (const Step& step : member->steps)
      std::ranges::for_each(step.uses, [&](auto& x) { note(x); });
    for (const int index : read_by(fused)) {
      const auto made = made_.find(index);
      if (made != made_.end() && ++made->second.reads == reads_[index] && made->second.stride != 0)
        --operands_;
    }
    multiplies_rows_ |=
        !member->has_subrows && std::holds_alternative<kernels::Product>(member->steps[0].work);
    members_.push_back(std::move(*member));
    return true;
  }

  // The one kernel, if it would be quicker than the members.
  std::optional<Instruction> join(kernels::cpu::Procedures& procedures) const {
    const auto is_read_later = [&](int index) {
      return made_.at(index).stride == 0 || made_.at(index).reads < reads_[index];
    };
    const Forms forms(members_, is_read_later);
    const int64_t height = choose_height(std::ranges::count(forms.in_planes, true) > 0);
    if (!saves_memory_traffic(height) && !saves_cycles(forms)) return std::nullopt;

    Instruction joined{.opcode = Opcode::Kernel, .origin = members_[0].instruction->origin};
    Operands operands;
    Recipe recipe;
    for (const Member& member : members_) {
      const Instruction& fused = *member.instruction;
      for (size_t i = 0; i < fused.inputs.size(); ++i) {
        Buffer input = fused.inputs[i];
        std::pair<int, Size> operand(input.index, 0);
        for (const auto& [shifted, bytes] : fused.recipe->offsets) {
          if (shifted == i) operand.second = bytes;
        }
        if (input.index < 0 || made_.contains(input.index) ||
            std::ranges::count(operands, operand) > 0)
          continue;
        if (operand.second != 0) recipe.offsets.emplace_back(operands.size(), operand.second);
        operands.push_back(operand);
        input.offset = 0;
        joined.inputs.push_back(input);
      }
      recipe.is_symbolic |= fused.recipe->is_symbolic;
      joined.label += (joined.label.empty() ? "" : "; ") + member.instruction->label;
      // A bad index names its own line.
      if (std::holds_alternative<kernels::Indexed>(member.steps[0].work)) joined.origin = {};
    }
    for (const Member& member : members_) {
      for (Buffer output : member.instruction->outputs) {
        if (!is_read_later(output.index)) continue;
        operands.emplace_back(output.index, 0);
        output.reusable = -1;
        joined.outputs.push_back(output);
      }
    }
    recipe.make = prepare(write_blocks(members_, forms, rows_, height, operands), procedures);
    joined.recipe = std::make_shared<Recipe>(std::move(recipe));
    return joined;
  }

 private:
  struct Made {
    int64_t stride = 0;  // None for a sum over the rows.
    bool has_forms = false;
    int reads = 0;  // By members.
  };

  // A row block can read only its own rows of what a member makes, and a sum only once it is
  // finished.
  bool is_ready(const Use& use) const {
    const auto made = made_.find(use.index);
    if (made == made_.end()) return true;
    const int64_t stride = made->second.stride;
    if (use.role == Use::Role::Addend) return stride == 0 && use.shift == 0;
    return use.has_forms() && made->second.has_forms && use.stride == stride &&
           use.offset + use.span <= stride;
  }

  void note(const Use& use) {
    if (use.role == Use::Role::Absent) return;
    const int64_t bytes = use.row_bytes();
    const bool is_new = use.role == Use::Role::Written
                            ? made_.try_emplace(use.index, Made{use.stride, use.has_forms()}).second
                            : !made_.contains(use.index) && given_.insert(use.index).second;
    (is_new ? moving_bytes_ : reused_bytes_) += bytes * rows_.hint();
    operands_ += is_new || use.shift != 0 ? 1 : 0;
    widest_ = std::max(widest_, bytes);
  }

  // Blocks of equal height where that is possible, and of whole vectors.
  int64_t choose_height(bool has_planes) const {
    constexpr int64_t kUnit = 16;
    const int64_t most = std::max(kRowBlockBytes / widest_, 4 * kUnit);
    // A row that holds a stack is many rows to a product, so a few of them are enough.
    const int64_t few = std::max<int64_t>(4 * kRowBlockBytes / widest_, 2);
    if (few < 4 * kUnit && !has_planes && std::ranges::any_of(members_, &Member::has_subrows)) {
      return static_cast<int64_t>(std::bit_floor<uint64_t>(few));
    }
    const bool is_light = widest_ * 4 * kUnit <= kRowBlockBytes && rows_.hint() >= 16 * kUnit;
    if (has_planes) return is_light ? 4 * kUnit : 2 * kUnit;
    if (rows_.is_symbolic()) return static_cast<int64_t>(std::bit_floor<uint64_t>(most));
    const int64_t blocks = (rows_.hint() + most - 1) / most;
    return (rows_.hint() + blocks * kUnit - 1) / (blocks * kUnit) * kUnit;
  }

  bool saves_memory_traffic(int64_t height) const {
    return reused_bytes_ >= kLeastMovingBytes / 2 && moving_bytes_ >= kLeastMovingBytes &&
           2 * height <= rows_.hint();
  }

  bool saves_cycles(const Forms& forms) const {
    // What it costs to start a kernel, one whose sizes change, and an operator of ATen's.
    constexpr double kKernel = 60, kSymbolicKernel = 700, kOperator = 3000, kBlocks = 400;
    constexpr double kMargin = 0.9;
    const auto rows = static_cast<double>(rows_.hint());
    const double start = rows_.is_symbolic() ? kSymbolicKernel : kKernel;
    double apart = forms.cycles_apart * rows;
    for (const Member& x : members_) apart += x.instruction->lacks_kernel() ? kOperator : start;
    return forms.cycles * rows + start + kBlocks < kMargin * apart ||
           (rows_.is_symbolic() && members_.size() > 2);
  }

  Size rows_;
  const std::vector<int>& reads_;
  std::vector<Member> members_;
  std::unordered_map<int, Made> made_;  // By register.
  std::unordered_set<int> given_;
  size_t operands_ = 0;
  // The rows are then a network's samples, and may be wide where each has a stack of derivatives.
  bool multiplies_rows_ = false;
  int64_t widest_ = 1, fixed_bytes_ = 0, moving_bytes_ = 0, reused_bytes_ = 0;
};

enum class Turn : uint8_t { Before, Within, After };

// Grows a group from the first instruction. Those that can't join it are passed over, and run
// before it if they can.
std::vector<Turn> grow(Group& group, const std::deque<Instruction>& todo) {
  std::vector<Turn> turns;
  std::unordered_set<int> late;  // Registers that are written after the group.
  size_t last_member = 0;
  for (const Instruction& next : todo) {
    if (!is_movable(next) || turns.size() > last_member + kMostPassedOver) break;
    const bool waits = std::ranges::any_of(read_by(next), [&](int x) { return late.contains(x); });
    if (!waits && group.add(next)) {
      turns.push_back(Turn::Within);
      last_member = turns.size();
    } else if (turns.empty()) {
      break;
    } else if (waits || group.is_read_by(next)) {
      turns.push_back(Turn::After);
      if (next.result >= 0) late.insert(next.result);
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
}  // namespace rows

bool suits_row_blocks(const Type& type) {
  constexpr int64_t kTwoBlocks = 128;
  const TensorType* matrix = type.tensor();
  if (!matrix || !matrix->device.is_cpu() || matrix->rank() != 2 || !matrix->is_contiguous()) {
    return false;
  }
  const int64_t count = matrix->sizes[0].hint();
  const int64_t width = matrix->sizes[1].constant().value_or(0);
  const int64_t row = width * static_cast<int64_t>(c10::elementSize(matrix->dtype));
  return count >= kTwoBlocks && row * width <= rows::kMostFixedBytes &&
         row * count >= rows::kLeastMovingBytes / 8;
}

void group_in_row_blocks(Code& code) {
  using rows::Turn;
  std::vector<int> reads(code.registers);
  for (const Instruction& instruction : code.instructions) {
    for (const int index : rows::read_by(instruction)) ++reads[index];
  }
  std::deque<Instruction> todo(std::make_move_iterator(code.instructions.begin()),
                               std::make_move_iterator(code.instructions.end()));
  code.instructions.clear();
  while (!todo.empty()) {
    const Size count = rows::rows_of(todo[0]).value_or(0);
    rows::Group group(count, reads);
    const std::vector<Turn> turns =
        count.hint() >= kLeastRowsInBlocks ? grow(group, todo) : std::vector<Turn>();
    std::optional<Instruction> joined = turns.empty() ? std::nullopt : group.join(*code.procedures);
    if (!joined) {
      // A part of this group would pay no better.
      const auto members = std::ranges::find_if(turns, [](Turn x) { return x != Turn::Within; });
      for (auto i = std::max<ptrdiff_t>(members - turns.begin(), 1); i > 0; --i) {
        code.instructions.push_back(std::move(todo[0]));
        todo.pop_front();
      }
      continue;
    }
    // What is passed over may start groups of its own.
    std::vector<Instruction> before;
    std::vector<Instruction> after;
    for (const Turn turn : turns) {
      if (turn != Turn::Within)
        (turn == Turn::Before ? before : after).push_back(std::move(todo[0]));
      todo.pop_front();
    }
    before.push_back(std::move(*joined));
    std::move(after.rbegin(), after.rend(), std::front_inserter(todo));
    std::move(before.rbegin(), before.rend(), std::front_inserter(todo));
  }
}

}  // namespace anf::vm
