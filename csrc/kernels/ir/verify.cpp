// Checks that each value is defined once, before its uses, and that every type fits its place.
#include <algorithm>
#include <span>
#include <stdexcept>
#include <unordered_map>

#include "kernels/ir/function.h"

namespace anf::kernels::ir {
namespace {

using Types = std::vector<Type>;

constexpr Type kCondition{Scalar::Bool}, kIndex{Scalar::I64}, kAddress{Scalar::Pointer};

class Verifier {
 public:
  Verifier(const Function& function, bool is_for_device)
      : types_(function.types), states_(function.types.size()), is_for_device_(is_for_device) {}

  void block(const Block& block, const Types& parameters, const Types& results) {
    const size_t outer = visible_.size();
    require(define(block.parameters) == parameters, "a block has the wrong parameters");
    for (const Instruction& instruction : block.instructions) check(instruction);
    require(use(block.results) == results, "a block yields the wrong types");
    for (; visible_.size() > outer; visible_.pop_back()) states_[visible_.back()] = State::Ended;
  }

 private:
  enum class State : uint8_t { New, Visible, Ended };

  static void require(bool holds, const std::string& fault) {
    if (!holds) throw std::invalid_argument(fault);
  }

  Types types_of(const std::vector<Id>& ids, State wanted, const char* fault) const {
    Types found;
    for (const Id id : ids) {
      if (id < 0 || id >= std::ssize(types_) || states_[id] != wanted) {
        require(false, "%" + std::to_string(id) + fault);
      }
      const Type& type = found.emplace_back(types_[id]);
      require(type.lanes >= 1 && type.lanes <= (type.scalar == Scalar::Pointer ? 1 : kMaxLanes),
              "a vector has the wrong count of lanes");
      require(is_for_device_ ? type.lanes == 1 : !type.is_half(), "a type is another target's");
    }
    return found;
  }

  Types use(const std::vector<Id>& ids) const {
    return types_of(ids, State::Visible, " is not defined where it is used");
  }

  Types define(const std::vector<Id>& ids) {
    Types found = types_of(ids, State::New, " is defined twice");
    for (const Id id : ids) states_[visible_.emplace_back(id)] = State::Visible;
    return found;
  }

  void check(const Instruction& instruction) {
    const Types operands = use(instruction.operands);
    const Types results = types_of(instruction.results, State::New, " is defined twice");
    const std::vector<Block>& blocks = instruction.blocks;
    require(is_for_device_ ? instruction.op != Op::Call && instruction.op != Op::While
                           : instruction.op < Op::ThreadIndex,
            "an operation is another target's");
    bool fits = false;
    if (instruction.op == Op::If) {
      fits = operands == Types{kCondition} && blocks.size() == 2;
      for (const Block& inner : blocks) block(inner, {}, results);
    } else if (instruction.op == Op::For) {
      Types parameters = results;
      parameters.insert(parameters.begin(), kIndex);
      for (const Block& inner : blocks) block(inner, parameters, results);
      parameters.insert(parameters.begin(), kIndex);
      fits = operands == parameters && blocks.size() == 1 && instruction.immediate > 0;
    } else if (instruction.op == Op::While) {
      Types yielded = results;
      yielded.insert(yielded.begin(), kCondition);
      for (const Block& inner : blocks) block(inner, results, yielded);
      fits = operands == yielded && blocks.size() == 1;
    } else if (instruction.op == Op::Shuffle) {
      fits =
          blocks.empty() && results.size() == 1 && shuffle_fits(instruction.operands, results[0]);
    } else if (blocks.empty() && results.size() <= 1) {
      fits = results.empty() ? effect_fits(instruction.op, operands)
                             : value_fits(instruction, operands, results[0]);
    }
    if (!fits) require(false, std::string(name_of(instruction.op)) + " has the wrong types");
    define(instruction.results);
    if (instruction.op == Op::Constant && results[0] == kIndex)
      constants_[instruction.results[0]] = instruction.immediate;
  }

  bool shuffle_fits(const std::vector<Id>& x, Type y) const {
    if (std::ssize(x) != 2 + y.lanes || y.lanes == 1) return false;
    const Type from = types_[x[0]];
    const auto is_lane = [&](Id id) {
      const auto found = constants_.find(id);
      return found != constants_.end() && found->second >= 0 &&
             found->second < int64_t{2} * from.lanes;
    };
    return from == types_[x[1]] && from.scalar == y.scalar && from.lanes > 1 &&
           std::all_of(x.begin() + 2, x.end(), is_lane);
  }

  static bool effect_fits(Op op, const Types& x) {
    if (op == Op::Require) return x == Types{kCondition};
    if (op == Op::Prefetch) return x == Types{kAddress};
    if (op == Op::Barrier) return x.empty();
    if (op == Op::AtomicAdd) return x.size() == 2 && x[0] == kAddress && x[1].is_float();
    if (op == Op::Store && x.size() >= 2) {
      return x == Types{kAddress, x[1]} || x == Types{kAddress, x[1], x[1].with(Scalar::Bool)};
    }
    return op == Op::Scatter && x.size() == 4 &&
           x == Types{kAddress, x[2].with(Scalar::I64), x[2], x[2].with(Scalar::Bool)};
  }

  static bool value_fits(const Instruction& instruction, const Types& x, Type y) {
    const Type first = x.empty() ? y : x[0];
    const Type mask = y.with(Scalar::Bool);
    const int64_t lane = instruction.immediate;
    const auto are_all = [&](size_t count, Type type) { return x == Types(count, type); };
    switch (instruction.op) {
      case Op::Constant:
        return x.empty() && y != kAddress;
      case Op::Iota:
        return x.empty() && y.is_int();
      case Op::Neg:
      case Op::Abs:
      case Op::Sqrt:
      case Op::Floor:
      case Op::Ceil:
        return are_all(1, y) && y.is_float();
      case Op::Add:
      case Op::Sub:
      case Op::Mul:
      case Op::Div:
        return are_all(2, y) && (y.is_float() || y.is_int());
      case Op::Library: {
        const auto math = static_cast<Math>(lane);
        return static_cast<int64_t>(math) == lane && !library_name(math).empty() &&
               are_all(arity_of(math), y) && y.is_float();
      }
      case Op::And:
      case Op::Or:
      case Op::Xor:
        return are_all(2, y) && (y.is_int() || y == mask);
      case Op::ShiftLeft:
      case Op::ShiftRight:
        return are_all(2, y) && y.is_int();
      case Op::Fma:
        return are_all(3, y) && y.is_float();
      case Op::Less:
      case Op::LessEqual:
      case Op::Equal:
      case Op::NotEqual:
        return are_all(2, first) && (first.is_float() || first.is_int()) &&
               y == first.with(Scalar::Bool);
      case Op::Select:
        return x == Types{mask, y, y} || x == Types{kCondition, y, y};
      case Op::Convert:  // A float may be out of an int's range, which LLVM leaves undefined.
        if (first.is_half() || y.is_half())
          return x.size() == 1 && (y.is_half() ? first : y) == Type{Scalar::F32};
        return are_all(1, y.with(first.scalar)) && first != y && first != kAddress &&
               (y.is_float() || (y.is_int() && !first.is_float()));
      case Op::Bitcast:
        return are_all(1, y.with(first.scalar)) && (y.is_float() ? first : y).is_int() &&
               y.is_float() != first.is_float() && bytes_of(y.scalar) == bytes_of(first.scalar);
      case Op::Splat:
        return are_all(1, {y.scalar}) && y.lanes > 1;
      case Op::Extract:
        return x.size() == 1 && first.scalar == y.scalar && y.lanes < first.lanes && lane >= 0 &&
               lane <= first.lanes - y.lanes;
      case Op::Insert:
        return x == Types{y, {y.scalar}} && y.lanes > 1 && lane >= 0 && lane < y.lanes;
      case Op::Any:
        return are_all(1, first.with(Scalar::Bool)) && first.lanes > 1 && y == kCondition;
      case Op::Offset:
        return x == Types{kAddress, kIndex} && y == kAddress;
      case Op::Load:
        return x == Types{kAddress} || (x == Types{kAddress, mask, y} && y.lanes > 1);
      case Op::Gather:
        return x == Types{kAddress, y.with(Scalar::I64), mask, y} && y.lanes > 1;
      case Op::Call:
        return are_all(3, kAddress) && y == Type{Scalar::I32};
      case Op::ThreadIndex:
      case Op::BlockIndex:
        return x.empty() && y == kIndex;
      case Op::Shared:
        return x.empty() && y == kAddress && instruction.immediate > 0;
      default:
        return false;
    }
  }

  const Types& types_;
  std::vector<State> states_;
  std::vector<Id> visible_;
  std::unordered_map<Id, int64_t> constants_;
  bool is_for_device_;
};

}  // namespace

void verify(const Function& function, bool is_for_device) {
  Verifier(function, is_for_device).block(function.body, {kAddress}, {});
}

}  // namespace anf::kernels::ir
