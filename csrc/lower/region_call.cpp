// Element-wise calls and sums, as regions.
#include <algorithm>

#include "lower/devices.h"
#include "lower/symbolic_region.h"
#include "ops/elementwise.h"
#include "ops/infer.h"
#include "ops/shapes.h"

namespace anf::vm {
namespace {

using kernels::Element;

bool is_half(DType dtype) { return dtype == DType::Half || dtype == DType::BFloat16; }

std::optional<Element> element_of(DType dtype) {
  if (is_half(dtype)) return dtype == DType::Half ? Element::F16 : Element::BF16;
  if (dtype == DType::Float) return Element::F32;
  if (dtype == DType::Double) return Element::F64;
  return dtype == DType::Bool ? std::optional(Element::Bool) : std::nullopt;
}

bool is_reshape(const Node* call) { return call->calls(Family::Reshape); }
bool is_sum(const Node* call) { return call->calls(Family::Sum) || call->calls(Family::Mean); }

Size summed_count(const Shape& sizes, const std::vector<bool>& dims) {
  Size count = 1;
  for (size_t d = 0; d < sizes.size(); ++d) count = dims[d] ? count * sizes[d] : count;
  return count;
}

// Whether a sum or a reshape is surely valid, and needs no number that only a run has.
bool is_decided(const Node* call, Types operands) {
  if (is_sum(call)) {
    const auto dims = summed_dims(*call->primitive(), operands);
    return dims && (call->calls(Family::Sum) ||
                    summed_count(operands[0].tensor()->sizes, *dims).constant());
  }
  const auto views = infer_views(*call->primitive(), operands);
  const TensorType& result = *call->type.tensor();
  return views && operands[1].value() && result.is_contiguous() &&
         views->front().type.sizes == result.sizes &&
         are_same(result.numel(), operands[0].tensor()->numel());
}

bool is_readable(const Type& type) {
  if (const TensorType* tensor = type.tensor()) {
    return is_addressable(type) && element_of(tensor->dtype) &&
           !(tensor->device.is_cpu() && is_half(tensor->dtype));
  }
  if (type.maybe_zero() || type.is(Kind::Complex)) return false;
  return type.is_number() || type.value();
}

class RegionBuilder {
 public:
  RegionBuilder(const Space& space, const Locations& locations)
      : locations_(locations), device_(space.device), shape_(space.shape) {}

  void add(const Node* call) {
    const auto operand = [&](size_t i) { return step_of(call->operand(i)); };
    values_[call] = find_formula(*call->primitive())->emit(steps_, call, operand);
  }

  void store(const Node* call) {
    const TensorType& type = *call->type.tensor();
    kernels::Output output{values_.at(call), {element_of(type.dtype).value()}};
    Shape strides = is_reshape(call) ? contiguous_strides(shape_) : type.strides.value();
    if (const auto dims = summed_dims(*call->primitive(), types_of(call->operands()))) {
      Shape kept = shape_;
      for (size_t d = 0; d < kept.size(); ++d) kept[d] = (*dims)[d] ? 1 : kept[d];
      strides = contiguous_strides(kept);
      for (size_t d = 0; d < kept.size(); ++d) strides[d] = (*dims)[d] ? 0 : strides[d];
      if (call->calls(Family::Mean)) {
        output.scale = 1 / static_cast<double>(summed_count(shape_, *dims).constant().value());
      }
    }
    region_.outputs.push_back(std::move(output));
    output_strides_.push_back(std::move(strides));
    outputs_.push_back({call, &type, !is_sum(call) && !is_reshape(call)});
  }

  KernelCall finish(Element compute) {
    region_.compute = compute;
    region_.steps = std::move(steps_.list);
    // The kernel must hold back what it writes over an input, which a small result doesn't repay.
    constexpr int64_t kSmall = 256;
    region_.may_overwrite = product_of(shape_).hint() > kSmall;
    for (KernelCall::Input& input : inputs_) {
      const auto same_memory = [&](const KernelCall::Input& other) {
        return locations_.of(other.node).base == locations_.of(input.node).base;
      };
      // On a device, another stream may still be reading what only we hold.
      input.can_overwrite = region_.may_overwrite && device_.is_cpu() &&
                            input.node->type.tensor() &&
                            input.node->type.tensor()->sizes == shape_ &&
                            std::ranges::count_if(inputs_, same_memory) == 1;
    }
    KernelCall work{{}, std::move(inputs_), std::move(outputs_)};
    RegionGeometry geometry{shape_, std::move(input_strides_)};
    std::ranges::move(output_strides_, std::back_inserter(geometry.strides));
    make_region_kernel(std::move(region_), std::move(geometry), device_, work);
    return work;
  }

 private:
  int step_of(Node* node) {
    if (const auto found = values_.find(node); found != values_.end()) return found->second;
    if (const auto number = known_value(node)) {
      return steps_.add({Math::Constant, {}, *number});
    }
    kernels::Access access{.element = Element::F64, .is_on_host = true};
    Shape& strides = input_strides_.emplace_back(shape_.size());
    if (const TensorType* type = node->type.tensor()) {
      access.element = element_of(type->dtype).value();
      access.is_on_host = type->device != device_;
      const size_t added = shape_.size() - type->sizes.size();
      for (size_t d = 0; d < type->sizes.size(); ++d) {
        if (type->sizes[d] != 1) strides[added + d] = type->strides.value()[d];
      }
    }
    region_.inputs.push_back(std::move(access));
    inputs_.push_back({node});
    return values_[node] = steps_.add({Math::Load, {static_cast<int>(inputs_.size()) - 1}});
  }

  // Of a number, or of every element of a filled tensor.
  std::optional<double> known_value(Node* node) const {
    const Node* base = locations_.of(node).base;
    const bool is_filled = base->calls("full") && !base->type.maybe_zero();
    const Value* value = (is_filled ? base->operand(1) : node)->type.constant();
    const auto number = value ? value->number() : std::nullopt;
    if (!number || !is_filled) return number;
    const DType dtype = base->type.tensor()->dtype;
    if (dtype == DType::Bool) return *number != 0;
    if (is_half(dtype)) return std::nullopt;
    return dtype == DType::Float ? static_cast<float>(*number) : *number;
  }

  const Locations& locations_;
  Device device_;
  Shape shape_;
  std::vector<Shape> input_strides_, output_strides_;
  kernels::Region region_;  // Without its sizes and strides.
  Steps steps_;
  std::vector<KernelCall::Input> inputs_;
  std::vector<KernelCall::Output> outputs_;
  std::unordered_map<const Node*, int> values_;
};

}  // namespace

std::optional<Space> region_space(const Node* call) {
  const Formula* formula = call->primitive() ? find_formula(*call->primitive()) : nullptr;
  if (!formula || !is_readable(call->type) || !call->type.tensor()) return std::nullopt;
  const TensorType& result = *call->type.tensor();
  const std::vector<Type> operands = types_of(call->operands());
  if (!result.is_dense() || !std::ranges::all_of(operands, is_readable)) return std::nullopt;

  const bool gives_bool = result.dtype == DType::Bool;
  const std::optional<DType> dtype = gives_bool ? promoted_dtype(operands) : result.dtype;
  Space space{result.sizes, dtype ? element_of(*dtype) : std::nullopt, true, result.device};
  if (gives_bool && !formula->gives_bool) return std::nullopt;
  if (formula->reads_count && !result.numel().constant()) return std::nullopt;
  if (call->calls(Family::Fill) && !has_valid_sizes(*call->primitive(), operands)) return {};
  // Eager rounds each half that it computes, and a region rounds only what it stores. So the one
  // call that may give a half is a cast, and it ends its region.
  if (dtype && is_half(*dtype)) {
    if (!call->calls("_to_copy")) return std::nullopt;
    space.compute = Element::F32;
    space.is_elementwise = false;
  }

  if (is_sum(call) || is_reshape(call)) {
    if (!is_decided(call, operands)) return std::nullopt;
    space.shape = operands[0].tensor()->sizes;
    space.is_elementwise = false;
  }
  // A result that was only declared may not fit the operands, and then ATen must raise.
  for (const Type& operand : operands) {
    const TensorType* tensor = operand.tensor();
    if (!tensor) continue;
    if (!surely_broadcasts(tensor->sizes, space.shape)) return std::nullopt;
    const bool is_host_number = tensor->device.is_cpu() && tensor->rank() == 0;
    if (tensor->device != space.device && !is_host_number) return std::nullopt;
  }
  return space;
}

KernelCall region_call(NodeSpan members, const Nodes& outputs, Element compute,
                       const Locations& locations) {
  RegionBuilder builder(region_space(members[0]).value(), locations);
  for (const Node* call : members) builder.add(call);
  for (const Node* call : outputs) builder.store(call);
  return builder.finish(compute);
}

}  // namespace anf::vm
