#include "kernels/cpu/walk.h"

#include <array>
#include <cstring>

namespace anf::kernels::cpu {

Walk::Walk(Numbers sizes, Numbers to, Numbers from) {
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 1) continue;
    Axis axis{sizes[d], to[d], from[d]};
    if (!axes_.empty() && axes_.back().to == axis.to * axis.size &&
        axes_.back().from == axis.from * axis.size) {
      axis.size *= axes_.pop_back_val().size;
    }
    axes_.push_back(axis);
  }
  while (axes_.size() < 2) axes_.insert(axes_.begin(), {1, 1, 1});
}

template <class T, class Run>
void Walk::each_run(const Axis* axis, T* to, const T* from, Run run) const {
  const Axis inner = axes_.back();
  const bool is_last = axis + 1 == &axes_.back();
  for (int64_t i = 0; i < axis->size; ++i, to += axis->to, from += axis->from) {
    is_last ? run(inner, to, from) : each_run(axis + 1, to, from, run);
  }
}

template <class T>
void Walk::copy_as(void* to, const void* from) const {
  each_run(axes_.data(), static_cast<T*>(to), static_cast<const T*>(from),
           [](Axis axis, T* a, const T* b) {
             if (axis.to == 1 && axis.from == 1 && axis.size > 4) {
               std::memcpy(a, b, axis.size * sizeof(T));
               return;
             }
             for (int64_t i = 0; i < axis.size; ++i) {
               std::memcpy(a + i * axis.to, b + i * axis.from, sizeof(T));
             }
           });
}

template <class T>
void Walk::add_as(void* to, const void* from) const {
  each_run(axes_.data(), static_cast<T*>(to), static_cast<const T*>(from),
           [](Axis axis, T* a, const T* b) {
             if (axis.to == 1 && axis.from == 1) {
#pragma omp simd
               for (int64_t i = 0; i < axis.size; ++i) a[i] += b[i];
               return;
             }
             for (int64_t i = 0; i < axis.size; ++i) a[i * axis.to] += b[i * axis.from];
           });
}

void Walk::copy(void* to, const void* from, int64_t element_bytes) const {
  switch (element_bytes) {
    case 1:
      return copy_as<uint8_t>(to, from);
    case 2:
      return copy_as<uint16_t>(to, from);
    case 4:
      return copy_as<uint32_t>(to, from);
    case 8:
      return copy_as<uint64_t>(to, from);
    default:
      return copy_as<std::array<uint64_t, 2>>(to, from);
  }
}

void Walk::add(void* to, const void* from, Element element) const {
  element == Element::F32 ? add_as<float>(to, from) : add_as<double>(to, from);
}

}  // namespace anf::kernels::cpu
