// What the planner of a region hands to the routines that run it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace anf::kernels::cpu {

// A byte offset from one of the base pointers, which move from tile to tile.
struct Address {
  int32_t base = 0;
  int32_t offset = 0;
};

// At most two vectors of stored elements, which hold all the lanes of one vector of a tile.
struct Window {
  int32_t start = 0, length = 0;
  int32_t choice = 0;  // Where in Layout::choices each lane's place in the window is listed
};

// Where the elements of a dense tile lie in strided memory: runs of `length`, one for each start.
struct Layout {
  int64_t length = 1, stride = 0;
  std::vector<int64_t> starts;
  bool transposed = false;  // Each run starts one element after the one before.
  double scale = 1;         // Multiplies what is scattered.
  std::vector<Window> windows;
  std::vector<int32_t> choices;  // In words of 4 bytes, so a double takes two.
};

struct Instruction;
using Routine = void (*)(const Instruction&, char* const* bases);

struct Instruction {
  Routine routine = nullptr;
  Address out;
  std::array<Address, 3> in{};
  int64_t count = 0;               // Elements written. For arithmetic, a whole number of vectors.
  const Layout* layout = nullptr;  // For a gather or a scatter.
  int32_t summed = 1, inner = 1;   // A fold sums [count / inner, summed, inner] over its middle.
};

template <class T>
T* locate(Address address, char* const* bases) {
  return reinterpret_cast<T*>(bases[address.base] + address.offset);
}

}  // namespace anf::kernels::cpu
