// What the kernels of all kinds of work have in common: how a thread finds its elements, and how a
// launch hands over pointers and sizes. Every index has 64 bits.
#pragma once

#include <c10/util/SmallVector.h>

#include "kernels/cuda/module.h"
#include "kernels/ir/builder.h"
#include "kernels/region.h"

namespace anf::kernels::cuda {

inline constexpr int kBlockThreads = 256;

using Words = c10::SmallVector<int64_t, 48>;

inline int64_t blocks_for(int64_t count, int64_t each = kBlockThreads) {
  return (count + each - 1) / each;
}

ir::Scalar scalar_of(Element element);
ir::Value remainder(ir::Value a, ir::Value b);

// A kernel whose last words are the values of some sizes.
struct Routine {
  // The same, for one run's symbols.
  struct Bound {
    // `words` are those that come before the sizes.
    void launch(int64_t blocks, Words words) const;

    std::shared_ptr<const Entry> entry;
    Ints sizes;
  };

  Bound at(SymbolValues values) const { return {entry, anf::evaluate(sizes, values)}; }

  std::shared_ptr<const Entry> entry;
  Shape sizes;
};

// Writes what each thread of a routine does.
class Writer {
 public:
  // `given` counts the words that come before the sizes.
  explicit Writer(int given) : given_(given) {}

  ir::Value word(int position, ir::Scalar scalar);
  // A size that has symbols is an argument, so one kernel serves all of its values.
  ir::Value value_of(const Size& size);
  ir::Value thread() { return builder.add(ir::Op::ThreadIndex, {}, {}); }
  ir::Value block() { return builder.add(ir::Op::BlockIndex, {}, {}); }

  // Gives each of the first `count` threads of the launch its number.
  void for_each(const Size& count, const std::function<void(ir::Value)>& body);
  // Of a position in row-major order.
  ir::Values coordinates(ir::Value position, std::span<const Size> sizes);
  // The strides are in elements. Any past the last coordinate are ignored.
  ir::Value address(ir::Value data, ir::Scalar scalar, const ir::Values& coordinates,
                    const Shape& strides);

  Routine finish(Module& module, c10::Device device) &&;

  ir::Builder builder;

 private:
  int given_;
  Shape sizes_;
};

}  // namespace anf::kernels::cuda
