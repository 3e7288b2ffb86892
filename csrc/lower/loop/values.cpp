#include "lower/loop/values.h"

#include <algorithm>

#include "lower/loop/numbers.h"
#include "lower/loop/order.h"

namespace anf::vm::loop {
namespace {

template <typename Visit>
void each_buffer(const Item& item, const Visit& visit) {
  for (size_t i = 0; item.array && i < item.array->pieces.size(); ++i) {
    if (item.array->pieces[i].buffer >= 0) visit(item.array->pieces[i].buffer);
  }
  for (const Item& element : item.elements) each_buffer(element, visit);
}

TensorType row_major(const Node* node) {
  const TensorType* type = node->type.tensor();
  if (!type || !type->has_sizes() || !type->device.is_cpu()) {
    throw NoCode("a value of type " + node->type.str());
  }
  return TensorType::dense(type->dtype, type->device, type->sizes);
}

// Points in space come as [..., 3], which is too short to fill a vector. If a nest can't walk them
// as one flat run, its vectors must lie along the points, and so each coordinate gets its own
// plane. This gives the count of trailing dimensions that are so short, or 0.
int64_t short_dims(const Shape& sizes) {
  constexpr int64_t kShort = 4, kLong = 8;
  int64_t first = std::ssize(sizes);
  while (first > 0 && sizes[first - 1].constant() && sizes[first - 1].hint() <= kShort) --first;
  const Shape tail(sizes.begin() + first, sizes.end());
  const bool pays = first > 0 && sizes[first - 1].hint() >= kLong && product_of(tail) != 1;
  return pays ? std::ssize(tail) : 0;
}

TensorType in_planes(TensorType type, int64_t short_dims) {
  const int64_t first = type.rank() - short_dims;
  Size stride = 1;
  for (int64_t n = 1; n <= type.rank(); ++n) {
    const int64_t d = (first - n + type.rank()) % type.rank();
    (*type.strides)[d] = std::exchange(stride, stride * type.sizes[d]);
  }
  return type;
}

bool is_flat(const Nest::Input& input, const Shape& shape) {
  const auto* array = std::get_if<Array>(&input);
  return !array || array->pieces.empty() || product_of(array->sizes) == 1 ||
         (array->sizes == shape && array->pieces[0].strides.back() == 1);
}

}  // namespace

Item item_at(const Place& place) {
  Item item;
  if (const TensorType* type = place.type.tensor()) {
    item.array = Array::plain(*type, place.data, place.buffer);
    if (place.present) item.array->present = ir::load({ir::Scalar::Bool}, {*place.present});
  } else if (place.list) {
    const auto word = [&](int64_t i) {
      return ir::load({ir::Scalar::I64}, {ir::offset(place.data, 8 * i)});
    };
    item.records = {&place.list->inner, word(0), word(1)};
  } else if (place.type.is(Kind::List)) {
    item.number = ir::load({ir::Scalar::I64}, {place.data});
  } else if (place.type.is_number()) {
    item.number = ir::load({scalar_of(place.type)}, {place.data});
  }
  for (const std::vector<Place>& fields : place.cases) {
    Item& residuals = item.elements.emplace_back();
    for (const Place& field : fields) residuals.elements.push_back(item_at(field));
  }
  return item;
}

void disown(Item& item) {
  for (size_t i = 0; item.array && i < item.array->pieces.size(); ++i)
    item.array->pieces[i].buffer = -1;
  for (Item& element : item.elements) disown(element);
}

void disown(Place& place) {
  place.buffer = -1;
  for (std::vector<Place>& places : place.cases) {
    for (Place& inner : places) disown(inner);
  }
}

Values::Values(Frame& frame, const Manager& manager, const Graph* body)
    : frame_(frame), manager_(manager), calls_(order_of_calls(manager, body)) {
  for (const Node* call : calls_) positions_.emplace(call, positions_.size() + 1);
  positions_[body->output] = kEnd;  // Results are delivered last.
}

int Values::last_use(const Node* node, const Node* ignored) const {
  int last = 0;
  for (const Use& use : manager_.uses(node)) {
    if (use.user && use.user == ignored) continue;
    last = std::max(last, use.user ? positions_.at(use.user) : kEnd);
  }
  return last;
}

void Values::define(const Node* node, Item item) {
  const int last = last_use(node);
  each_buffer(item, [&](int index) {
    buffers_[index].last_use = std::max(buffers_[index].last_use, last);
    buffers_[index].viewers.push_back(node);
  });
  items_[node] = std::move(item);
}

Item Values::item(const Node* node) {
  if (const auto open = nests_of_.find(node); open != nests_of_.end()) emit_nest(*open->second);
  if (!node->is_constant()) return items_.at(node);
  if (node->value.object()) throw NoCode("a constant tensor");
  return node->type.is_number() ? Item{.number = number(node)} : Item();
}

Array Values::array(const Node* node) {
  const Item found = item(node);
  if (!found.array) throw NoCode("a value of type " + node->type.str());
  return *found.array;
}

Array Values::copy_of(const Array& array) {
  Array copy = scratch(TensorType::dense(array.dtype, c10::kCPU, array.sizes));
  emit_copy(frame_, array, copy);
  copy.present = array.present;
  return copy;
}

Array Values::plain(const Node* node) {
  Array found = array(node);
  if (found.is_plain()) return found;
  Array copy = output_for(node);
  emit_copy(frame_, found, copy);
  copy.present = found.present;
  define(node, copy);
  return copy;
}

ir::Value Values::number(const Node* node) {
  const ir::Scalar scalar = scalar_of(node->type);
  if (!node->is_constant()) return items_.at(node).number.value();
  if (scalar == ir::Scalar::I64) return frame_.value_of(node->type.size());
  return frame_.builder.constant({scalar}, node->value.number().value());
}

Presence Values::presence(const Node* node) {
  if (node->type.is(Kind::Zero)) return frame_.builder.boolean(false);
  if (const auto open = nests_of_.find(node); open != nests_of_.end()) {
    return std::ranges::find(open->second->members, node, &Member::node)->present;
  }
  Presence present;
  if (node->is_constant()) return present;
  const Item& found = items_.at(node);
  if (found.array) return found.array->present;
  for (const Item& element : found.elements) {
    if (element.array) present = both(present, element.array->present);
  }
  return present;
}

Values::OpenNest& Values::open_nest(const Shape& shape, ir::Scalar compute) {
  for (OpenNest& open : nests_) {
    if (open.nest.shape == shape && open.nest.compute == compute) return open;
  }
  return nests_.emplace_back(OpenNest{{shape, compute}});
}

void Values::add_to_nest(const Node* call, const Shape& shape, ir::Scalar compute, Presence present,
                         const Formula& formula, std::optional<Reduction> reduction) {
  // An operand that this nest reduces is not complete until the nest has ended.
  for (const Node* operand : call->operands()) {
    if (nests_of_.contains(operand) && !open_nest(shape, compute).steps.contains(operand))
      item(operand);
  }
  OpenNest& open = open_nest(shape, compute);
  const auto step_of = [&](const Node* operand) {
    if (const auto known = open.steps.find(operand); known != open.steps.end())
      return known->second;
    const Value* constant = operand->type.constant();
    if (constant && constant->number()) {
      return open.nest.steps.add({Math::Constant, {}, *constant->number()});
    }
    const Nest::Input input =
        operand->type.tensor() ? Nest::Input(array(operand)) : number(operand);
    return open.steps[operand] = open.nest.add_input(input);
  };
  const int step = formula(open.nest, step_of);
  if (!reduction) open.steps[call] = step;
  open.members.push_back({call, step, present, std::move(reduction)});
  nests_of_[call] = &open;
}

bool Values::turn_to_planes(Nest& nest) {
  const int64_t count = short_dims(nest.shape);
  const auto walks_flat = [&](const Nest::Input& input) { return is_flat(input, nest.shape); };
  if (count == 0 || std::ranges::all_of(nest.inputs, walks_flat)) return false;
  for (Nest::Input& input : nest.inputs) {
    const auto* array = std::get_if<Array>(&input);
    // One that is read many times over is worth copying first.
    constexpr int64_t kReads = 4;
    if (!array || !array->is_plain() || short_dims(array->sizes) != count ||
        array->strides().back() != 1 ||
        product_of(array->sizes).hint() * kReads > product_of(nest.shape).hint()) {
      continue;
    }
    Array copy =
        scratch(in_planes(TensorType::dense(array->dtype, c10::kCPU, array->sizes), count));
    emit_copy(frame_, *array, copy);
    input = std::move(copy);
  }
  return true;
}

// Memory that the nest reads for the last time, each element just where the member's is computed.
// It is in the cache already. A carry's result may take only a carry's, and others only scratch.
std::optional<Array> Values::dying_input(const OpenNest& open, const Member& member) {
  const Place* home = home_of(member.node);
  const TensorType type = home ? *home->type.tensor() : row_major(member.node);
  if (member.reduction || type.sizes != open.nest.shape ||
      frame_.is_small(type.numel() * item_bytes(type.dtype)) ||
      (home && (home->buffer < 0 || homes_[member.node].size() > 1))) {
    return std::nullopt;
  }
  for (const Nest::Input& input : open.nest.inputs) {
    const auto* array = std::get_if<Array>(&input);
    const int index = array && array->is_plain() ? array->pieces[0].buffer : -1;
    if (index < 0 || array->type() != type) continue;
    Buffer& buffer = buffers_[index];
    const auto is_elsewhere_in_it = [&](const Nest::Input& other) {
      const auto* read = std::get_if<Array>(&other);
      return read && std::ranges::count(read->pieces, index, &Array::Piece::buffer) > 0 &&
             !(read->is_plain() && read->data().id == array->data().id && read->type() == type);
    };
    if (buffer.role != (home ? Buffer::kCarry : Buffer::kScratch) ||
        buffer.data.id != array->data().id ||
        buffer.bytes != type.numel() * item_bytes(type.dtype) || buffer.last_use >= position_ ||
        is_held_by_a_nest(index, &open) ||
        std::ranges::any_of(open.nest.inputs, is_elsewhere_in_it)) {
      continue;
    }
    buffer.last_use = position_;
    return Array::plain(type, array->data(), index);
  }
  return std::nullopt;
}

void Values::emit_nest(OpenNest& open) {
  const bool has_planes = turn_to_planes(open.nest);
  for (const Member& member : open.members) {
    const auto is_outside = [&](const Use& use) {
      const auto found = nests_of_.find(use.user);
      return found == nests_of_.end() || found->second != &open;
    };
    if (std::ranges::none_of(manager_.uses(member.node), is_outside)) continue;
    const TensorType type = row_major(member.node);
    const std::optional<Array> old = has_planes ? std::nullopt : dying_input(open, member);
    std::vector<Array> targets = {old ? *old
                                  : has_planes && !home_of(member.node)
                                      ? scratch(in_planes(type, short_dims(type.sizes)))
                                      : output_for(member.node)};
    for (size_t i = 1; i < homes_[member.node].size(); ++i) {
      targets.push_back(claim(homes_[member.node][i]));
      delivered_.emplace(member.node, targets.back().data().id);
    }
    for (Array to : targets) {
      const Reduction reduction = member.reduction.value_or(Reduction());
      for (int64_t d = 0; d < std::ssize(reduction.dims); ++d) {
        if (reduction.dims[d] && to.rank() < std::ssize(reduction.dims)) to = unsqueezed(to, d);
      }
      open.nest.outputs.push_back({member.step, to, reduction.math, reduction.scale});
    }
    targets[0].present = member.present;
    define(member.node, targets[0]);
  }
  emit(frame_, open.nest);
  for (const Member& member : open.members) nests_of_.erase(member.node);
  nests_.remove_if([&](const OpenNest& other) { return &other == &open; });
}

void Values::emit_nests() {
  while (!nests_.empty()) emit_nest(nests_.front());
}

void Values::finish() {
  position_ = kEnd;
  emit_nests();
}

void Values::prefer(const Node* node, const Place& place) {
  if (place.type.tensor() || place.list) homes_[node].push_back(place);
}

// That saves a pass.
bool Values::copy_in_open_nest(const Node* node, const Place& place) {
  const auto found = items_.find(node);
  const TensorType* type = place.type.tensor();
  if (found == items_.end() || !found->second.array || !type || !node->is_parameter()) return false;
  for (OpenNest& open : nests_) {
    const auto step = open.steps.find(node);
    if (step == open.steps.end() || open.nest.shape != type->sizes ||
        open.nest.compute != scalar_of(type->dtype)) {
      continue;
    }
    open.nest.outputs.push_back({step->second, claim(place)});
    return true;
  }
  return false;
}

void Values::deliver_by_end(const Node* node, const Place& place) {
  if (!nests_of_.contains(node) && !copy_in_open_nest(node, place)) return deliver(node, place);
  const Presence present = presence(node);
  if (place.present) ir::store({*place.present}, present ? *present : frame_.builder.boolean(true));
}

const Place* Values::home_of(const Node* node) const {
  const auto found = homes_.find(node);
  return found == homes_.end() || found->second.empty() ? nullptr : found->second.data();
}

Array Values::claim(const Place& place) {
  if (place.buffer >= 0) {
    buffers_[place.buffer].is_used = true;
    buffers_[place.buffer].last_use = std::max(buffers_[place.buffer].last_use, position_);
  }
  return Array::plain(*place.type.tensor(), place.data, place.buffer);
}

void Values::deliver(const Item& item, const Place& place) {
  if (place.present) {
    const Presence present = item.array ? item.array->present : frame_.builder.boolean(false);
    ir::store({*place.present}, present ? *present : frame_.builder.boolean(true));
  }
  if (item.number) ir::store({place.data}, *item.number);
  if (place.list) {
    if (!item.records || item.records->fields != &place.list->inner)
      throw NoCode("a list that is saved twice");
    ir::store({place.data}, item.records->first);
    ir::store({ir::offset(place.data, 8)}, item.records->count);
  }
  if (item.array && !(item.array->is_plain() && item.array->data().id == place.data.id &&
                      item.array->type().same_layout(*place.type.tensor()))) {
    emit_copy(frame_, *item.array, claim(place));
  }
  for (size_t body = 0; body < place.cases.size(); ++body) {
    for (size_t i = 0; i < place.cases[body].size(); ++i) {
      deliver(item.elements.at(body).elements.at(i), place.cases[body][i]);
    }
  }
}

void Values::deliver(const Node* node, const Place& place) {
  Item found = item(node);
  const auto [first, last] = delivered_.equal_range(node);
  const auto is_place = [&](const auto& entry) { return entry.second == place.data.id; };
  if (found.array && std::any_of(first, last, is_place)) found.array->pieces = claim(place).pieces;
  deliver(found, place);
}

bool Values::is_held_by_a_nest(int buffer, const OpenNest* ignored) const {
  bool is_held = false;
  for (const OpenNest& open : nests_) {
    if (&open == ignored) continue;
    for (const Nest::Input& input : open.nest.inputs) {
      const auto* array = std::get_if<Array>(&input);
      is_held |= array && std::ranges::count(array->pieces, buffer, &Array::Piece::buffer) > 0;
    }
  }
  return is_held;
}

int Values::add_buffer(const Place& carry, bool is_spare) {
  const TensorType& type = *carry.type.tensor();
  buffers_.push_back({carry.data, type.numel() * item_bytes(type.dtype),
                      is_spare ? Buffer::kSpare : Buffer::kCarry});
  return static_cast<int>(buffers_.size()) - 1;
}

Array Values::scratch(const TensorType& type) {
  const Size bytes = type.numel() * item_bytes(type.dtype);
  // The latest is the likeliest to be in the cache. Small memory is to be registers, so it is new.
  int index = frame_.is_small(bytes) ? -1 : static_cast<int>(buffers_.size()) - 1;
  for (; index >= 0; --index) {
    const Buffer& old = buffers_[index];
    if (old.role == Buffer::kScratch && old.bytes == bytes && old.last_use < position_ &&
        !is_held_by_a_nest(index))
      break;
  }
  if (index < 0) {
    index = static_cast<int>(buffers_.size());
    buffers_.push_back({frame_.scratch(bytes)});
  }
  Buffer& buffer = buffers_[index];
  buffer = {buffer.data, bytes, Buffer::kScratch, true, position_};
  return Array::plain(type, buffer.data, index);
}

Array Values::output_for(const Node* node) {
  const Place* home = home_of(node);
  return home ? claim(*home) : scratch(row_major(node));
}

bool Values::can_overwrite(const Node* node, const Node* user) {
  const Array found = array(node);
  const int index = found.is_plain() ? found.pieces[0].buffer : -1;
  if (index < 0 || !found.type().is_dense()) return false;
  const auto is_read_later = [&](const Node* viewer) { return last_use(viewer, user) > position_; };
  if (std::ranges::any_of(buffers_[index].viewers, is_read_later)) return false;
  if (is_held_by_a_nest(index)) emit_nests();
  return true;
}

}  // namespace anf::vm::loop
