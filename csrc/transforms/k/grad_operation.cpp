#include "transforms/k/grad_operation.h"

#include "composite/sensitivity.h"

namespace anf {

Node* GradOperation::emit(const Builder& builder, NodeSpan arguments) const {
  const size_t extras = flags_.sens_param ? 3 : 2;
  if (arguments.size() < extras + (flags_.get_all || flags_.get_by_list ? 0 : 1)) {
    throw TypeError("GradOperation was given too few arguments", builder.origin);
  }
  // The result of J has no type yet, so the meta graphs that read it are left for the specialiser.
  const auto later = [&](const std::shared_ptr<const MetaGraph>& meta, Nodes operands) {
    return builder.apply(builder.constant(Value(meta)), std::move(operands), Kind::Never);
  };
  const NodeSpan given = arguments.subspan(2, arguments.size() - extras);
  Node* inputs = builder.tuple({given.begin(), given.end()});
  Node* weights = arguments[1];
  Node* pair = builder.call(Op::J, {arguments[0], inputs, weights});
  Node* dout = flags_.sens_param ? arguments.back() : later(ones_like(), {builder.item(pair, 0)});
  Node* gradients = builder.apply(builder.item(pair, 1), {dout}, Kind::Never);
  Node* dinputs = later(fill_zeros(), {builder.item(gradients, 0), inputs});
  Node* dweights = later(fill_zeros(), {builder.item(gradients, 1), weights});
  if (!flags_.get_by_list) return flags_.get_all ? dinputs : builder.item(dinputs, 0);
  return flags_.get_all ? builder.tuple({dinputs, dweights}) : dweights;
}

}  // namespace anf
