#include "kernels/cuda/writer.h"

#include <algorithm>
#include <array>

namespace anf::kernels::cuda {

ir::Scalar scalar_of(Element element) {
  using enum ir::Scalar;
  return std::array{F32, F64, Bool, F16, BF16}[static_cast<size_t>(element)];
}

ir::Value remainder(ir::Value a, ir::Value b) { return b.known() == 1 ? a.like(0) : a - a / b * b; }

void Routine::Bound::launch(int64_t blocks, Words words) const {
  words.append(sizes.begin(), sizes.end());
  entry->launch(blocks, kBlockThreads, {words.data(), words.size()});
}

ir::Value Writer::word(int position, ir::Scalar scalar) {
  return ir::load({scalar}, {ir::offset(builder.arguments(), int64_t{8} * position)});
}

ir::Value Writer::value_of(const Size& size) {
  if (const auto known = size.constant()) return builder.integer(*known);
  if (size.is_unknown()) throw Unavailable("a size is too long an expression");
  auto found = std::ranges::find(sizes_, size);
  if (found == sizes_.end()) found = sizes_.insert(found, size);
  return word(given_ + static_cast<int>(found - sizes_.begin()), ir::Scalar::I64);
}

void Writer::for_each(const Size& count, const std::function<void(ir::Value)>& body) {
  const ir::Value position = block() * builder.integer(kBlockThreads) + thread();
  builder.when(position < value_of(count), [&] { body(position); });
}

ir::Values Writer::coordinates(ir::Value position, std::span<const Size> sizes) {
  ir::Values found(sizes.size());
  for (size_t d = sizes.size(); d-- > 1;) {
    const ir::Value size = value_of(sizes[d]);
    const ir::Value outer = position / size;
    found[d] = position - outer * size;
    position = outer;
  }
  if (!found.empty()) found[0] = position;
  return found;
}

ir::Value Writer::address(ir::Value data, ir::Scalar scalar, const ir::Values& coordinates,
                          const Shape& strides) {
  for (size_t d = 0; d < coordinates.size(); ++d)
    data = ir::offset(data, coordinates[d] * value_of(strides[d] * bytes_of(scalar)));
  return data;
}

Routine Writer::finish(Module& module, c10::Device device) && {
  const int words = given_ + static_cast<int>(sizes_.size());
  return {module.add(std::move(builder).finish(), words, device), std::move(sizes_)};
}

}  // namespace anf::kernels::cuda
