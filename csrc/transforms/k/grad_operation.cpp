#include "transforms/k/grad_operation.h"

#include "composite/sensitivity.h"
#include "transforms/k/k_transform.h"
#include "transforms/rules/unbroadcast.h"

namespace anf {

Node* GradOperation::emit(const Builder& builder, NodeSpan arguments) const {
  const Nodes ys = builder.items(arguments[0]);
  const Nodes xs = builder.items(arguments[1]);
  const Nodes douts = builder.items(arguments[2]);
  std::vector<Seed> seeds;
  for (size_t i = 0; i < ys.size(); ++i) {
    Node* dout = douts.at(i)->type.is(Kind::None)
                     ? ones_like()->emit(builder, Nodes{ys[i]})
                     : unbroadcast_and_cast({builder, douts[i]}, {builder, ys[i]}).node();
    seeds.push_back({ys[i], dout});
  }
  KTransform k;
  k.add_residuals(calls_, active_nodes(calls_, xs));
  return builder.tuple(k.pull_back(builder, calls_, seeds, xs));
}

}  // namespace anf
