#include "transforms/taylor/partials.h"

#include <cmath>

#include "ops/aliasing.h"
#include "transforms/taylor/work.h"

namespace anf::taylor {
namespace {

constexpr int kLeastStacked = 4;
constexpr size_t kHighestOrder = 6;
constexpr int kDeepest = 1000;  // Of the recursion, which follows the program's longest path.
constexpr size_t kMostCalls = 100'000;

bool may_be_fractional_power(const Node* call) {
  if (!call->calls("pow.Tensor_Scalar") && !call->calls("pow.Tensor_Tensor")) return false;
  const Value* constant = call->operand(1)->type.constant();
  const std::optional<double> exponent = constant ? constant->number() : std::nullopt;
  return exponent ? *exponent != std::floor(*exponent) : !call->operand(1)->type.is(Kind::Int);
}

// Calls `visit` with each way to deal the monomial's coordinates out into blocks, and the blocks to
// operands. These are the terms of Faà di Bruno's formula.
template <typename Visit>
void for_each_partition(const Monomial& monomial, const std::vector<int>& operands,
                        std::vector<std::pair<int, Monomial>>& blocks, size_t next, Visit& visit) {
  if (next == monomial.size()) {
    visit(blocks);
    return;
  }
  for (size_t i = 0; i < blocks.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows
    blocks[i].second.push_back(monomial[next]);
    for_each_partition(monomial, operands, blocks, next + 1, visit);
    blocks[i].second.pop_back();
  }
  for (const int operand : operands) {
    blocks.push_back({operand, {monomial[next]}});
    for_each_partition(monomial, operands, blocks, next + 1, visit);
    blocks.pop_back();
  }
}

// Dimension 0 of the widest.
Size most_rows(const Nodes& derivatives) {
  const auto found = std::ranges::find_if(
      derivatives, [](const Node* node) { return node && sizes_of(node)[0] != 1; });
  return found == derivatives.end() ? 1 : sizes_of(*found)[0];
}

}  // namespace

Partials::Partials(Algebra& algebra, Rows& rows, Columns& columns, const Coordinates& coordinates,
                   bool stacks, double most_work)
    : algebra_(algebra),
      rows_(rows),
      columns_(columns),
      coordinates_(coordinates),
      stacks_(stacks),
      most_work_(most_work) {}

bool Partials::is_stacked(size_t source) const {
  return stacks_ && coordinates_.count(source) >= kLeastStacked;
}

// 0, unless the operator asks for a stack.
int64_t Partials::directions(const Operator& op) const {
  const auto source = stacked_source(op);
  return source ? coordinates_.count(*source) : 0;
}

Shape Partials::shape_of(const Node* node, const Size& rows, int64_t directions) const {
  const Shape& sizes = sizes_of(node);
  Shape shape = {rows};
  if (directions > 0) shape.emplace_back(directions);
  const Size share = divide_exactly(sizes[0], coordinates_.rows).value();
  if (share != 1) shape.push_back(share);
  shape.insert(shape.end(), sizes.begin() + 1, sizes.end());
  return shape;
}

// Makes a tensor that broadcasts to the call's result broadcast to its derivative.
Node* Partials::aligned(Node* slope, const Node* call, int64_t directions) {
  const TensorType* type = slope->type.tensor();
  if (!type || type->rank() < call->type.tensor()->rank() || type->sizes[0] == 1) return slope;
  return algebra_.reshaped(slope, shape_of(slope, coordinates_.rows, directions > 0 ? 1 : 0));
}

void Partials::witness(Node* derivative) {
  // A view shows nothing that its base doesn't, if that is a witness already or has no more.
  for (Node* base = derivative; aliased(base) && algebra_.is_new(base);) {
    base = aliased(base);
    if (witnessed_.contains(base)) return;
    if (base->type.tensor()->numel() == derivative->type.tensor()->numel()) derivative = base;
  }
  if (witnessed_.insert(derivative).second) witnesses_.push_back(derivative);
}

void Partials::count_work(Node* node) {
  for (Nodes todo = {node}; !todo.empty();) {
    const Node* call = todo.back();
    todo.pop_back();
    if (!call->is_call() || !algebra_.is_new(call) || !counted_.insert(call).second) continue;
    work_ += work_of(call);
    todo.insert(todo.end(), call->inputs.begin(), call->inputs.end());
  }
  if (work_ > most_work_ || counted_.size() > kMostCalls) throw TooMuchWork();
}

Node* Partials::derivative(Node* node, const Operator& op) {
  const std::optional<Scaled> found = partial(node, op);
  return found ? algebra_.total({*found}) : nullptr;
}

std::optional<Scaled> Partials::partial(Node* node, Operator op) {
  const auto is_constant_along = [&](int coordinate) {
    const size_t source = coordinate < 0 ? -1 - coordinate : coordinates_.source_of(coordinate);
    return rows_.dependence(node, coordinates_.sources[source]) == Dependence::None;
  };
  std::erase_if(op, [&](const auto& x) { return std::ranges::any_of(x.first, is_constant_along); });
  if (op.empty()) return std::nullopt;
  const double scale = normalize(op);
  auto found = derivatives_.find({node, op});
  if (found == derivatives_.end()) {
    if (++depth_ > kDeepest) throw NotCovered("the path is too long", node->origin);
    // It is scheduled next to the call that it is a derivative of.
    const Origin before = std::exchange(algebra_.builder.origin, node->origin);
    Node* result = compute(node, op);
    algebra_.builder.origin = before;
    --depth_;
    if (result) count_work(result);
    found = derivatives_.emplace(std::pair(node, std::move(op)), result).first;
  }
  return found->second ? std::optional(Scaled{scale, found->second}) : std::nullopt;
}

Node* Partials::compute(Node* node, const Operator& op) {
  if (std::ranges::count(coordinates_.sources, node) > 0) return seed(node, op);
  if (columns_.has_forms(node, Columns::Use::Derivative)) return from_forms(node, op);
  if (const Monomial& first = op.begin()->first; op.size() == 1 && first.size() == 1) {
    const size_t source = first[0] < 0 ? 0 : coordinates_.source_of(first[0]);
    if (first[0] >= 0 && is_stacked(source)) {
      Node* stack = derivative(node, stack_of(source));
      const int position = first[0] - coordinates_.starts[source];
      return stack ? algebra_.call("select.int", {algebra_(stack), 1, position}) : nullptr;
    }
  }
  const Link& link = rows_.link(node);
  if (link.sort == Link::Sort::Elementwise) return through_elementwise(node, op);
  if (link.sort == Link::Sort::Determinant) return through_determinant(node, op);
  if (link.sort == Link::Sort::Linear) return through_linear(node, op);
  Node* inner = derivative(link.operands.at(0), op);
  if (!inner) return nullptr;
  const Shape shape = shape_of(node, sizes_of(inner)[0], directions(op));
  return link.sort == Link::Sort::Expand ? algebra_.expanded(inner, shape)
                                         : algebra_.reshaped(inner, shape);
}

// Its zeros are numbers like any other. Skipping them would make some gradients None that are
// zeros in eager, and hide an infinite slope from the witnesses.
Node* Partials::seed(Node* source, const Operator& op) {
  const TensorType& type = *source->type.tensor();
  const size_t number =
      std::ranges::find(coordinates_.sources, source) - coordinates_.sources.begin();
  const int count = coordinates_.count(number);
  if (stacked_source(op)) {
    Node* identity = algebra_.call("eye", {count, type.dtype, None{}, type.device});
    return algebra_.reshaped(identity, shape_of(source, 1, count));
  }
  std::vector<double> direction;
  for (const auto& [monomial, coefficient] : op) {
    if (monomial.size() > 1) continue;
    direction.resize(count);
    direction[monomial[0] - coordinates_.starts[number]] = coefficient;
  }
  if (direction.empty()) return nullptr;
  return algebra_.reshaped(algebra_.vector(direction, type), shape_of(source, 1, 0));
}

// The call treats all rows alike, so directions are passed to it as more rows.
Node* Partials::through_linear(Node* call, const Operator& op) {
  const Nodes& operands = rows_.link(call).operands;
  Nodes inner;
  for (Node* operand : operands) inner.push_back(derivative(operand, op));
  if (std::ranges::count(inner, nullptr) == std::ssize(inner)) return nullptr;
  const Size rows = most_rows(inner);
  const int64_t stacked = directions(op);
  for (size_t i = 0; i < inner.size(); ++i) {
    const Shape shape = shape_of(operands[i], rows, stacked);
    Shape folded = sizes_of(operands[i]);
    folded[0] = product_of(std::span(shape).first(shape.size() - folded.size() + 1));
    if (!inner[i]) {
      inner[i] = algebra_.filled(folded, 0, *call->type.tensor());
      continue;
    }
    const bool is_seed = std::ranges::count(coordinates_.sources, operands[i]) > 0;
    if (!is_seed && drops_elements(call)) witness(inner[i]);
    inner[i] = algebra_.reshaped(algebra_.expanded(inner[i], shape), folded);
  }
  return algebra_.reshaped(call_linear(algebra_, call, inner), shape_of(call, rows, stacked));
}

Node* Partials::through_elementwise(Node* call, const Operator& op) {
  Slopes& slopes = slopes_.try_emplace(call, algebra_, call).first->second;
  std::vector<int> operands;
  for (int i = 0; i < std::ssize(call->operands()); ++i) {
    const auto varies = [&](Node* source) {
      return rows_.dependence(call->operand(i), source) == Dependence::RowWise;
    };
    if (std::ranges::any_of(coordinates_.sources, varies) && slopes.has({i})) operands.push_back(i);
  }

  // At 0 some derivative of a fractional power is infinite. It may be one that only a later
  // backward takes, so no other witness need show it.
  if (may_be_fractional_power(call) && !operands.empty() && operands[0] == 0)
    witness(algebra_.call("reciprocal", {algebra_(call->operand(0))}));

  std::map<Slopes::Positions, Products> by_slope;
  for (const auto& term : op) {
    if (term.first.size() > kHighestOrder) throw NotCovered("the order is too high", call->origin);
    const auto visit = [&](std::vector<Factor> factors) {
      Slopes::Positions positions;
      for (const Factor& factor : factors) positions.push_back(factor.first);
      std::ranges::sort(positions);
      if (!slopes.has(positions)) return;
      std::ranges::sort(factors, {}, [](const Factor& x) { return std::pair(x.second.size(), x); });
      const auto [operand, highest] = factors.back();
      factors.pop_back();
      by_slope[positions][{std::move(factors), operand}][highest] += term.second;
    };
    std::vector<Factor> blocks;
    for_each_partition(term.first, operands, blocks, 0, visit);
  }

  const int64_t stacked = directions(op);
  Terms terms;
  for (const auto& [positions, products] : by_slope) {
    const Terms sum = sum_of_products(call, products);
    if (sum.empty()) continue;
    const Scaled inner = algebra_.factored(sum);
    const Scaled slope = slopes.of(positions);
    Scaled factor = {slope.scale * inner.scale, slope.node};
    // The slope takes the constant, since other derivatives share it and it is never stacked.
    if (factor.node && std::abs(factor.scale) != 1) factor = {1, algebra_.total({factor})};
    if (factor.node) factor.node = aligned(factor.node, call, stacked);
    terms.push_back(algebra_.product(factor, {1, inner.node}));
  }
  if (terms.empty()) return nullptr;
  Node* total = algebra_.total(std::move(terms));
  return algebra_.expanded(total, shape_of(call, sizes_of(total)[0], stacked));
}

Terms Partials::sum_of_products(Node* call, const Products& products) {
  Terms sum;
  // For two operands and a stacked source, the coefficient of ∂a ∂b along each column.
  std::map<std::tuple<int, int, size_t>, std::vector<double>> squares;
  for (const auto& [key, highest] : products) {
    const auto& [factors, last] = key;
    Operator collapsed;
    Terms lasts;
    for (const auto& [monomial, coefficient] : highest) {
      const bool is_square = factors.size() == 1 && monomial.size() == 1 &&  //
                             factors[0].second == monomial;
      if (const size_t source = is_square ? coordinates_.source_of(monomial[0]) : 0;
          is_square && is_stacked(source)) {
        std::vector<double>& weights = squares[{factors[0].first, last, source}];
        weights.resize(coordinates_.count(source));
        weights[monomial[0] - coordinates_.starts[source]] += coefficient;
      } else if (factors.empty() || monomial.size() > 2) {
        collapsed[monomial] = coefficient;
      } else if (const auto one = partial(call->operand(last), {{monomial, coefficient}})) {
        // Other terms read these low derivatives one by one, so their sum needs no tensor of its
        // own in the layers before.
        lasts.push_back(*one);
      }
    }
    if (const auto rest = partial(call->operand(last), collapsed)) lasts.push_back(*rest);
    if (lasts.empty()) continue;
    std::optional<Scaled> leading = Scaled();
    for (const auto& [operand, monomial] : factors) {
      const auto factor = leading ? partial(call->operand(operand), {{monomial, 1}}) : std::nullopt;
      leading = factor ? std::optional(algebra_.product(*leading, *factor)) : std::nullopt;
    }
    if (leading) sum.push_back(algebra_.product(*leading, algebra_.factored(std::move(lasts))));
  }
  for (const auto& [key, weights] : squares) {
    const auto [first, second, source] = key;
    Node* a = derivative(call->operand(first), stack_of(source));
    Node* b = a ? derivative(call->operand(second), stack_of(source)) : nullptr;
    if (!b) continue;
    const auto [scale, each] = weighted(algebra_.product({1, a}, {1, b}), 1, weights);
    sum.push_back({scale, algebra_.call("sum.dim_IntList", {algebra_(each), Ints{1}})});
  }
  return sum;
}

// Multiplies each direction, along dimension `dim`, by its weight.
Scaled Partials::weighted(const Scaled& stack, size_t dim, const std::vector<double>& weights) {
  if (std::ranges::count(weights, weights[0]) == std::ssize(weights)) {
    return {stack.scale * weights[0], stack.node};
  }
  Shape sizes(sizes_of(stack.node).size() - dim, 1);
  sizes[0] = std::ssize(weights);
  Node* column = algebra_.vector(weights, *stack.node->type.tensor());
  return algebra_.product(stack, {1, algebra_.reshaped(column, sizes)});
}

// A vector with an element for each row, or one for all.
Node* Partials::evaluate(const Form& form) {
  Terms terms, detached;
  for (const auto& [base, whole, is_detached] : form) {
    Terms& sum = is_detached ? detached : terms;
    Operator op = whole;
    // Python's sum starts as 0 + ...
    if (const auto value = op.extract(Monomial()); value && !algebra_(base).equals(0)) {
      sum.push_back({value.mapped(), base});
    }
    if (const std::optional<Scaled> found = partial(base, std::move(op))) {
      witness(found->node);
      sum.push_back(*found);
    }
  }
  if (!detached.empty()) {
    Node* part = algebra_.total(std::move(detached));
    terms.push_back({1, part->type.tensor() ? algebra_.call("detach", {algebra_(part)}) : part});
  }
  return terms.empty() ? nullptr : algebra_.total(std::move(terms));
}

// The stack, if these columns are just the first derivatives of one tensor along a stacked source.
Node* Partials::whole_stack(const std::vector<Form>& forms) {
  if (forms[0].size() != 1 || forms[0][0].op.size() != 1) return nullptr;
  Node* base = forms[0][0].base;
  const auto& [first, coefficient] = *forms[0][0].op.begin();
  if (first.size() != 1) return nullptr;
  const size_t source = coordinates_.source_of(first[0]);
  if (!is_stacked(source) || coordinates_.count(source) != std::ssize(forms)) return nullptr;
  for (int i = 0; i < std::ssize(forms); ++i) {
    const Operator wanted = {{{coordinates_.starts[source] + i}, coefficient}};
    if (forms[i] != Form{{base, wanted}}) return nullptr;
  }
  Node* stack = derivative(base, scaled(stack_of(source), coefficient));
  if (stack) witness(stack);
  return stack;
}

Node* Partials::from_forms(Node* node, const Operator& op) {
  const auto source = stacked_source(op);
  std::vector<Form> forms;
  for (int i = 0; i < (source ? coordinates_.count(*source) : 1); ++i) {
    const Operator one = source ? Operator{{{coordinates_.starts[*source] + i}, 1}} : op;
    for (int64_t column = 0; column < columns_of(node, coordinates_.rows); ++column) {
      forms.push_back(columns_.form_of(node, column, one));
    }
  }
  Node* all = whole_stack(forms);
  if (!all) {
    Nodes columns;
    for (const Form& form : forms) columns.push_back(evaluate(form));
    if (std::ranges::count(columns, nullptr) == std::ssize(columns)) return nullptr;
    const TensorType& type = *node->type.tensor();
    for (Node*& column : columns) {
      if (column && !column->type.tensor()) throw NotCovered("a column is a number", node->origin);
    }
    const Size rows = most_rows(columns);
    for (Node*& column : columns) {
      column = column ? algebra_.expanded(column, {rows}) : algebra_.filled({rows}, 0, type);
    }
    all = columns.size() == 1
              ? columns[0]
              : algebra_.call("stack", {algebra_(algebra_.builder.tuple(columns)), 1});
  }
  return algebra_.reshaped(all, shape_of(node, sizes_of(all)[0], directions(op)));
}

Node* Partials::value_of(Node* node) {
  algebra_.builder.origin = node->origin;
  Node* value = from_forms(node, {{{}, 1}});
  if (!value) throw NotCovered("a gradient is absent", node->origin);
  value = algebra_.expanded(value, sizes_of(node));
  if (node->pinned && !node->type.tensor()->is_contiguous()) {
    throw NotCovered("a result is not contiguous", node->origin);
  }
  if (node->pinned || !value->type.tensor()->is_contiguous()) {
    value = algebra_.builder.call("clone", {value, algebra_.builder.constant(kContiguous)});
    value->pinned = node->pinned;
  }
  count_work(value);
  return value;
}

}  // namespace anf::taylor
