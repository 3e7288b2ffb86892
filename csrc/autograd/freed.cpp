#include "autograd/freed.h"

#include <torch/csrc/autograd/functions/utils.h>

#include "autograd/node.h"

namespace anf {
namespace {

// Without its edges, the engine would pass it over and give a gradient that lacks this part.
class FreedBackward : public torch::autograd::Node {
 public:
  using Node::Node;

  std::string name() const override { return "AnfFreedBackward"; }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&&) override {
    TORCH_CHECK(false, torch::autograd::ERR_BACKWARD_TWICE);
  }
};

}  // namespace

at::Tensor with_freed_history(const at::Tensor& tensor, c10::ArrayRef<at::Tensor> sources) {
  torch::autograd::edge_list edges;
  edges.reserve(sources.size());
  for (const at::Tensor& source : sources)
    edges.push_back(torch::autograd::impl::gradient_edge(source));
  at::Tensor result = without_history(tensor);
  torch::autograd::set_history(result, make_node<FreedBackward>(std::move(edges)));
  return result;
}

}  // namespace anf
