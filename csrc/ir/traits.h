// What passes may assume of an operator without knowing its name. ops/traits.cpp has the table.
#pragma once

#include <cstdint>

namespace anf {

enum class Family : uint8_t {
  Other,
  Elementwise,  // Each element of the result depends on one of each operand, once broadcast.
  Alike,        // The result has the first operand's sizes.
  Fill,         // Every element of the result is one number.
  Range,        // Evenly spaced numbers, from `start` to `end`.
  // Views.
  Rearrange,  // The same dimensions, in another order or with more or fewer of size 1.
  Reshape,    // The same elements in order. Ours copies where the layout requires it.
  Split,      // Several parts, which make up the whole.
  // Reductions, over the dimensions in the argument `dim`, or over all if there is none.
  Sum,
  Mean,
  Largest,
  Smallest,
  Product,  // Of matrices.
  Gather,   // Reads the elements that an index chooses.
  Scatter,  // A copy of the first operand, with part of it changed.
  Concat,   // Puts the tensors of a list side by side.
  Embed,    // Puts the first operand among zeros. The second lists the result's sizes.
};

struct Traits {
  enum class Gives : uint8_t {
    Unstated,  // The host is asked.
    Promoted,  // The operands' common dtype, if that is a real float.
    Bool,
  };

  Family family = Family::Other;
  Gives gives = Gives::Unstated;   // The dtype of an element-wise result.
  const char* in_place = nullptr;  // An operator that does the same in its first operand's memory.
  bool reads_storage = false;      // It sees where its operand lies, and what lies around it.
};

}  // namespace anf
