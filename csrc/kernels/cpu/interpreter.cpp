#include "kernels/cpu/interpreter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>

#include "kernels/cpu/routines.h"

namespace anf::kernels::cpu {
namespace {

using ir::Op;
using ir::Scalar;

// Calls `visit` with a value of the C++ type that holds such a lane.
template <class Visit>
void with_lane(Scalar scalar, Visit visit) {
  if (scalar == Scalar::F32) return visit(float{});
  if (scalar == Scalar::F64) return visit(double{});
  if (scalar == Scalar::I32) return visit(int32_t{});
  return scalar == Scalar::Bool ? visit(uint8_t{}) : visit(int64_t{});
}

class Interpreter {
 public:
  explicit Interpreter(const ir::Function& function) : types_(function.types) {
    size_t words = 0;
    for (const ir::Type& type : types_) words += static_cast<size_t>(type.lanes);
    memory_ = std::make_unique_for_overwrite<int64_t[]>(words);
    int64_t* next = memory_.get();
    for (const ir::Type& type : types_) places_.push_back(std::exchange(next, next + type.lanes));
  }

  int run(const ir::Block& body, void* const* arguments) {
    std::memcpy(places_[body.parameters[0]], static_cast<const void*>(&arguments),
                sizeof arguments);
    return run(body);
  }

 private:
  using Ids = std::vector<ir::Id>;

  template <class T>
  T* lanes(ir::Id id) const {
    return static_cast<T*>(places_[id]);
  }
  int64_t& number(ir::Id id) const { return *lanes<int64_t>(id); }
  char* pointer(ir::Id id) const { return std::bit_cast<char*>(number(id)); }
  bool is_true(ir::Id id) const { return *lanes<uint8_t>(id) != 0; }
  size_t bytes(ir::Id id) const { return types_[id].lanes * bytes_of(types_[id].scalar); }

  // All are read before any is written, since carries may trade places.
  void assign(std::span<const ir::Id> to, std::span<const ir::Id> from) {
    held_.clear();
    for (const ir::Id id : from)
      held_.insert(held_.end(), lanes<char>(id), lanes<char>(id) + bytes(id));
    const char* next = held_.data();
    for (const ir::Id id : to)
      std::memcpy(places_[id], std::exchange(next, next + bytes(id)), bytes(id));
  }

  int run(const ir::Block& block) {
    for (const ir::Instruction& instruction : block.instructions) {
      const Ids& x = instruction.operands;
      if (instruction.op == Op::Require) {
        if (!is_true(x[0])) return static_cast<int>(instruction.immediate);
      } else if (instruction.op == Op::If) {
        const ir::Block& chosen = instruction.blocks[is_true(x[0]) ? 0 : 1];
        if (const int status = run(chosen)) return status;
        assign(instruction.results, chosen.results);
      } else if (instruction.op == Op::For) {
        if (const int status = repeat(instruction)) return status;
      } else if (instruction.op == Op::While) {
        if (const int status = repeat_while(instruction)) return status;
      } else if (instruction.op != Op::Prefetch) {
        const ir::Id typed = instruction.results.empty() ? x[instruction.op == Op::Store ? 1 : 2]
                                                         : instruction.results[0];
        with_lane(types_[typed].scalar, [&]<class T>(T) { execute<T>(instruction, typed); });
      }
    }
    return 0;
  }

  int repeat(const ir::Instruction& loop) {
    const ir::Block& body = loop.blocks[0];
    const auto carries = std::span(body.parameters).subspan(1);
    assign(carries, std::span(loop.operands).subspan(2));
    for (int64_t i = number(loop.operands[0]); i < number(loop.operands[1]); i += loop.immediate) {
      number(body.parameters[0]) = i;
      if (const int status = run(body)) return status;
      assign(carries, body.results);
    }
    assign(loop.results, carries);
    return 0;
  }

  int repeat_while(const ir::Instruction& loop) {
    const ir::Block& body = loop.blocks[0];
    std::span<const ir::Id> next = loop.operands;
    for (; is_true(next[0]); next = body.results) {
      assign(body.parameters, next.subspan(1));
      if (const int status = run(body)) return status;
    }
    assign(loop.results, next.subspan(1));
    return 0;
  }

  // `typed` is the result, or the value that is stored. Its lanes are Ts.
  template <class T>
  void execute(const ir::Instruction& instruction, ir::Id typed) {
    const Ids& x = instruction.operands;
    const int count = types_[typed].lanes;
    T* const y = lanes<T>(typed);
    const int64_t immediate = instruction.immediate;
    switch (instruction.op) {
      case Op::Constant:
        std::fill_n(y, count,
                    std::is_floating_point_v<T> ? static_cast<T>(std::bit_cast<double>(immediate))
                                                : static_cast<T>(immediate));
        return;
      case Op::Iota:
        for (int i = 0; i < count; ++i) y[i] = static_cast<T>(i);
        return;
      case Op::Less:
      case Op::LessEqual:
      case Op::Equal:
      case Op::NotEqual:
        return with_lane(types_[x[0]].scalar,
                         [&]<class From>(From) { compare<From>(instruction); });
      case Op::Select: {
        const ptrdiff_t step = types_[x[0]].lanes > 1 ? 1 : 0;
        for (int i = 0; i < count; ++i) y[i] = lanes<T>(x[2 - lanes<uint8_t>(x[0])[i * step]])[i];
        return;
      }
      case Op::Convert:
        return with_lane(types_[x[0]].scalar, [&]<class From>(From) {
          for (int i = 0; i < count; ++i) y[i] = static_cast<T>(lanes<From>(x[0])[i]);
        });
      case Op::Bitcast:
      case Op::Extract:
        std::memcpy(y, lanes<T>(x[0]) + immediate, bytes(typed));
        return;
      case Op::Splat:
        std::fill_n(y, count, *lanes<T>(x[0]));
        return;
      case Op::Insert:
        std::copy_n(lanes<T>(x[0]), count, y);
        y[immediate] = *lanes<T>(x[1]);
        return;
      case Op::Shuffle:
        for (int i = 0; i < count; ++i) {
          const std::ldiv_t from = std::ldiv(number(x[2 + i]), types_[x[0]].lanes);
          y[i] = lanes<T>(x[from.quot])[from.rem];
        }
        return;
      case Op::Any:
        *y = std::memchr(places_[x[0]], 1, bytes(x[0])) ? 1 : 0;
        return;
      case Op::Offset:
        *lanes<uint64_t>(typed) = *lanes<uint64_t>(x[0]) + *lanes<uint64_t>(x[1]);
        return;
      case Op::Load:
      case Op::Gather:
      case Op::Store:
      case Op::Scatter:
        return move(instruction, y, count);
      case Op::Call:
        *y = static_cast<T>(
            std::bit_cast<int (*)(void*, void*)>(number(x[0]))(pointer(x[1]), pointer(x[2])));
        return;
      default:
        return calculate(instruction, y, count);
    }
  }

  template <class T>
  void move(const ir::Instruction& access, T* values, int count) {
    const Ids& x = access.operands;
    const bool reads = !access.results.empty();
    const bool is_masked = x.size() > 2;
    const bool is_spread = access.op == Op::Gather || access.op == Op::Scatter;
    const auto copy = [&](T* held, char* stored, size_t size) {
      reads ? std::memcpy(held, stored, size) : std::memcpy(stored, held, size);
    };
    if (!is_masked) copy(values, pointer(x[0]), count * sizeof(T));
    for (int i = 0; is_masked && i < count; ++i) {
      if (lanes<uint8_t>(x[x.size() - (reads ? 2 : 1)])[i] != 0) {
        const int64_t distance = is_spread ? lanes<int64_t>(x[1])[i] : i * int64_t{sizeof(T)};
        copy(values + i, pointer(x[0]) + distance, sizeof(T));
      } else if (reads) {
        values[i] = lanes<T>(x.back())[i];
      }
    }
    // In memory, any byte but 0 is true.
    for (int i = 0; sizeof(T) == 1 && reads && i < count; ++i) values[i] = values[i] != 0 ? 1 : 0;
  }

  template <class From, class To, class Operation>
  void map(const ir::Instruction& instruction, To* y, int count, Operation operation) {
    const From* a = lanes<From>(instruction.operands.front());
    const From* b = lanes<From>(instruction.operands.back());
#pragma omp simd
    for (int i = 0; i < count; ++i) y[i] = static_cast<To>(operation(a[i], b[i]));
  }

  template <class T>
  void compare(const ir::Instruction& test) {
    const auto by = [&](auto operation) {
      map<T>(test, lanes<uint8_t>(test.results[0]), types_[test.results[0]].lanes, operation);
    };
    if (test.op == Op::Less) return by(std::less<T>());
    if (test.op == Op::LessEqual) return by(std::less_equal<T>());
    return test.op == Op::Equal ? by(std::equal_to<T>()) : by(std::not_equal_to<T>());
  }

  template <std::floating_point T>
  void calculate(const ir::Instruction& instruction, T* y, int count) {
    const Ids& x = instruction.operands;
    const ir::Type type = types_[x[0]];
    const auto by = [&](auto operation) { map<T>(instruction, y, count, operation); };
    switch (instruction.op) {
      case Op::Neg:
        return by([](T a, T) { return -a; });
      case Op::Abs:
        return by([](T a, T) { return std::abs(a); });
      case Op::Sqrt:
        return by([](T a, T) { return std::sqrt(a); });
      case Op::Floor:
        return by([](T a, T) { return std::floor(a); });
      case Op::Ceil:
        return by([](T a, T) { return std::ceil(a); });
      case Op::Add:
        return by(std::plus<T>());
      case Op::Sub:
        return by(std::minus<T>());
      case Op::Mul:
        return by(std::multiplies<T>());
      case Op::Div:
        return by(std::divides<T>());
      case Op::Fma:
        return routines().multiply_add(type, y, places_[x[0]], places_[x[1]], places_[x[2]]);
      default: {
        std::array<T, ir::kMaxLanes> first{};
        std::copy_n(lanes<T>(x[0]), count, first.begin());
        const auto math = static_cast<Math>(instruction.immediate);
        routines().library(math, type.scalar)(first.data(), places_[x.back()], count);
        std::copy_n(first.begin(), count, y);
      }
    }
  }

  template <std::integral T>
  void calculate(const ir::Instruction& instruction, T* y, int count) {
    using Wrapping = std::make_unsigned_t<T>;
    const auto by = [&](auto operation) { map<T>(instruction, y, count, operation); };
    switch (instruction.op) {
      case Op::Add:
        return by(std::plus<Wrapping>());
      case Op::Sub:
        return by(std::minus<Wrapping>());
      case Op::Mul:
        return by(std::multiplies<Wrapping>());
      case Op::Div:
        return by(std::divides<T>());
      case Op::And:
        return by(std::bit_and<T>());
      case Op::Or:
        return by(std::bit_or<T>());
      case Op::Xor:
        return by(std::bit_xor<T>());
      case Op::ShiftLeft:
        return by([](T a, T b) { return static_cast<Wrapping>(a) << b; });
      default:
        return by([](T a, T b) { return a >> b; });
    }
  }

  const std::vector<ir::Type>& types_;
  std::unique_ptr<int64_t[]> memory_;
  std::vector<void*> places_;  // Of each value's lanes.
  std::vector<char> held_;
};

}  // namespace

int interpret(const ir::Function& function, void* const* arguments) {
  return Interpreter(function).run(function.body, arguments);
}

}  // namespace anf::kernels::cpu
