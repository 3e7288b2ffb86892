#include "kernels/ir/promote.h"

#include <algorithm>
#include <map>
#include <set>

#include "kernels/ir/builder.h"

namespace anf::kernels::ir {
namespace {

using Numbers = std::vector<int64_t>;  // One for each lane.

// A load, store, gather or scatter, by its parts.
struct Move {
  static std::optional<Move> in(const Instruction& access) {
    const std::vector<Id>& x = access.operands;
    const auto at = [&](size_t i) { return i < x.size() ? std::optional(x[i]) : std::nullopt; };
    switch (access.op) {
      case Op::Load:
        return Move{access.results[0], {}, at(1), at(2)};
      case Op::Gather:
        return Move{access.results[0], x[1], x[2], x[3]};
      case Op::Store:
        return Move{x[1], {}, at(2)};
      case Op::Scatter:
        return Move{x[2], x[1], x[3]};
      default:
        return std::nullopt;
    }
  }

  Id value;
  std::optional<Id> offsets, mask, otherwise;
};

// Finds the candidates that can be promoted, and the elements that each access reaches.
class Survey {
 public:
  struct Address {
    size_t candidate;
    int64_t offset;
  };

  Survey(const Function& function, std::span<const Private> candidates)
      : types_(function.types), candidates_(candidates), scalars_(candidates.size()) {
    for (size_t i = 0; i < candidates.size(); ++i) addresses_[candidates[i].pointer] = {i, 0};
    visit(function.body);
  }

  // If it is in promoted memory.
  const Address* address(Id pointer) const {
    const auto found = addresses_.find(pointer);
    const bool is_promoted = found != addresses_.end() && scalars_[found->second.candidate] &&
                             !escaped_.contains(found->second.candidate);
    return is_promoted ? &found->second : nullptr;
  }
  Type type_of(size_t candidate) const {
    const Scalar scalar = scalars_[candidate].value();
    return {scalar, static_cast<int>(candidates_[candidate].bytes / bytes_of(scalar))};
  }
  const Numbers* known(std::optional<Id> id) const {
    const auto found = id ? known_.find(*id) : known_.end();
    return found == known_.end() ? nullptr : &found->second;
  }

  // For each lane, its element, or nothing if it is surely masked off.
  std::vector<std::optional<int64_t>> elements(const Move& move, const Address& start) const {
    const Type type = types_[move.value];
    const int64_t size = bytes_of(type.scalar);
    const Numbers* offsets = known(move.offsets);
    const Numbers* mask = known(move.mask);
    std::vector<std::optional<int64_t>> found(type.lanes);
    for (int i = 0; i < type.lanes; ++i) {
      const int64_t byte = start.offset + (offsets ? (*offsets)[i] : i * size);
      const bool is_inside = byte >= 0 && byte + size <= candidates_[start.candidate].bytes;
      if (is_inside && !(mask && (*mask)[i] == 0)) found[i] = byte / size;
    }
    return found;
  }

 private:
  void visit(const Block& block) {
    for (const Instruction& instruction : block.instructions) {
      fold(instruction);
      std::span<const Id> others = instruction.operands;
      if (!others.empty() && addresses_.contains(others[0]) && follow(instruction))
        others = others.subspan(1);
      escape(others);
      for (const Block& inner : instruction.blocks) visit(inner);
    }
    escape(block.results);
  }

  void escape(std::span<const Id> ids) {
    for (const Id id : ids) {
      if (const auto found = addresses_.find(id); found != addresses_.end())
        escaped_.insert(found->second.candidate);
    }
  }

  // Whether it uses its first operand, a candidate's address, in a way that can be replaced.
  bool follow(const Instruction& instruction) {
    const Address from = addresses_.at(instruction.operands[0]);
    if (instruction.op == Op::Offset) {
      const Numbers* bytes = known(instruction.operands[1]);
      if (bytes) addresses_[instruction.results[0]] = {from.candidate, from.offset + (*bytes)[0]};
      return bytes != nullptr;
    }
    const std::optional<Move> move = Move::in(instruction);
    if (!move) return false;
    const Scalar scalar = types_[move->value].scalar;
    const bool writes_unknown_lanes =
        instruction.results.empty() && move->mask && !known(move->mask);
    return std::exchange(scalars_[from.candidate], scalar).value_or(scalar) == scalar &&
           !writes_unknown_lanes && (!move->offsets || known(move->offsets));
  }

  // As far as the masks and offsets of nests need.
  void fold(const Instruction& instruction) {
    if (instruction.results.size() != 1) return;
    const Type type = types_[instruction.results[0]];
    const auto is_known = [&](Id id) { return known_.contains(id); };
    if (type.is_float() || !std::ranges::all_of(instruction.operands, is_known)) return;
    Numbers lanes(type.lanes);
    for (int i = 0; i < type.lanes; ++i) {
      const std::optional<int64_t> number = fold_lane(instruction, i);
      if (!number) return;
      lanes[i] = *number;
    }
    known_[instruction.results[0]] = std::move(lanes);
  }

  std::optional<int64_t> fold_lane(const Instruction& instruction, int lane) const {
    const auto x = [&](size_t i) {
      const Numbers& numbers = known_.at(instruction.operands[i]);
      return numbers[numbers.size() == 1 ? 0 : lane];
    };
    // No offset or position in a candidate is larger, and nothing below can then overflow.
    const auto if_small = [](int64_t number) {
      return number >= INT16_MIN && number <= INT16_MAX ? std::optional(number) : std::nullopt;
    };
    switch (instruction.op) {
      case Op::Constant:
        return if_small(instruction.immediate);
      case Op::Iota:
        return lane;
      case Op::Splat:
      case Op::Convert:
        return x(0);
      case Op::Add:
        return if_small(x(0) + x(1));
      case Op::Mul:
        return if_small(x(0) * x(1));
      case Op::And:
        return x(0) & x(1);
      case Op::Less:
        return x(0) < x(1) ? 1 : 0;
      case Op::LessEqual:
        return x(0) <= x(1) ? 1 : 0;
      case Op::Shuffle: {
        const std::ldiv_t from = std::ldiv(x(2 + lane), types_[instruction.operands[0]].lanes);
        return known_.at(instruction.operands[from.quot])[from.rem];
      }
      default:
        return std::nullopt;
    }
  }

  const std::vector<Type>& types_;
  std::span<const Private> candidates_;
  std::unordered_map<Id, Numbers> known_;
  std::unordered_map<Id, Address> addresses_;
  std::vector<std::optional<Scalar>> scalars_;  // Of each candidate that is accessed.
  std::set<size_t> escaped_;
};

// Writes the function again, and knows which lane of which value each element holds meanwhile.
class Promoter {
 public:
  Promoter(const Function& function, const Survey& survey, int vector_bytes)
      : function_(function),
        survey_(survey),
        vector_bytes_(vector_bytes),
        values_(function.types.size()) {}

  Function run() {
    copy(function_.body, {b_.arguments()});
    return std::move(b_).finish();
  }

 private:
  using Lanes = std::vector<std::optional<Lane>>;
  using Candidates = std::set<size_t>;

  Values values_of(std::span<const Id> ids) const {
    Values found;
    for (const Id id : ids) found.push_back(values_[id]);
    return found;
  }

  Values copy(const Block& block, const Values& parameters) {
    for (size_t i = 0; i < block.parameters.size(); ++i)
      values_[block.parameters[i]] = parameters[i];
    for (const Instruction& instruction : block.instructions) {
      const std::optional<Move> move = Move::in(instruction);
      const Survey::Address* address = move ? survey_.address(instruction.operands[0]) : nullptr;
      if (!instruction.blocks.empty()) {
        copy_control(instruction);
      } else if (move && address) {
        instruction.results.empty() ? store_to(*address, *move) : load_from(*address, *move);
      } else if (instruction.results.empty()) {
        b_.add_effect(instruction.op, values_of(instruction.operands), instruction.immediate);
      } else {
        const Id result = instruction.results[0];
        values_[result] = b_.add(instruction.op, function_.types[result],
                                 values_of(instruction.operands), instruction.immediate);
        if (const Survey::Address* start = survey_.address(result))
          memory_.try_emplace(start->candidate, survey_.type_of(start->candidate).lanes);
      }
    }
    return values_of(block.results);
  }

  void store_to(const Survey::Address& address, const Move& move) {
    for (int lane = 0; const auto& element : survey_.elements(move, address)) {
      if (element) memory_.at(address.candidate)[*element] = Lane{values_[move.value], lane};
      ++lane;
    }
  }

  void load_from(const Survey::Address& address, const Move& move) {
    const bool is_decided = !move.mask || survey_.known(move.mask);
    Lanes lanes;
    for (const auto& element : survey_.elements(move, address)) {
      const int lane = static_cast<int>(lanes.size());
      lanes.push_back(element ? memory_.at(address.candidate)[*element] : std::nullopt);
      if (!element && move.otherwise && is_decided)
        lanes.back() = Lane{values_[*move.otherwise], lane};
    }
    const Value found = assemble(b_, function_.types[move.value].scalar, lanes);
    values_[move.value] =
        is_decided ? found
                   : select(values_[move.mask.value()], found, values_[move.otherwise.value()]);
  }

  // Of those that exist outside the instruction.
  void find_written(const Instruction& instruction, Candidates& written) const {
    const bool writes = instruction.op == Op::Store || instruction.op == Op::Scatter;
    const Survey::Address* address = writes ? survey_.address(instruction.operands[0]) : nullptr;
    if (address && memory_.contains(address->candidate)) written.insert(address->candidate);
    for (const Block& block : instruction.blocks) {
      for (const Instruction& inner : block.instructions) find_written(inner, written);
    }
  }

  // Elements cross the edge of a block as whole vectors, after the values that it had already.
  int lanes_in_vector(size_t candidate) const {
    return vector_bytes_ / static_cast<int>(bytes_of(survey_.type_of(candidate).scalar));
  }

  Values with_elements(Values values, const Candidates& candidates) {
    for (const size_t candidate : candidates) {
      const Lanes& all = memory_.at(candidate);
      for (auto first = all.begin(); first != all.end();) {
        const auto last =
            first + std::min<ptrdiff_t>(lanes_in_vector(candidate), all.end() - first);
        values.push_back(assemble(b_, survey_.type_of(candidate).scalar, {first, last}));
        first = last;
      }
    }
    return values;
  }

  void take_elements(const Values& values, size_t first, const Candidates& candidates) {
    for (const size_t candidate : candidates) {
      Lanes& all = memory_.at(candidate);
      for (size_t i = 0; i < all.size(); ++first) {
        for (int lane = 0; lane < values[first].type().lanes; ++lane)
          all[i++] = Lane{values[first], lane};
      }
    }
  }

  void copy_control(const Instruction& control) {
    Candidates written;
    find_written(control, written);
    const std::map<size_t, Lanes> before = memory_;
    const Values x = values_of(control.operands);
    const auto inside = [&](const Block& block, const Values& parameters) {
      if (control.op != Op::If) take_elements(parameters, block.parameters.size(), written);
      Values results = with_elements(copy(block, parameters), written);
      memory_ = before;
      return results;
    };
    Values results;
    if (control.op == Op::If) {
      results = b_.choose(
          x[0], [&] { return inside(control.blocks[0], {}); },
          [&] { return inside(control.blocks[1], {}); });
    } else if (control.op == Op::For) {
      results =
          b_.repeat(x[0], x[1], control.immediate, with_elements({x.begin() + 2, x.end()}, written),
                    [&](Value index, Values carries) {
                      carries.insert(carries.begin(), index);
                      return inside(control.blocks[0], carries);
                    });
    } else {
      results = b_.repeat_while(
          x[0], with_elements({x.begin() + 1, x.end()}, written),
          [&](const Values& carries) { return inside(control.blocks[0], carries); });
    }
    for (size_t i = 0; i < control.results.size(); ++i) values_[control.results[i]] = results[i];
    take_elements(results, control.results.size(), written);
  }

  const Function& function_;
  const Survey& survey_;
  const int vector_bytes_;
  Builder b_;
  Values values_;                   // For each old one.
  std::map<size_t, Lanes> memory_;  // Of the candidates whose pointers have been defined.
};

// Most addresses and masks are then left with no use.
void remove_unused(Block& block, std::vector<bool>& is_used) {
  for (const Id id : block.results) is_used[id] = true;
  std::vector<Instruction> kept;
  for (auto next = block.instructions.rbegin(); next != block.instructions.rend(); ++next) {
    const bool is_pure = next->blocks.empty() && !next->results.empty() && next->op != Op::Call;
    if (is_pure && !is_used[next->results[0]]) continue;
    for (Block& inner : next->blocks) remove_unused(inner, is_used);
    for (const Id id : next->operands) is_used[id] = true;
    kept.push_back(std::move(*next));
  }
  std::ranges::reverse(kept);
  block.instructions = std::move(kept);
}

}  // namespace

Function promote(const Function& function, std::span<const Private> candidates, int vector_bytes) {
  Function promoted = Promoter(function, Survey(function, candidates), vector_bytes).run();
  std::vector<bool> is_used(promoted.types.size());
  remove_unused(promoted.body, is_used);
  return promoted;
}

}  // namespace anf::kernels::ir
