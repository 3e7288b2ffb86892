#include "pipeline/loop_memory.h"

#include <algorithm>

#include "ir/manager.h"
#include "transforms/k/k_transform.h"

namespace anf {
namespace {

// Whether it may run the user's code, whose effects must not happen twice.
bool runs_users_code(const Node* call) {
  if (!call->calls(Op::Aten)) return false;
  const Primitive* op =
      call->primitive()->in_place ? call->primitive()->in_place : call->primitive();
  if (op->name.starts_with("torch_anf::")) return op->has_effect;
  return op->name.find("::") != std::string::npos;
}

Device device_of_result(const Node* call) {
  const Type& first = call->type.elements().empty() ? call->type : call->type.elements()[0];
  return first.tensor() ? first.tensor()->device : c10::kCPU;
}

}  // namespace

LoopPolicy::LoopPolicy(Graph* graph, const LoopMemory& memory, bool has_gradient) {
  if (memory.bytes == vm::ListBudget::kUnlimited) return;
  const Manager manager(graph);
  if (manager.graphs().size() == 1) return;
  bool has_loop = false;
  bool can_abandon = !memory.was_exceeded;
  for (const Graph* body : manager.graphs()) {
    for (const Node* call : manager.calls(body)) {
      has_loop |= call->calls(Op::Loop);
      has_gradient |= call->calls(Op::Grad);
      // A checkpointed loop saves during backward, when it is too late to start again.
      can_abandon &= !is_checkpointed(call) && !runs_users_code(call);
      if (!call->primitive() || !call->primitive()->is_random) continue;
      const Device device = device_of_result(call);
      if (!device.is_meta() && std::ranges::count(generators, device) == 0)
        generators.push_back(device);
    }
  }
  if (!has_loop || !has_gradient) return;
  if (can_abandon) {
    list_budget = memory.bytes;
  } else {
    stretches.emplace(graph, memory.bytes);
  }
}

}  // namespace anf
