#include "lower/loop/device/thread.h"

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <numeric>

#include "kernels/ir/elementary.h"
#include "kernels/ir/steps.h"
#include "lower/kernel_call.h"
#include "ops/elementwise.h"
#include "ops/infer.h"
#include "ops/primitives.h"
#include "ops/shapes.h"
#include "ops/updates.h"

namespace anf::vm::loop::device {
namespace {

constexpr int64_t kMostHeld = 32;  // Elements of one tensor. A thread has at most 255 registers.

// Some of the elements of a thread's array.
struct Selection {
  static Selection all_of(const Ints& sizes) {
    const auto strides = c10::contiguous_strides(sizes);
    return {sizes, {strides.begin(), strides.end()}};
  }

  // In the array, for each of its own elements in row-major order.
  Ints positions() const {
    Ints found = {offset};
    for (size_t d = 0; d < sizes.size(); ++d) {
      for (const int64_t start : std::exchange(found, {})) {
        for (int64_t i = 0; i < sizes[d]; ++i) found.push_back(start + i * strides[d]);
      }
    }
    return found;
  }

  Selection broadcast_to(const Ints& wanted) const {
    if (!surely_broadcasts(shape_of(sizes), shape_of(wanted))) throw NoCode("sizes that don't fit");
    Selection wide{wanted, Ints(wanted.size() - sizes.size()), offset};
    for (size_t d = 0; d < sizes.size(); ++d)
      wide.strides.push_back(sizes[d] == 1 ? 0 : strides[d]);
    return wide;
  }

  // One for each piece, if the view is a split.
  std::vector<Selection> views(const Primitive& view, NodeSpan options) const {
    std::vector<Type> types = types_of(options);
    types.insert(types.begin(),
                 TensorType{DType::Float, c10::kCPU, shape_of(sizes), shape_of(strides)});
    std::vector<Selection> found;
    for (const View& x : infer_views(view, types).value_or(std::vector<View>(1))) {
      if (x.copies || !x.offset.constant() || !x.type.strides || !x.type.is_static())
        throw NoCode(view.label + " of what a thread holds");
      found.push_back(
          {evaluate(x.type.sizes), evaluate(*x.type.strides), offset + x.offset.hint()});
    }
    return found;
  }

  // `dim, start, end, step`, or `dim, index`.
  Selection part(NodeSpan subscript, bool is_select) const {
    return views(*primitive(is_select ? "select.int" : "slice.Tensor"),
                 subscript.first(is_select ? 2 : kStepOperands))[0];
  }

  ir::Values taken_from(const ir::Values& elements) const {
    ir::Values taken;
    for (const int64_t position : positions()) taken.push_back(elements.at(position));
    return taken;
  }

  Ints sizes, strides;
  int64_t offset = 0;
};

ir::Value or_else(const Presence& present, ir::Value value, ir::Value otherwise) {
  return present ? ir::select(*present, value, otherwise) : value;
}

// What adds nothing to a sum, not even to a zero's sign.
ir::Value as_term(const Presence& present, ir::Value value) {
  return or_else(present, value, value.like(-0.0));
}

}  // namespace

const TensorType& tensor_type(const Node* node) {
  const TensorType* type = node->type.tensor();
  if (!type || !type->has_sizes()) throw NoCode("a value of type " + node->type.str());
  return *type;
}

// find_lanes has made sure that a call keeps its lanes apart. So on the threads' arrays it is the
// same call, and a sum over the lanes leaves each thread with its own term.
class Thread::Call {
 public:
  Call(const Thread& thread, const Node* call, const HeldOf& held_of)
      : thread_(thread), builder_(thread.frame_.builder), call_(call), held_of_(held_of) {}

  Held run() {
    if (call_->calls(Op::Aten) && call_->primitive()->is_view) return view();
    ir::Values elements = computed();
    for (ir::Value& x : elements) x = convert(x, scalar());
    return {.elements = std::move(elements)};
  }

 private:
  Ints sizes_of(const Node* node) const { return thread_.own_sizes(tensor_type(node)); }
  Selection whole() const { return Selection::all_of(sizes_of(call_)); }
  ir::Scalar scalar() const { return scalar_of(tensor_type(call_).dtype); }
  ir::Values zeros() const {
    return {static_cast<size_t>(thread_.count_of(tensor_type(call_))),
            builder_.constant({scalar()}, 0)};
  }

  ir::Values elements_of(const Node* node) const {
    return thread_.elements_of(held_of_(node), tensor_type(node));
  }

  // Of a tensor or a number.
  ir::Values broadcast(const Node* node, const Ints& sizes) const {
    if (node->type.is_number())
      return Selection().broadcast_to(sizes).taken_from({held_of_(node).number.value()});
    return Selection::all_of(sizes_of(node)).broadcast_to(sizes).taken_from(elements_of(node));
  }

  ir::Values computed() {
    if (call_->calls(Op::Accumulate) || call_->calls(Op::Materialize)) return sum_of_gradients();
    if (call_->calls(Op::WriteAt) || call_->calls(Op::AddAt)) return updated();
    if (call_->calls(Family::Embed)) return embedded();
    if (call_->calls(Family::Concat)) return concatenated();
    if (call_->calls("new_zeros") &&
        has_valid_sizes(*call_->primitive(), types_of(call_->operands()))) {
      return zeros();
    }
    if (const auto space = region_space(call_); space && space->is_elementwise)
      return elementwise(*space);
    return reduced();
  }

  ir::Values elementwise(const Space& space) {
    const Ints sizes = sizes_of(call_);
    Steps steps;
    std::vector<ir::Values> inputs;
    const int result = find_formula(*call_->primitive())->emit(steps, call_, [&](size_t i) {
      const Value* constant = call_->operand(i)->type.constant();
      if (constant && constant->number())
        return steps.add({Math::Constant, {}, *constant->number()});
      inputs.push_back(broadcast(call_->operand(i), sizes));
      return steps.add({Math::Load, {static_cast<int>(inputs.size()) - 1}});
    });
    const ir::Type type{space.compute == kernels::Element::F64 ? ir::Scalar::F64 : ir::Scalar::F32};
    ir::Values elements;
    for (int64_t k = 0; k < c10::multiply_integers(sizes); ++k) {
      const auto read = [&](int input) { return inputs[input][k]; };
      elements.push_back(ir::compute_steps(builder_, steps.list, {&result, 1}, type, read)[result]);
    }
    return elements;
  }

  ir::Values sum_of_gradients() {
    require_floats();
    const Presence first = held_of_(call_->operand(0)).present;
    const Presence second = held_of_(call_->operand(1)).present;
    ir::Values sums = broadcast(call_->operand(0), sizes_of(call_));
    const ir::Values others = broadcast(call_->operand(1), sizes_of(call_));
    for (size_t k = 0; k < sums.size(); ++k) {
      const ir::Value a = convert(sums[k], scalar());
      const ir::Value b = convert(others[k], scalar());
      sums[k] = call_->calls(Op::Materialize) ? or_else(first, a, b)
                                              : as_term(first, a) + as_term(second, b);
    }
    return sums;
  }

  ir::Values reduced() {
    const std::vector<Type> types = types_of(call_->operands());
    const auto searched = searched_dims(*call_->primitive(), types);
    const auto dims = searched ? searched : summed_dims(*call_->primitive(), types);
    if (!dims) throw NoCode(call_->primitive()->label);
    require_floats();
    const Ints sizes = sizes_of(call_->operand(0));
    Ints kept = sizes;
    Size count = 1;
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (!(*dims)[d]) continue;
      kept[d] = 1;
      count = count * tensor_type(call_->operand(0)).sizes[d];
    }
    const Math math = !searched                       ? Math::Add
                      : call_->calls(Family::Largest) ? Math::Maximum
                                                      : Math::Minimum;
    ir::Values totals(c10::multiply_integers(kept));
    const Ints targets = Selection::all_of(kept).broadcast_to(sizes).positions();
    for (size_t k = 0; const ir::Value& element : elements_of(call_->operand(0))) {
      ir::Value& total = totals[targets[k++]];
      const ir::Value term = convert(element, scalar());
      total = total.builder ? ir::compute(math, {total, term}) : term;
    }
    for (size_t k = 0; call_->calls(Family::Mean) && k < totals.size(); ++k)
      totals[k] = totals[k] / convert(thread_.frame_.value_of(count), scalar());
    return totals;
  }

  // Changes each element of the part, with that of `values` in the same place.
  template <class Change>
  void change(ir::Values& elements, const Selection& part, const ir::Values& values, Change how) {
    const Ints positions = part.positions();
    if (positions.size() != values.size()) throw NoCode("sizes that don't fit");
    for (size_t k = 0; k < values.size(); ++k) {
      ir::Value& element = elements.at(positions[k]);
      element = how(element, convert(values[k], scalar()));
    }
  }

  void replace(ir::Values& elements, const Selection& part, const ir::Values& values) {
    change(elements, part, values, [](ir::Value, ir::Value value) { return value; });
  }

  ir::Values embedded() {
    ir::Values elements = zeros();
    const Selection part =
        whole().part(call_->operands().subspan(2), call_->calls("select_backward"));
    replace(elements, part, broadcast(call_->operand(0), part.sizes));
    return elements;
  }

  ir::Values concatenated() {
    const Ints sizes = sizes_of(call_);
    const auto dim = wrap_dim(call_->operand(1)->type, std::ssize(sizes));
    if (!dim || !call_->operand(0)->calls(Op::Tuple)) throw NoCode("this cat");
    ir::Values elements = zeros();
    Selection part = whole();
    int64_t length = 0;
    for (const Node* node : call_->operand(0)->operands()) {
      Ints given = sizes_of(node);
      if (call_->calls("stack") && *dim <= std::ssize(given)) given.insert(given.begin() + *dim, 1);
      if (given.size() == sizes.size()) part.sizes[*dim] = given[*dim];
      length += part.sizes[*dim];
      if (given != part.sizes || length > sizes[*dim]) throw NoCode("this cat");
      replace(elements, part, elements_of(node));
      part.offset = length * part.strides[*dim];
    }
    return elements;
  }

  ir::Values updated() {
    require_floats();
    const size_t first = position_of_how(call_->primitive()->op) + 1;
    const auto* how = call_->operand(first - 1)->value.as<std::string>();
    if (how && primitive(*how)->traits.in_place) throw NoCode(*how);
    Selection part = whole();
    NodeSpan path =
        call_->operands().subspan(first + (how ? primitive(*how)->arguments.size() - 1 : 1));
    for (; !path.empty(); path = path.subspan(kStepOperands))
      part = part.part(path, path[3]->type.is(Kind::None));
    const Node* given = call_->operand(first);
    if (!how && sizes_of(given) != part.sizes) throw NoCode("sizes that don't fit");
    const Node* old = call_->operand(0);
    ir::Values elements = old->type.is(Kind::Zero) ? zeros() : elements_of(old);
    if (call_->calls(Op::WriteAt)) {
      replace(elements, part, broadcast(given, part.sizes));
      return elements;
    }
    for (ir::Value& x : elements) x = or_else(held_of_(old).present, x, x.like(0));
    const Presence present = held_of_(given).present;
    change(elements, part, broadcast(given, part.sizes),
           [&](ir::Value sum, ir::Value term) { return sum + as_term(present, term); });
    return elements;
  }

  // A view of memory stays one, since the whole may be far more than a thread could hold.
  Held view() {
    const Held base = held_of_(call_->operand(0));
    std::vector<Held> pieces = base.memory ? views_of(*base.memory) : std::vector<Held>();
    const bool is_split = call_->calls(Family::Split);
    const std::vector<Type> types =
        is_split ? std::vector(call_->type.elements().begin(), call_->type.elements().end())
                 : std::vector{call_->type};
    const auto fits = [](const Held& piece, const Type& type) {
      return type.tensor() && piece.memory->type.sizes == type.tensor()->sizes &&
             piece.memory->type.dtype == type.tensor()->dtype;
    };
    if (pieces.empty() || !std::ranges::equal(pieces, types, fits)) pieces = views_of_own(types);
    return is_split ? Held{.parts = std::move(pieces)} : pieces[0];
  }

  // None unless all are known.
  std::vector<Held> views_of(const Held::Memory& base) {
    std::vector<Type> types = types_of(call_->operands());
    types[0] = base.type;
    std::vector<Held> pieces;
    for (const View& x : infer_views(*call_->primitive(), types).value_or(std::vector<View>(1))) {
      if (x.copies || x.offset.is_unknown() || !x.type.strides) return {};
      const ir::Value bytes = thread_.frame_.value_of(x.offset * item_bytes(base.type.dtype));
      pieces.push_back({.memory = Held::Memory{ir::offset(base.data, bytes), x.type}});
    }
    return pieces;
  }

  std::vector<Held> views_of_own(const std::vector<Type>& types) {
    const Node* base = call_->operand(0);
    if (call_->calls("expand")) {
      if (!surely_broadcasts(tensor_type(base).sizes, tensor_type(call_).sizes))
        throw NoCode("sizes that don't fit");
      return {{.elements = broadcast(base, sizes_of(call_))}};
    }
    const std::vector<Selection> views =
        Selection::all_of(sizes_of(base)).views(*call_->primitive(), call_->operands().subspan(1));
    const auto fits = [&](const Selection& view, const Type& type) {
      return type.tensor() && type.tensor()->dtype == tensor_type(base).dtype &&
             view.sizes == thread_.own_sizes(*type.tensor());
    };
    if (!std::ranges::equal(views, types, fits)) throw NoCode("sizes that don't fit");
    const ir::Values elements = elements_of(base);
    std::vector<Held> pieces;
    for (const Selection& view : views) pieces.push_back({.elements = view.taken_from(elements)});
    return pieces;
  }

  void require_floats() const {
    if (!is_float_or_double(tensor_type(call_).dtype))
      throw NoCode("a value of type " + call_->type.str());
  }

  const Thread& thread_;
  ir::Builder& builder_;
  const Node* call_;
  const HeldOf& held_of_;
};

bool Thread::has_lanes(const TensorType& type) const {
  return lanes_ && std::ranges::count(type.sizes, *lanes_) > 0;
}

bool Thread::can_hold(const TensorType& type) const {
  Shape sizes = type.sizes;
  if (has_lanes(type)) *std::ranges::find(sizes, *lanes_) = 1;
  const auto is_small = [&](const Size& size) {
    return size != lanes_ && size.constant() > 0 && size.constant() <= kMostHeld;
  };
  return std::ranges::all_of(sizes, is_small) && product_of(sizes).constant() > 0 &&
         product_of(sizes).hint() <= kMostHeld &&
         (is_float_or_double(type.dtype) || type.dtype == DType::Bool);
}

Ints Thread::own_sizes(const TensorType& type) const {
  if (!can_hold(type)) throw NoCode("a value of type " + Type(type).str());
  Ints sizes;
  for (const Size& size : type.sizes) sizes.push_back(size == lanes_ ? 1 : size.hint());
  return sizes;
}

int64_t Thread::count_of(const TensorType& type) const {
  return c10::multiply_integers(own_sizes(type));
}

ir::Values Thread::addresses(ir::Value data, const TensorType& type,
                             const ir::Values& strides) const {
  ir::Builder& builder = frame_.builder;
  const Ints sizes = own_sizes(type);
  ir::Values found = {data};
  for (size_t d = 0; d < sizes.size(); ++d) {
    const ir::Value bytes = strides[d] * builder.integer(item_bytes(type.dtype));
    for (const ir::Value& start : std::exchange(found, {})) {
      for (int64_t i = 0; i < sizes[d]; ++i) {
        const ir::Value index = type.sizes[d] == lanes_ ? lane_ : builder.integer(i);
        found.push_back(ir::offset(start, index * bytes));
      }
    }
  }
  return found;
}

ir::Values Thread::addresses(const Held::Memory& memory) const {
  ir::Values strides;
  for (const Size& stride : memory.type.strides.value()) strides.push_back(frame_.value_of(stride));
  return addresses(memory.data, memory.type, strides);
}

ir::Values Thread::load(const ir::Values& addresses, DType dtype, const Presence& present) {
  ir::Values elements;
  for (const ir::Value& address : addresses)
    elements.push_back(ir::load({scalar_of(dtype)}, {address, {}, present}));
  return elements;
}

ir::Values Thread::elements_of(const Held& tensor, const TensorType& type) const {
  const bool is_loaded = tensor.elements.empty() && tensor.memory;
  ir::Values elements =
      is_loaded ? load(addresses(*tensor.memory), tensor.memory->type.dtype, tensor.present)
                : tensor.elements;
  if (std::ssize(elements) != count_of(type) || elements[0].type().scalar != scalar_of(type.dtype))
    throw NoCode("a value of type " + Type(type).str());
  return elements;
}

void Thread::store(const Held::Memory& memory, const ir::Values& elements) const {
  const Presence mask = has_lanes(memory.type) ? Presence() : is_first();
  for (size_t k = 0; const ir::Value& address : addresses(memory))
    ir::store({address, {}, mask}, elements.at(k++));
}

Held Thread::compute(const Node* call, const HeldOf& held_of) const {
  return Call(*this, call, held_of).run();
}

Held Thread::select(const Node* call, const Held& whole, int64_t dim, ir::Value index) const {
  if (!whole.memory) return compute(call, [&](const Node*) { return whole; });
  TensorType type = whole.memory->type;
  Shape& strides = type.strides.value();
  const ir::Value bytes = index * frame_.value_of(strides[dim] * item_bytes(type.dtype));
  type.sizes.erase(type.sizes.begin() + dim);
  strides.erase(strides.begin() + dim);
  return {.memory = Held::Memory{ir::offset(whole.memory->data, bytes), type}};
}

}  // namespace anf::vm::loop::device
