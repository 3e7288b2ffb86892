// The proof that rows are independent.
//
// If row n of y depends only on row n of x, then column i of grad(y.sum(), x) is the derivative of
// each row's sum along column i. One forward pass, with the same direction in every row, gives it.
// A tensor with k times as many rows as x has k of them for each, as after view(-1, 3).
#pragma once

#include "ir/manager.h"
#include "transforms/taylor/links.h"

namespace anf::taylor {

enum class Dependence : uint8_t { None, RowWise, Coupled };

// A call of `grad`, as the gradient of a sum of tensors' elements.
struct Request {
  Node* call = nullptr;
  Nodes sources;  // The tensors that it is taken with respect to.
  Terms summed;
  Nodes douts;  // Those that are not constants. They are factors of `summed`.
  // Null if the request is row-wise. Otherwise the call at which the proof stopped.
  const Node* obstacle = nullptr;
};

class Rows {
 public:
  Rows(Algebra& algebra, const Manager& manager);

  // In the order that they run.
  const std::deque<Request>& requests() const { return requests_; }
  // The request that this node is a result of, if it is row-wise.
  const Request* request_of(const Node* node) const;
  bool is_source(const Node* node) const { return sources_.contains(node); }  // Of any gradient.

  Dependence dependence(Node* node, Node* source);
  // Of a call that depends row-wise on some source.
  const Link& link(Node* call);
  // What a call's derivatives are made from.
  Nodes inputs_of(Node* call);

 private:
  struct Finding {
    Dependence dependence;
    const Node* obstacle = nullptr;
  };
  using Findings = std::unordered_map<const Node*, Finding>;

  void add_request(Node* call);
  void add_summed(Node* y, double scale, Terms& summed);
  Nodes gradient_operands(Node* call) const;
  const Finding& find(Node* node, Node* source);
  Finding judge(Node* call, const Node* source, const Findings& known);

  Algebra& algebra_;
  const Manager& manager_;
  NodeSet sources_;
  std::deque<Request> requests_;
  std::unordered_map<const Node*, const Request*> row_wise_;
  std::unordered_map<const Node*, Link> links_;
  std::unordered_map<const Node*, Findings> findings_;  // For each source.
};

// The count of elements in each of these rows, if the node is a tensor that has such rows.
std::optional<int64_t> columns_of(const Node* node, const Size& rows);

}  // namespace anf::taylor
