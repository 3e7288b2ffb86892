// Turns a block of rows into a plane for each column, and back.
#include <algorithm>

#include "kernels/cpu/isa/shuffles.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

// `lines` runs of `length` elements become `length` runs, of which `kept` elements are stored.
// Knowing that few runs are stored, the compiler leaves most of the exchanges out.
template <class T, int most_length>
[[gnu::flatten]] void turn_square(T* to, int64_t to_stride, const T* from, int64_t from_stride,
                                  int64_t lines, int64_t length, int64_t kept) {
  Vector<T> square[kLanes<T>];
  unroll<kLanes<T>>([&](int i) {
    square[i] = i < lines ? load_first(from + i * from_stride, length) : Vector<T>{};
  });
  transpose<T>(square);
  unroll<std::min<int64_t>(most_length, kLanes<T>)>([&](int i) {
    if (i >= length) return;
    kept == kLanes<T> ? store(to + i * to_stride, square[i])
                      : store_first(to + i * to_stride, square[i], kept);
  });
}

template <class T>
[[gnu::flatten]] void turn_whole_square(T* to, int64_t to_stride, const T* from,
                                        int64_t from_stride) {
  Vector<T> square[kLanes<T>];
  unroll<kLanes<T>>([&](int i) { square[i] = load(from + i * from_stride); });
  transpose<T>(square);
  unroll<kLanes<T>>([&](int i) { store(to + i * to_stride, square[i]); });
}

template <class T>
void rows_to_planes(const Transposition& work, int64_t rows, void* to, const void* from) {
  constexpr int64_t kSide = kLanes<T>;
  for (int64_t row = 0; row < work.height; row += kSide) {
    const int64_t lines = std::clamp<int64_t>(rows - row, 0, kSide);
    for (int64_t column = 0; column < work.width; column += kSide) {
      T* plane = static_cast<T*>(to) + column * work.height + row;
      const T* first = static_cast<const T*>(from) + (lines > 0 ? row * work.stride + column : 0);
      const int64_t length = std::min(kSide, work.width - column);
      if (work.stride == 1 && work.width == 1) {
        store(plane, load_first(first, lines));
      } else if (lines == kSide && length == kSide) {
        turn_whole_square(plane, work.height, first, work.stride);
      } else if (length <= 4) {
        turn_square<T, 4>(plane, work.height, first, work.stride, lines, length, kSide);
      } else {
        turn_square<T, kSide>(plane, work.height, first, work.stride, lines, length, kSide);
      }
    }
  }
}

// The rows are dense, so a ragged end may be stored whole: the next row then writes over the
// excess.
template <class T>
void planes_to_rows(const Transposition& work, int64_t rows, void* to, const void* from) {
  constexpr int64_t kSide = kLanes<T>;
  if (work.width == 1) {
    std::memcpy(to, from, rows * sizeof(T));
    return;
  }
  for (int64_t row = 0; row < rows; row += kSide) {
    const int64_t length = std::min(kSide, rows - row);
    for (int64_t column = (work.width - 1) / kSide * kSide; column >= 0; column -= kSide) {
      T* first = static_cast<T*>(to) + row * work.width + column;
      const T* plane = static_cast<const T*>(from) + column * work.height + row;
      const int64_t lines = std::min(kSide, work.width - column);
      const bool has_room = (row + length - 1) * work.width + column + kSide <= rows * work.width;
      if (lines == kSide && length == kSide) {
        turn_whole_square(first, work.width, plane, work.height);
      } else {
        turn_square<T, kSide>(first, work.width, plane, work.height, lines, length,
                              has_room ? kSide : lines);
      }
    }
  }
}

template <bool to_planes>
void turn_bytes(const Transposition& work, int64_t rows, void* to, const void* from) {
  if (to_planes) std::memset(to, 0, work.width * work.height);
  for (int64_t column = 0; column < work.width; ++column) {
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t in_rows = row * work.stride + column;
      const int64_t in_planes = column * work.height + row;
      static_cast<char*>(to)[to_planes ? in_planes : in_rows] =
          static_cast<const char*>(from)[to_planes ? in_rows : in_planes];
    }
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
TransposeRoutine transpose_routine(int64_t element_bytes, bool to_planes) {
  using namespace CPU_CAPABILITY;  // NOLINT(*-using-namespace)
  if (element_bytes == 1) return to_planes ? turn_bytes<true> : turn_bytes<false>;
  if (element_bytes == 4) return to_planes ? rows_to_planes<float> : planes_to_rows<float>;
  return to_planes ? rows_to_planes<double> : planes_to_rows<double>;
}

template TransposeRoutine transpose_routine<CPU_CAPABILITY::kIsa>(int64_t, bool);

}  // namespace anf::kernels::cpu
