#include "kernels/ir/builder.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>
#include <utility>

namespace anf::kernels::ir {
namespace {

std::vector<Id> ids_of(const Values& values) {
  std::vector<Id> ids;
  for (const Value& value : values) ids.push_back(value.id);
  return ids;
}

// `fold` is given two known ints, as unsigned so that it wraps.
template <typename Fold>
Value binary(Op op, Value a, Value b, Fold fold) {
  const auto x = a.known();
  const auto y = b.known();
  if (!x || !y) return apply(op, {a, b});
  const uint64_t folded = fold(static_cast<uint64_t>(*x), static_cast<uint64_t>(*y));
  return a.builder->integer(static_cast<int64_t>(folded), a.type());
}

template <typename Fold>
Value comparison(Op op, Value a, Value b, Fold fold) {
  const auto x = a.known();
  const auto y = b.known();
  if (x && y) return a.builder->boolean(fold(*x, *y));
  return a.builder->add(op, a.type().with(Scalar::Bool), {a, b});
}

Value extract(Value a, int first, int lanes) {
  return a.builder->add(Op::Extract, {a.type().scalar, lanes}, {a}, first);
}

Value shuffled(Value a, Value b, const std::vector<int>& picks) {
  Values operands = {a, b};
  for (const int pick : picks) operands.push_back(a.builder->integer(pick));
  return a.builder->add(Op::Shuffle, {a.type().scalar, static_cast<int>(picks.size())}, operands);
}

// Up to this many, lanes that lie apart are moved one by one, which beats a gather.
constexpr int kFewLanes = 4;

bool is_dense(Type type, const Access& access) {
  return !access.stride || type.lanes == 1 || access.stride->known() == bytes_of(type.scalar);
}

// The stride in elements, if the lanes lie so close that moving all that is between them and
// shuffling it beats a gather.
std::optional<int> short_step(Type type, const Access& access) {
  constexpr int64_t kMost = 4;
  const int64_t size = bytes_of(type.scalar);
  const auto bytes = access.stride.value().known();
  if (!bytes || *bytes % size != 0 || std::abs(*bytes) > kMost * size || !type.is_float() ||
      type.lanes * kMost > kMaxLanes || (type.lanes <= kFewLanes && *bytes != -size)) {
    return std::nullopt;
  }
  return static_cast<int>(*bytes / size);
}

Value lane_offsets(Value stride, int lanes) {
  return stride.builder->add(Op::Iota, {Scalar::I64, lanes}, {}) * splat(stride, lanes);
}

Value lane_pointer(const Access& access, int lane) {
  return offset(access.pointer, access.stride.value() * access.pointer.builder->integer(lane));
}

}  // namespace

Type Value::type() const { return builder->function_.types[id]; }
Value Value::like(double number) const { return builder->constant(type(), number); }

std::optional<int64_t> Value::known() const {
  const auto found = builder->known_.find(id);
  return found == builder->known_.end() ? std::nullopt : std::optional(found->second);
}

Builder::Builder() : current_(&function_.body) {
  function_.body.parameters = {define({Scalar::Pointer}).id};
}

Function Builder::finish() && { return std::move(function_); }

Value Builder::define(Type type) {
  function_.types.push_back(type);
  return {this, static_cast<Id>(function_.types.size() - 1)};
}

Value Builder::constant(Type type, double number) {
  if (!type.is_float()) return integer(static_cast<int64_t>(number), type);
  const double rounded = type.scalar == Scalar::F32 ? static_cast<float>(number) : number;
  return add(Op::Constant, type, {}, std::bit_cast<int64_t>(rounded));
}

Value Builder::integer(int64_t number, Type type) {
  const Value value = add(Op::Constant, type, {}, number);
  if (type == Type{Scalar::I64} || type == Type{Scalar::Bool}) known_[value.id] = number;
  return value;
}

Value Builder::add(Op op, Type type, const Values& operands, int64_t immediate) {
  const Value result = define(type);
  current_->instructions.push_back({op, {result.id}, ids_of(operands), immediate});
  return result;
}

void Builder::add_effect(Op op, const Values& operands, int64_t immediate) {
  current_->instructions.push_back({op, {}, ids_of(operands), immediate});
}

void Builder::require(Value condition, int status) {
  if (condition.known() != 1) add_effect(Op::Require, {condition}, status);
}

Block Builder::block(const Values& parameters, const Branch& contents) {
  Block made{ids_of(parameters)};
  Block* const outer = std::exchange(current_, &made);
  made.results = ids_of(contents());
  current_ = outer;
  return made;
}

Values Builder::add_control(Instruction instruction, const Values& operands) {
  Values results;
  const std::span<const Id> yielded = instruction.blocks[0].results;
  for (const Id id : yielded.subspan(instruction.op == Op::While ? 1 : 0))
    results.push_back(define(function_.types[id]));
  instruction.results = ids_of(results);
  instruction.operands = ids_of(operands);
  current_->instructions.push_back(std::move(instruction));
  return results;
}

Values Builder::choose(Value condition, const Branch& then, const Branch& otherwise) {
  if (const auto known = condition.known()) return *known != 0 ? then() : otherwise();
  return add_control({.op = Op::If, .blocks = {block({}, then), block({}, otherwise)}},
                     {condition});
}

void Builder::when(Value condition, const std::function<void()>& then) {
  const auto contents = [&] {
    then();
    return Values();
  };
  choose(condition, contents, [] { return Values(); });
}

Values Builder::repeat(Value begin, Value end, int64_t step, const Values& carries,
                       const Trip& trip) {
  const auto first = begin.known();
  const auto last = end.known();
  if (first && last && *last - *first <= step)
    return *first < *last ? trip(begin, carries) : carries;
  Values parameters = {define({})};
  for (const Value& carry : carries) parameters.push_back(define(carry.type()));
  const auto contents = [&] {
    return trip(parameters[0], {parameters.begin() + 1, parameters.end()});
  };
  Values operands = carries;
  operands.insert(operands.begin(), {begin, end});
  return add_control({.op = Op::For, .immediate = step, .blocks = {block(parameters, contents)}},
                     operands);
}

void Builder::repeat(Value end, const std::function<void(Value)>& trip) {
  repeat(integer(0), end, 1, {}, [&](Value index, const Values&) {
    trip(index);
    return Values();
  });
}

Values Builder::repeat_while(Value go, const Values& carries,
                             const std::function<Values(const Values&)>& trip) {
  Values parameters;
  for (const Value& carry : carries) parameters.push_back(define(carry.type()));
  Values operands = carries;
  operands.insert(operands.begin(), go);
  return add_control(
      {.op = Op::While, .blocks = {block(parameters, [&] { return trip(parameters); })}}, operands);
}

Value apply(Op op, const Values& operands) {
  return operands[0].builder->add(op, operands[0].type(), operands);
}

Value operator-(Value a) { return a.type().is_float() ? apply(Op::Neg, {a}) : a.like(0) - a; }

Value operator+(Value a, Value b) {
  if (a.known() == 0 || b.known() == 0) return a.known() == 0 ? b : a;
  return binary(Op::Add, a, b, std::plus<>());
}

Value operator-(Value a, Value b) {
  return b.known() == 0 ? a : binary(Op::Sub, a, b, std::minus<>());
}

Value operator*(Value a, Value b) {
  if (a.known() == 1 || b.known() == 0) return b;
  if (b.known() == 1 || a.known() == 0) return a;
  return binary(Op::Mul, a, b, std::multiplies<>());
}

Value operator/(Value a, Value b) { return b.known() == 1 ? a : apply(Op::Div, {a, b}); }

Value operator&(Value a, Value b) {
  if (a.type() == Type{Scalar::Bool} && (a.known() || b.known())) {
    return a.known() == 1 || b.known() == 0 ? b : a;
  }
  return binary(Op::And, a, b, std::bit_and<>());
}

Value operator|(Value a, Value b) {
  if (a.type() == Type{Scalar::Bool} && (a.known() || b.known())) {
    return a.known() == 0 || b.known() == 1 ? b : a;
  }
  return binary(Op::Or, a, b, std::bit_or<>());
}

Value operator^(Value a, Value b) { return binary(Op::Xor, a, b, std::bit_xor<>()); }
Value operator!(Value a) { return a ^ a.like(1); }
Value operator<<(Value a, int bits) { return apply(Op::ShiftLeft, {a, a.like(bits)}); }
Value operator>>(Value a, int bits) { return apply(Op::ShiftRight, {a, a.like(bits)}); }
Value operator<(Value a, Value b) { return comparison(Op::Less, a, b, std::less<>()); }
Value operator<=(Value a, Value b) { return comparison(Op::LessEqual, a, b, std::less_equal<>()); }
Value equal(Value a, Value b) { return comparison(Op::Equal, a, b, std::equal_to<>()); }
Value not_equal(Value a, Value b) { return comparison(Op::NotEqual, a, b, std::not_equal_to<>()); }

Value select(Value mask, Value a, Value b) {
  if (const auto known = mask.known()) return *known != 0 ? a : b;
  return a.builder->add(Op::Select, a.type(), {mask, a, b});
}

Value convert(Value a, Scalar scalar) {
  if (a.type().scalar == scalar) return a;
  if (scalar == Scalar::Bool) return not_equal(a, a.like(0));
  return a.builder->add(Op::Convert, a.type().with(scalar), {a});
}

Value bitcast(Value a, Scalar scalar) {
  return a.builder->add(Op::Bitcast, a.type().with(scalar), {a});
}

Value splat(Value a, int lanes) {
  const Type type{a.type().scalar, lanes};
  if (a.type() == type) return a;
  if (const auto known = a.known()) return a.builder->integer(*known, type);
  return a.builder->add(Op::Splat, type, {a});
}

Value any(Value mask) {
  return mask.type().lanes == 1 ? mask : mask.builder->add(Op::Any, {Scalar::Bool}, {mask});
}

Value assemble(Builder& builder, Scalar scalar, const std::vector<std::optional<Lane>>& lanes) {
  const int count = static_cast<int>(lanes.size());
  std::vector<int> in_order(count);
  std::iota(in_order.begin(), in_order.end(), 0);
  std::optional<Value> whole;
  std::vector<bool> is_done(count);
  for (int first = 0; first < count; ++first) {
    const std::optional<Lane>& lane = lanes[first];
    if (!lane || is_done[first]) continue;
    const Value source = lane->of;
    if (count == 1) return source.type().lanes == 1 ? source : extract(source, lane->number, 1);
    std::vector<int> picks = in_order;  // That put the source's lanes in their places.
    std::vector<int> blend = in_order;  // That take those, and the others from `whole`.
    for (int i = 0; i < count; ++i) {
      const std::optional<Lane>& other = lanes[i];
      const bool is_from_it = other && other->of.id == source.id;
      // A short source is widened by repeating all of it. Given one lane many times, LLVM 22 for
      // AVX-512 may copy another over the lanes that matter.
      picks[i] = is_from_it ? other->number : i % source.type().lanes;
      blend[i] += is_from_it ? count : 0;
      is_done[i] = is_done[i] || is_from_it;
    }
    const Value placed = source.type().lanes == 1 ? splat(source, count)
                         : picks == in_order && source.type().lanes == count
                             ? source
                             : shuffled(source, source, picks);
    whole = whole ? shuffled(*whole, placed, blend) : placed;
  }
  return whole ? *whole : builder.constant({scalar, count}, 0);
}

Value reduce(Value a, const std::function<Value(Value, Value)>& combine) {
  const int lanes = a.type().lanes;
  if (lanes == 1) return a;
  const int half = lanes / 2;
  const Value even = reduce(combine(extract(a, 0, half), extract(a, half, half)), combine);
  return lanes % 2 == 0 ? even : combine(even, extract(a, lanes - 1, 1));
}

Value offset(Value pointer, Value bytes) {
  return bytes.known() == 0 ? pointer : apply(Op::Offset, {pointer, bytes});
}

Value offset(Value pointer, int64_t bytes) {
  return bytes == 0 ? pointer : offset(pointer, pointer.builder->integer(bytes));
}

Value load(Type type, const Access& access, std::optional<Value> otherwise) {
  Builder& builder = *access.pointer.builder;
  const auto scalar_at = [&](Value pointer) {
    return builder.add(Op::Load, {type.scalar}, {pointer});
  };
  if (!access.mask && is_dense(type, access)) return builder.add(Op::Load, type, {access.pointer});
  if (!access.mask && access.stride.value().known() == 0) {
    return splat(scalar_at(access.pointer), type.lanes);
  }
  if (const auto step = access.mask ? std::nullopt : short_step(type, access)) {
    const int span = (type.lanes - 1) * std::abs(*step) + 1;
    const Value start = *step < 0 ? lane_pointer(access, type.lanes - 1) : access.pointer;
    const Value all = builder.add(Op::Load, {type.scalar, span}, {start});
    std::vector<int> picks(type.lanes);
    for (int i = 0; i < type.lanes; ++i) picks[i] = (*step < 0 ? span - 1 : 0) + i * *step;
    return shuffled(all, all, picks);
  }
  Value vector = otherwise ? *otherwise : builder.constant(type, 0);
  if (!access.mask && type.lanes <= kFewLanes) {
    for (int lane = 0; lane < type.lanes; ++lane) {
      vector = builder.add(Op::Insert, type, {vector, scalar_at(lane_pointer(access, lane))}, lane);
    }
    return vector;
  }
  const Value mask = splat(access.mask ? *access.mask : builder.boolean(true), type.lanes);
  if (type.lanes == 1) {
    const auto read = [&] { return Values{scalar_at(access.pointer)}; };
    return builder.choose(mask, read, [&] { return Values{vector}; })[0];
  }
  if (is_dense(type, access)) return builder.add(Op::Load, type, {access.pointer, mask, vector});
  const Value offsets = lane_offsets(access.stride.value(), type.lanes);
  return builder.add(Op::Gather, type, {access.pointer, offsets, mask, vector});
}

void store(const Access& access, Value value) {
  Builder& builder = *value.builder;
  const int lanes = value.type().lanes;
  if (is_dense(value.type(), access)) {
    Values operands = {access.pointer, value};
    if (access.mask) operands.push_back(*access.mask);
    builder.add_effect(Op::Store, operands);
  } else if (!access.mask && lanes <= kFewLanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      builder.add_effect(Op::Store, {lane_pointer(access, lane), extract(value, lane, 1)});
    }
  } else if (const auto step = short_step(value.type(), access); step > 1 && !access.mask) {
    const int span = (lanes - 1) * *step + 1;
    std::vector<int> picks(span);
    std::vector<int> is_own(span);
    for (int i = 0; i < span; ++i) {
      picks[i] = i / *step;
      is_own[i] = i % *step == 0 ? 2 : 0;
    }
    const Type pair{Scalar::Bool, 2};
    const Value mask = shuffled(builder.integer(0, pair), builder.integer(1, pair), is_own);
    builder.add_effect(Op::Store, {access.pointer, shuffled(value, value, picks), mask});
  } else {
    const Value mask = access.mask ? *access.mask : splat(builder.boolean(true), lanes);
    const Value offsets = lane_offsets(access.stride.value(), lanes);
    builder.add_effect(Op::Scatter, {access.pointer, offsets, value, mask});
  }
}

}  // namespace anf::kernels::ir
