// y = f(x, w)  =>  for i in range(n): ys.append(f(xs[i], w)), and then stack(ys)
#include <algorithm>

#include "ir/clone.h"
#include "ops/infer.h"
#include "transforms/vmap/batcher.h"

namespace anf::vmap {
namespace {

bool reads_storage(const Node* call) {
  return call->primitive() && call->primitive()->traits.reads_storage;
}

// The loop's carries are (go, i, token, lists...), with a list for each result that can vary.
class SampleLoop {
 public:
  SampleLoop(Batcher& outer, const Node* call)
      : outer_(outer),
        call_(call),
        inner_(outer.builder.graph->module->add_graph("each_sample"), call->origin) {
    inner_.graph->add_parameter("go", Kind::Bool);
    index_ = inner_.graph->add_parameter("i", Kind::Int);
  }

  Batched run(std::span<const Batched> operands) {
    const Expr next = Expr(inner_, index_) + 1;
    next_ = {(next < outer_.size()).node(), next.node()};
    initial_ = {outer_.builder.constant(true), outer_.builder.constant(0)};
    types_ = {Kind::Bool, Kind::Int};
    Nodes inputs = {call_->callee()};
    for (const Batched& operand : operands) inputs.push_back(pick(operand));
    Node* result = copy_call(call_, inner_.graph, std::move(inputs));
    result->pinned = false;
    if (call_->primitive()->has_effect) {
      next_[kToken] = inner_.call(Op::After, {next_.at(kToken), result});
    }
    size_t position = next_.size();
    collect(result, call_->type);
    set_results(inner_.graph, next_);

    initial_.insert(initial_.begin(), outer_.builder.constant(inner_.graph));
    loop_ = outer_.builder.call(Op::Loop, initial_, Type::tuple(types_));
    if (call_->primitive()->has_effect) outer_.set_effect(call_, token());
    return gather(call_->type, position);
  }

 private:
  static constexpr size_t kToken = 2;

  Node* token() const { return outer_.builder.item(loop_, kToken); }

  Node* add_carry(Node* initial, const Type& type) {
    initial_.push_back(initial);
    types_.push_back(type);
    return next_.emplace_back(inner_.graph->add_parameter("", type));
  }

  void require_own_lists() const {
    if (outer_.level.lists != ListForm::ForEachSample) throw ListsDiffer();
  }

  // One sample's value.
  Node* pick(const Batched& value) {
    if (value.type.is(Kind::Token)) return add_carry(value.node, Kind::Token);
    if (!value.varies) return value.node;
    if (value.type.is(Kind::Tuple)) {
      Nodes parts;
      for (const Batched& part : value.parts) parts.push_back(pick(part));
      return inner_.tuple(std::move(parts));
    }
    if (value.type.is(Kind::List)) {
      require_own_lists();
      const Nodes operands = {value.node, index_, inner_.constant(1)};
      return inner_.item(inner_.call(Op::ListGet, operands, Type::tuple({value.type})), 0);
    }
    const Expr slice = Expr(inner_, value.node).call("select.int", {0, Expr(inner_, index_)});
    return (value.type.is_number() ? slice.call("_local_scalar_dense") : slice).node();
  }

  void collect(Node* value, const Type& type) {
    if (type.is(Kind::Token)) next_.at(kToken) = value;
    for (size_t i = 0; i < type.elements().size(); ++i) {
      collect(inner_.item(value, i), type.elements()[i]);
    }
    if (type.is(Kind::Tuple) || !can_vary(type)) return;
    if (type.is(Kind::List)) require_own_lists();
    if (type.is_number()) {
      const Device cpu = c10::kCPU;
      value = call("full", {List(), Expr(inner_, value), dtype_for(type), None{}, cpu}).node();
    }
    Node* list = add_carry(outer_.builder.zero(), Type(Kind::List).or_zero());
    next_.back() = inner_.call(Op::ListAdd, {list, index_, value});
  }

  Batched gather(const Type& type, size_t& position) const {
    const Builder& builder = outer_.builder;
    if (type.is(Kind::Token)) return shared(token());
    if (type.is(Kind::Tuple)) {
      std::vector<Batched> parts;
      for (const Type& part : type.elements()) parts.push_back(gather(part, position));
      return outer_.tuple(std::move(parts));
    }
    if (!can_vary(type)) return shared(builder.constant(type.value() ? *type.value() : None{}));
    Node* list = builder.item(loop_, position++);
    if (type.is(Kind::List)) return {list, type, true};
    if (!type.is_number() && (!type.tensor() || !type.tensor()->has_sizes())) {
      throw Unsupported("vmap over " + call_->primitive()->label + ", whose sizes may vary",
                        call_->origin);
    }
    List sizes = {outer_.size()};
    if (type.tensor())
      sizes.insert(sizes.end(), type.tensor()->sizes.begin(), type.tensor()->sizes.end());
    const Nodes operands = {list, builder.constant(0), Operand(sizes).in(builder).node()};
    return {builder.call(Op::ListStack, operands, outer_.packed_type(type)), type, true};
  }

  Batcher& outer_;
  const Node* call_;
  Builder inner_;
  Node* index_ = nullptr;
  Node* loop_ = nullptr;
  Nodes initial_, next_;  // Of each carry.
  std::vector<Type> types_;
};

}  // namespace

Batched for_each_sample(Batcher& batcher, const Node* call, std::span<const Batched> operands) {
  if (!batcher.size().type().size().is_at_least(1)) {
    throw Unsupported("vmap of " + call->primitive()->label + " over a batch that may be empty",
                      call->origin);
  }
  // A sample does not lie in memory as it would alone.
  if (reads_storage(call) || find_inside(call, reads_storage)) {
    throw Unsupported("as_strided under vmap", call->origin);
  }
  return SampleLoop(batcher, call).run(operands);
}

}  // namespace anf::vmap
