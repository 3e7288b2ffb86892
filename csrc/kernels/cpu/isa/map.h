// The loop that applies a function of vectors to a tile.
#pragma once

#include <utility>

#include "kernels/cpu/instruction.h"
#include "kernels/cpu/isa/simd.h"

namespace anf::kernels::cpu::CPU_CAPABILITY {

template <class T, bool uniform>
class Operand {
 public:
  explicit Operand(const T* data) : data_(data) {}
  Vector<T> operator[](int64_t i) const { return load(data_ + i); }

 private:
  const T* data_;
};

// It is read before the loop, so the result may take its slot.
template <class T>
class Operand<T, true> {
 public:
  explicit Operand(const T* data) : value_(load(data)) {}
  Vector<T> operator[](int64_t /*i*/) const { return value_; }

 private:
  Vector<T> value_;
};

template <class F, class T, class... Operands>
void map_operands(T* out, int64_t count, Operands... operands) {
  if (count == kLanes<T>) return store(out, F{}(operands[0]...));  // As in most loops' bodies
  constexpr int kUnroll = 4;
  int64_t i = 0;
  for (; i + kUnroll * kLanes<T> <= count; i += kUnroll * kLanes<T>) {
    Vector<T> results[kUnroll];
    unroll<kUnroll>([&](int u) { results[u] = F{}(operands[i + u * kLanes<T>]...); });
    unroll<kUnroll>([&](int u) { store(out + i + u * kLanes<T>, results[u]); });
  }
#pragma GCC unroll 1
  for (; i < count; i += kLanes<T>) store(out + i, F{}(operands[i]...));
}

template <class T, class F, UniformMask uniform, unsigned... operand>
[[gnu::flatten]] void map(const Instruction& instruction, char* const* bases) {
  map_operands<F>(
      locate<T>(instruction.out, bases), instruction.count,
      Operand<T, (uniform >> operand & 1U) != 0>(locate<T>(instruction.in[operand], bases))...);
}

template <class T, class F>
Routine unary(F /*function*/) {
  return map<T, F, 0, 0>;
}

// No mask has every bit set: a step of uniform operands runs as a tile of one vector.
template <class T, class F>
Routine binary(F /*function*/, UniformMask uniform) {
  constexpr Routine kRoutines[] = {map<T, F, 0, 0, 1>, map<T, F, 1, 0, 1>, map<T, F, 2, 0, 1>};
  return kRoutines[uniform];
}

template <class T, class F>
Routine ternary(F /*function*/, UniformMask uniform) {
  return [&]<UniformMask... mask>(std::integer_sequence<UniformMask, mask...>) {
    constexpr Routine kRoutines[] = {map<T, F, mask, 0, 1, 2>...};
    return kRoutines[uniform];
  }(std::make_integer_sequence<UniformMask, 7>{});
}

}  // namespace anf::kernels::cpu::CPU_CAPABILITY
