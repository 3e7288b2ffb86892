// Copies from, and adds to, the rows that indices name.
#include "kernels/cpu/isa/simd.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

// A row of positions in space is too short for a vector, or for a loop.
template <class T, bool adds, int fixed_width>
void pick_rows_of(const Picks& picks, T* to_start, const T* from_start) {
  const int64_t width = fixed_width > 0 ? fixed_width : picks.width;
  const int64_t* indices = picks.indices;
  for (int64_t i = 0, count = picks.count; i < count; ++i) {
    T* to = to_start + (adds ? indices[i] : i) * width;
    const T* from = from_start + (adds ? i : indices[i]) * width;
    int64_t j = 0;
    for (; fixed_width == 0 && j + kLanes<T> <= width; j += kLanes<T>) {
      store(to + j, adds ? load(to + j) + load(from + j) : load(from + j));
    }
    for (; j < width; ++j) to[j] = adds ? to[j] + from[j] : from[j];
  }
}

template <class T, bool adds>
void pick_rows(const Picks& picks, void* to, const void* from) {
  constexpr void (*kByWidth[])(const Picks&, T*, const T*) = {
      pick_rows_of<T, adds, 0>, pick_rows_of<T, adds, 1>, pick_rows_of<T, adds, 2>,
      pick_rows_of<T, adds, 3>};
  kByWidth[picks.width <= 3 ? picks.width : 0](picks, static_cast<T*>(to),
                                               static_cast<const T*>(from));
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
PickRoutine pick_routine(Element element, bool adds) {
  using CPU_CAPABILITY::pick_rows;
  if (element == Element::F32) return adds ? pick_rows<float, true> : pick_rows<float, false>;
  return adds ? pick_rows<double, true> : pick_rows<double, false>;
}

template PickRoutine pick_routine<CPU_CAPABILITY::kIsa>(Element, bool);

}  // namespace anf::kernels::cpu
