#include "transforms/vmap/rule.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "ops/infer.h"

namespace anf::vmap {
namespace {

bool fits(const Type& found, const Type& wanted) {
  if (found.is(Kind::Zero)) return true;  // A result that nothing asked for.
  if (wanted.is(Kind::Tuple)) return std::ranges::equal(found.elements(), wanted.elements(), fits);
  const TensorType *mine = found.tensor(), *theirs = wanted.tensor();
  if (!theirs) return !can_vary(wanted) || (wanted.is_number() && found.kind() == wanted.kind());
  const auto agree = [](const Size& a, const Size& b) {
    return a == b || !a.constant() || !b.constant();
  };
  return mine && mine->dtype == theirs->dtype && mine->device == theirs->device &&
         std::ranges::equal(mine->sizes, theirs->sizes, agree);
}

}  // namespace

const Batched& Call::value(std::string_view name) const {
  if (!has(name)) throw Error(primitive.name + " has no input named " + std::string(name));
  return operands[primitive.position(name)];
}

bool Call::is_given(std::string_view name) const {
  return has(name) && !value(name).type.is(Kind::None);
}

int64_t Call::rank(std::string_view name) const {
  const TensorType* type = value(name).type.tensor();
  if (!type) throw NotCovered("it is no tensor");
  return type->rank();
}

Expr Call::operator[](std::string_view name) const {
  if (varies(name)) throw NotCovered(std::string(name) + " varies");
  return as_is(name);
}

Expr Call::batch(std::string_view name) const { return batcher.expr(batcher.packed(value(name))); }

Changes Call::batches(const std::function<Expr(const Expr&)>& change) const {
  Changes changes;
  for (const Argument& argument : primitive.arguments) {
    if (!argument.is_tensor || !is_given(argument.name)) continue;
    if (value(argument.name).type.is_number()) continue;
    const Expr whole = batch(argument.name);
    if (whole.is_tensor()) {
      changes.emplace_back(argument.name, change(whole));
      continue;
    }
    std::vector<Expr> parts = whole.elements();
    std::ranges::transform(parts, parts.begin(), change);
    changes.emplace_back(argument.name, parts);
  }
  return changes;
}

Expr Call::as(std::string_view name, const Changes& changes) const {
  const Builder& builder = batcher.builder;
  // This call's own primitive may be `no_grad`, which its name would not find.
  const Primitive* callee = name == primitive.name ? &primitive : anf::primitive(name);
  Nodes nodes;
  for (const Argument& argument : callee->arguments) {
    const auto latest = std::views::reverse(changes);
    const auto found = std::ranges::find(latest, argument.name, &Changes::value_type::first);
    if (found != latest.end()) {
      nodes.push_back(found->second.in(builder).node());
    } else if (has(argument.name)) {
      nodes.push_back((*this)[argument.name].node());
    } else {
      nodes.push_back(builder.constant(argument.default_value.value()));
    }
  }
  if (callee->has_effect) nodes.push_back(operands.back().node);
  return {builder, builder.call(callee, std::move(nodes))};
}

List Call::sizes_for(const Type& sample) const {
  if (!sample.tensor() || !sample.tensor()->has_sizes()) throw NotCovered("its sizes are unknown");
  List sizes(sample.tensor()->sizes.begin(), sample.tensor()->sizes.end());
  sizes.insert(sizes.begin(), size());
  return sizes;
}

Expr Call::shaped(const Expr& results, const Type& sample) const {
  if (sample.is(Kind::Tuple)) {
    List parts;
    for (const Type& part : sample.elements())
      parts.emplace_back(shaped(results[parts.size()], part));
    return Operand(parts).in(batcher.builder);
  }
  if (!sample.tensor() || results.is_zero()) return results;
  const TensorType wanted = *batcher.packed_type(sample).tensor();
  if (results.tensor().sizes == wanted.sizes) return results;
  // An operator gives an empty vector for a result that it was not asked for.
  if (wanted.numel() == 0) return zeros(sizes_for(sample), results);
  if (results.tensor().is_static() && wanted.is_static() &&
      results.tensor().numel() != wanted.numel()) {
    throw NotCovered("it gives other sizes");
  }
  return reshape(results, sizes_for(sample));
}

const Rules& Rules::instance() {
  static const Rules* const rules = [] {
    auto* all = new Rules();
    for (auto* define :
         {define_elementwise, define_dimensions, define_indexing, define_products, define_layers}) {
      define(*all);
    }
    return all;
  }();
  return *rules;
}

void Rules::define(std::initializer_list<std::string_view> names, const Rule& rule) {
  for (const std::string_view name : names) by_name_[std::string(name)] = rule;
}

void Rules::define(std::initializer_list<Family> families, const Rule& rule) {
  for (const Family family : families) by_family_[family] = rule;
}

const Rules::Rule* Rules::find(const Primitive& primitive) const {
  if (const auto row = by_name_.find(primitive.name); row != by_name_.end()) return &row->second;
  const auto row = by_family_.find(primitive.traits.family);
  return row == by_family_.end() ? nullptr : &row->second;
}

std::optional<Batched> batch_operator(Batcher& batcher, const Node* call,
                                      std::span<const Batched> operands) {
  const Rules::Rule* rule = Rules::instance().find(*call->primitive());
  if (!rule || call->type.is(Kind::Any)) return std::nullopt;
  Call c(batcher, call, operands);
  Node* result = nullptr;
  try {
    result = (*rule)(c).node();
  } catch (const NotCovered&) {
    return std::nullopt;
  }
  const Type wanted = c.gives_shared ? call->type : batcher.packed_type(call->type);
  if (!fits(result->type, wanted)) return std::nullopt;
  // A front end may know a size that no shape function can, as that of a window which moves.
  if (call->declared.tensor() && result->primitive() == call->primitive() &&
      !result->type.tensor()->has_sizes()) {
    result->declared = wanted;
    result->type = infer(result);
  }
  if (call->primitive()->has_effect) batcher.set_effect(call, result);
  return batcher.received(result, call->type, !c.gives_shared);
}

Expr on_batches(Call& c) { return c.again(c.batches()); }

Expr with_rank(Expr batch, int64_t rank) {
  while (batch.rank() <= rank) batch = batch.call("unsqueeze", {1});
  return batch;
}

Expr sample_numel(const Expr& batch) {
  Expr count = Operand(1).in(batch.builder());
  for (int64_t d = 1; d < batch.rank(); ++d) count = count * batch.size(d);
  return count;
}

List prefixed(const Operand& size, const std::vector<Expr>& sizes) {
  List all = {size};
  all.insert(all.end(), sizes.begin(), sizes.end());
  return all;
}

Expr merged(const Expr& x, int64_t dim) {
  std::vector<Expr> sizes = x.sizes();
  if (dim + 1 >= x.rank()) throw NotCovered("it has too few dimensions");
  sizes[dim] = sizes[dim] * sizes[dim + 1];
  sizes.erase(sizes.begin() + dim + 1);
  return reshape(x, sizes);
}

Expr parted(const Expr& x, int64_t dim, const Expr& count) {
  if (!count.type().size().is_at_least(1)) throw NotCovered("the batch may be empty");
  std::vector<Expr> sizes = x.sizes();
  const auto exact = divide_exactly(sizes[dim].type().size(), count.type().size());
  sizes[dim] = exact ? Operand(*exact).in(x.builder()) : call("num.floordiv", {sizes[dim], count});
  sizes.insert(sizes.begin() + dim, count);
  return reshape(x, sizes);
}

Expr moved(const Expr& x, int64_t from, int64_t to) {
  std::vector<int64_t> order = dims_between(0, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return x.call("permute", {order});
}

std::vector<int64_t> dims_between(int64_t first, int64_t end) {
  std::vector<int64_t> dims(std::max<int64_t>(end - first, 0));
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

}  // namespace anf::vmap
