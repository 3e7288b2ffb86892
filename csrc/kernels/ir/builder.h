// Writes a function of the kernel IR with C++'s operators. Arithmetic on known ints is folded.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "kernels/ir/function.h"

namespace anf::kernels::ir {

class Builder;

struct Value {
  Builder* builder = nullptr;
  Id id = -1;

  Type type() const;
  std::optional<int64_t> known() const;  // Of a scalar int or Bool that is a constant.
  Value like(double number) const;       // A constant of the same type.
};

using Values = std::vector<Value>;

class Builder {
 public:
  Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder() = default;

  Value arguments() { return {this, 0}; }
  size_t size() const { return function_.types.size(); }
  Function finish() &&;

  Value constant(Type type, double number);
  Value integer(int64_t number, Type type = {});
  Value boolean(bool truth) { return integer(truth ? 1 : 0, {Scalar::Bool}); }

  Value add(Op op, Type type, const Values& operands, int64_t immediate = 0);
  void add_effect(Op op, const Values& operands, int64_t immediate = 0);
  void require(Value condition, int status);

  // Each function adds a block, and gives what it yields.
  using Branch = std::function<Values()>;
  Values choose(Value condition, const Branch& then, const Branch& otherwise);
  void when(Value condition, const std::function<void()>& then);
  using Trip = std::function<Values(Value index, const Values& carries)>;
  Values repeat(Value begin, Value end, int64_t step, const Values& carries, const Trip& trip);
  void repeat(Value end, const std::function<void(Value index)>& trip);
  // The trip gives the next `go`, and then the carries.
  Values repeat_while(Value go, const Values& carries,
                      const std::function<Values(const Values& carries)>& trip);

 private:
  friend struct Value;
  Value define(Type type);
  Block block(const Values& parameters, const Branch& contents);
  Values add_control(Instruction instruction, const Values& operands);

  Function function_;
  Block* current_;
  std::unordered_map<Id, int64_t> known_;
};

Value operator-(Value a);
Value operator+(Value a, Value b);
Value operator-(Value a, Value b);
Value operator*(Value a, Value b);
Value operator/(Value a, Value b);
Value operator&(Value a, Value b);
Value operator|(Value a, Value b);
Value operator^(Value a, Value b);
Value operator!(Value a);
Value operator<<(Value a, int bits);
Value operator>>(Value a, int bits);
Value operator<(Value a, Value b);
Value operator<=(Value a, Value b);
Value equal(Value a, Value b);
Value not_equal(Value a, Value b);

Value apply(Op op, const Values& operands);  // Whose result has the first operand's type.
Value select(Value mask, Value a, Value b);
Value convert(Value a, Scalar scalar);
Value bitcast(Value a, Scalar scalar);
Value splat(Value a, int lanes);
Value any(Value mask);

// A lane of a vector, or a scalar.
struct Lane {
  Value of;
  int number = 0;
};
// A vector of these lanes, in few instructions. Where one is missing, any value will do.
Value assemble(Builder& builder, Scalar scalar, const std::vector<std::optional<Lane>>& lanes);

// Combines all the lanes, as a tree.
Value reduce(Value a, const std::function<Value(Value, Value)>& combine);

Value offset(Value pointer, Value bytes);
Value offset(Value pointer, int64_t bytes);

// The lanes lie `stride` bytes apart. Those outside the mask are not touched.
struct Access {
  Value pointer;
  std::optional<Value> stride;  // Nothing if they are side by side.
  std::optional<Value> mask;
};

Value load(Type type, const Access& access, std::optional<Value> otherwise = {});
void store(const Access& access, Value value);

}  // namespace anf::kernels::ir
