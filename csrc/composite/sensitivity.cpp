#include "composite/sensitivity.h"

#include "composite/hyper_map.h"
#include "composite/multitype.h"
#include "ops/expr.h"

namespace anf {
namespace {

using enum TypeClass;

HyperMap make_add() {
  auto leaf = std::make_shared<MultitypeFuncGraph>("add");
  const auto left = [](const Builder&, NodeSpan x) { return x[0]; };
  leaf->add({Any, TypeClass::Zero}, left);
  leaf->add({TypeClass::Zero, TypeClass::Zero}, left);
  leaf->add({TypeClass::Zero, Any}, [](const Builder&, NodeSpan x) { return x[1]; });
  leaf->add({Any, Any},
            [](const Builder& b, NodeSpan x) { return b.call(Op::Accumulate, {x[0], x[1]}); });
  return HyperMap(leaf);
}

HyperMap make_ones() {
  auto leaf = std::make_shared<MultitypeFuncGraph>("ones_like");
  leaf->add({Any}, [](const Builder& b, NodeSpan) { return b.zero(); });
  leaf->add({Tensor}, [](const Builder& b, NodeSpan x) {
    const Expr like(b, x[0]);
    return like.type().can_have_gradient() ? full(like.sizes(), 1, like).node() : b.zero();
  });
  return HyperMap(leaf);
}

HyperMap make_zeros() {
  auto leaf = std::make_shared<MultitypeFuncGraph>("fill_zeros");
  leaf->add({Any, Any}, [](const Builder&, NodeSpan x) { return x[0]; });
  leaf->add({Any, Tensor},
            [](const Builder& b, NodeSpan x) { return materialize({b, x[0]}, {b, x[1]}).node(); });
  return HyperMap(leaf);
}

}  // namespace

Node* add_sensitivities(const Builder& builder, Node* a, Node* b) {
  static const HyperMap add = make_add();
  return add.emit(builder, Nodes{a, b});
}

const std::shared_ptr<const MetaGraph>& ones_like() {
  static const std::shared_ptr<const MetaGraph> ones = std::make_shared<HyperMap>(make_ones());
  return ones;
}

const std::shared_ptr<const MetaGraph>& fill_zeros() {
  static const std::shared_ptr<const MetaGraph> zeros = std::make_shared<HyperMap>(make_zeros());
  return zeros;
}

}  // namespace anf
