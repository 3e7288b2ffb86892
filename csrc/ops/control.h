// Calls of graphs: `invoke`, `branch`, `switch_layer` and `loop`.
//
// Each passes its arguments to a body's parameters, and gives the tuple that the body returns. A
// loop feeds that tuple back into its leading parameters, the carries, for as long as the first is
// true. Its other parameters are invariants. A body may capture variables until it is lifted.
#pragma once

#include "ir/manager.h"

namespace anf {

inline bool is_control(const Primitive& primitive) {
  const Op op = primitive.op;
  return op == Op::Invoke || op == Op::Branch || op == Op::SwitchLayer || op == Op::Loop;
}
inline bool is_control(const Node* call) {
  return call->primitive() && is_control(*call->primitive());
}

// Whether it runs one of several bodies, which its first operand chooses.
inline bool chooses_body(const Node* call) {
  return call->calls(Op::Branch) || call->calls(Op::SwitchLayer);
}

// The positions, among a control call's inputs, of its first body and its first argument.
inline size_t first_body(const Node* call) { return chooses_body(call) ? 2 : 1; }
size_t first_argument(const Node* call);

// The bodies share one signature, and are always called together. None, for any other call.
std::vector<Graph*> bodies_of(const Node* call);
NodeSpan passed_by(const Node* call);

Nodes results_of(Graph* body);
void set_results(Graph* body, Nodes results);

// Appends a result to a control call's type. The bodies must gain it too.
void add_result_type(Node* call, const Type& type);

// Gives a loop's body one more carry, and returns its parameter. `position` counts the others.
Node* insert_parameter(Graph* body, size_t position, const Type& type);

// A call that satisfies the predicate in what a control call's bodies can reach, or null.
const Node* find_inside(const Node* call, bool (*predicate)(const Node*));

// Whether a tensor came out of a body or a list, and so may share memory with anything.
bool is_opaque(const Node* owner);

}  // namespace anf
