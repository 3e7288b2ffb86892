// Pushes differential operators forward, from the sources to the tensors that they are applied to.
//
// A linear call commutes with an operator P. For an element-wise call, the chain rule gives
//
//   P f(z) = f'(z) P z + f''(z) (products of two lower derivatives of z) + ...
//
// The highest derivatives appear only as P z, so their sum is carried and they are not. For the
// Laplacian that is f'(z) Δz + f''(z) |∇z|²: one tensor besides the first derivatives.
//
// A derivative has its tensor's sizes, but for dimension 0, which is split into up to three:
//
//   [rows, or 1 while all rows agree] [directions, if stacked] [k, if the tensor has k * rows]
#pragma once

#include "transforms/taylor/columns.h"
#include "transforms/taylor/slopes.h"

namespace anf::taylor {

// Thrown once the work that has been built passes the limit.
struct TooMuchWork : std::exception {};

class Partials {
 public:
  // With `stacks`, the first derivatives along all of a source's columns are one tensor, so that
  // a layer takes one product for them however many there are.
  Partials(Algebra& algebra, Rows& rows, Columns& columns, const Coordinates& coordinates,
           bool stacks, double most_work);

  // A tensor to stand for a node that has forms.
  Node* value_of(Node* node);

  // If these are finite, every slope and derivative on the way was. A NaN or an infinity spreads
  // to all directions, since it is multiplied by their zeros too, and stays until a call drops it.
  const Nodes& witnesses() const { return witnesses_; }
  double work() const { return work_; }

 private:
  // The lower derivative of one operand of an element-wise call.
  using Factor = std::pair<int, Monomial>;
  // The terms of the chain rule that share a slope. All factors but the last are the key, with the
  // last one's operand.
  using Products = std::map<std::pair<std::vector<Factor>, int>, Operator>;

  // Null if it is absent.
  Node* derivative(Node* node, const Operator& op);
  std::optional<Scaled> partial(Node* node, Operator op);
  Node* compute(Node* node, const Operator& op);
  Node* seed(Node* source, const Operator& op);
  Node* through_linear(Node* call, const Operator& op);
  Node* through_elementwise(Node* call, const Operator& op);
  Terms sum_of_products(Node* call, const Products& products);
  Node* through_determinant(Node* call, const Operator& op);
  Node* times_inverse(Node* matrices, Node* inverse, const Operator& op);
  Scaled weighted(const Scaled& stack, size_t dim, const std::vector<double>& weights);
  Node* from_forms(Node* node, const Operator& op);
  Node* whole_stack(const std::vector<Form>& forms);
  Node* evaluate(const Form& form);

  bool is_stacked(size_t source) const;
  int64_t directions(const Operator& op) const;
  Shape shape_of(const Node* node, const Size& rows, int64_t directions) const;
  Node* aligned(Node* slope, const Node* call, int64_t directions);
  void witness(Node* derivative);
  void count_work(Node* node);

  Algebra& algebra_;
  Rows& rows_;
  Columns& columns_;
  const Coordinates& coordinates_;
  bool stacks_;
  double most_work_;
  double work_ = 0;
  int depth_ = 0;
  std::map<std::pair<const Node*, Operator>, Node*> derivatives_;
  std::unordered_map<const Node*, Slopes> slopes_;
  NodeSet counted_;
  NodeSet witnessed_;
  Nodes witnesses_;
};

}  // namespace anf::taylor
