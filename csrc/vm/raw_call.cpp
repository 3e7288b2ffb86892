#include "vm/raw_call.h"

#include <c10/core/impl/alloc_cpu.h>

#include <forward_list>

#include "vm/pool.h"

namespace anf::vm {
namespace {

using Place = Buffer::Place;

}  // namespace

Workspace::Workspace(int64_t bytes) {
  if (std::vector<Block>& spare = spare_blocks(); !spare.empty()) {
    block_ = std::move(spare.back());
    spare.pop_back();
  }
  if (block_.bytes < bytes) block_ = {{c10::alloc_cpu(bytes), c10::free_cpu}, bytes};
}

Workspace::~Workspace() { spare_blocks().push_back(std::move(block_)); }

std::vector<Workspace::Block>& Workspace::spare_blocks() {
  thread_local std::vector<Block> blocks;
  return blocks;
}

void run_raw(const Instruction& instruction, IValue* registers, std::byte* workspace) {
  c10::SmallVector<void*, 32> pointers;
  std::forward_list<double> numbers;  // Few kernels have any.
  for (const Buffer& input : instruction.inputs) {
    const void* pointer = nullptr;
    if (input.place == Place::Workspace) {
      pointer = workspace + input.offset;
    } else if (input.place == Place::Tensor) {
      const void* start = registers[input.index].toTensor().const_data_ptr();
      pointer = static_cast<const std::byte*>(start) + input.offset;
    } else if (input.place == Place::Number) {
      pointer = &numbers.emplace_front(registers[input.index].toScalar().toDouble());
    }
    pointers.push_back(const_cast<void*>(pointer));  // NOLINT(*-const-cast): kernels only read it
  }
  for (const Buffer& output : instruction.outputs) {
    if (output.place != Place::Tensor) {
      pointers.push_back(output.place == Place::Workspace ? workspace + output.offset : nullptr);
      continue;
    }
    const at::Tensor* dying =
        output.reusable < 0 ? nullptr : &registers[output.reusable].toTensor();
    // A piece of a larger storage would keep the rest of it alive.
    const bool takes_over =
        dying && is_sole_owner(*dying) && dying->nbytes() == dying->storage().nbytes();
    if (!takes_over) {
      registers[output.index] = allocate(output.type);
    } else if (has_layout(*dying, output.type, true) &&
               !dying->unsafeGetTensorImpl()->autograd_meta()) {
      registers[output.index] = *dying;
    } else {
      registers[output.index] = view_of(*dying, output.type.sizes, output.type.strides.value(), 0);
    }
    pointers.push_back(registers[output.index].toTensor().mutable_data_ptr());
  }
  instruction.kernel->run(pointers.data());
}

void conform(IValue& value, const TensorType& type) {
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined()) return;  // Whatever reads a gradient checks that it is there.
  const bool has_dtype = tensor.scalar_type() == type.dtype && tensor.device() == type.device;
  if (has_dtype && is_plain(tensor) && has_layout(tensor, type)) {
    TORCH_CHECK(tensor.storage().data() != nullptr, "a tensor's memory has been freed");
    return;
  }
  TORCH_CHECK(has_dtype && tensor.sizes() == c10::IntArrayRef(type.sizes),
              "expected a tensor of type ", Type(type).str(), ", but got ", type_of(tensor).str());
  const at::Tensor copy = allocate(type);
  at::Tensor to = copy;
  at::Tensor from = tensor;
  for (int64_t d = 0; d < type.rank(); ++d) {
    if (to.stride(d) != 0) continue;  // A broadcast dimension is stored once.
    to = to.narrow(d, 0, 1);
    from = from.narrow(d, 0, 1);
  }
  to.copy_(from);
  value = copy;
}

}  // namespace anf::vm
