// How an operator's batching rule is written: as one call on whole batches, where that exists.
//
//   rules.define({"trace"}, [](Call& c) { return sum(c.batch("self").call("diagonal", {0, 1, 2}),
//   {1}); });
//
// A rule that throws NotCovered leaves the call to a loop over the samples. So does one whose
// result is not of the sample's type with one more dimension.
#pragma once

#include <functional>

#include "transforms/vmap/batcher.h"

namespace anf::vmap {

// Operands that take the place of a call's own, by the arguments' names.
using Changes = std::vector<std::pair<std::string_view, Operand>>;

// What a rule sees: one call, with some operands that vary.
class Call {
 public:
  Call(const Batcher& batcher, const Node* original, std::span<const Batched> operands)
      : batcher(batcher),
        primitive(*original->primitive()),
        result(original->type),
        operands(operands) {}

  bool has(std::string_view name) const { return primitive.position(name) >= 0; }
  bool is_given(std::string_view name) const;  // It has one, which is not None.
  bool varies(std::string_view name) const { return has(name) && value(name).varies; }
  std::string_view first() const { return primitive.arguments[0].name; }
  const Batched& value(std::string_view name) const;

  Expr size() const { return batcher.size(); }
  int64_t rank(std::string_view name) const;     // For one sample.
  Expr operator[](std::string_view name) const;  // An operand that must be shared.
  Expr batch(std::string_view name) const;       // Any operand, as a batch.
  Expr as_is(std::string_view name) const { return batcher.expr(value(name).node); }

  // A batch for each tensor operand, after `change`.
  Changes batches(const std::function<Expr(const Expr&)>& change = std::identity()) const;

  // Calls this operator, or another with arguments of the same names. The last change counts.
  Expr again(const Changes& changes) const { return as(primitive.name, changes); }
  Expr as(std::string_view name, const Changes& changes) const;

  // The result or results, reshaped to batches of the sample's.
  Expr shaped(const Expr& results) const { return shaped(results, result); }
  Expr shaped(const Expr& results, const Type& sample) const;
  // The sizes of a batch of this type.
  List sizes_for(const Type& sample) const;

  const Batcher& batcher;
  const Primitive& primitive;
  const Type& result;  // For one sample.
  std::span<const Batched> operands;
  bool gives_shared = false;  // A rule sets it if the result is the same for all samples.
};

class Rules {
 public:
  using Rule = std::function<Expr(Call&)>;

  static const Rules& instance();

  void define(std::initializer_list<std::string_view> names, const Rule& rule);
  void define(std::initializer_list<Family> families, const Rule& rule);
  const Rule* find(const Primitive& primitive) const;  // A name comes before a family.

 private:
  std::map<std::string, Rule, std::less<>> by_name_;
  std::map<Family, Rule> by_family_;
};

void define_elementwise(Rules& rules);
void define_dimensions(Rules& rules);
void define_indexing(Rules& rules);
void define_products(Rules& rules);
void define_layers(Rules& rules);

// The result of an operator, or of arithmetic on numbers, if a rule covers it.
std::optional<Batched> batch_operator(Batcher& batcher, const Node* call,
                                      std::span<const Batched> operands);

// Rules that others build on.
Expr elementwise(Call& c);
Expr on_batches(Call& c);  // For an operator to which a leading dimension makes no difference.
Expr along_dims(Call& c);

// A batch whose samples have this rank, once dimensions of size 1 have been put before theirs.
Expr with_rank(Expr batch, int64_t rank);
Expr sample_numel(const Expr& batch);
List prefixed(const Operand& size, const std::vector<Expr>& sizes);
// Merges the dimensions `dim` and `dim + 1`, and splits one into `count` parts.
Expr merged(const Expr& x, int64_t dim = 0);
Expr parted(const Expr& x, int64_t dim, const Expr& count);
Expr moved(const Expr& x, int64_t from, int64_t to);
std::vector<int64_t> dims_between(int64_t first, int64_t end);

}  // namespace anf::vmap
