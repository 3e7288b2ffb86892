// Operators that read or write the elements that an index chooses, which may be each sample's own.
#include <algorithm>

#include "transforms/vmap/rule.h"

namespace anf::vmap {
namespace {

// x[i, :, j] for a batch of x, of the indices, or of both. The indexed dimensions are moved to the
// front, so that the samples' come first whether or not they need an index of their own.
class Subscripts {
 public:
  // An entry of `indices` is None for a dimension that is taken whole.
  Subscripts(const Batcher& batcher, int64_t rank, const std::vector<Batched>& indices)
      : batcher_(batcher) {
    std::vector<int64_t> whole;
    for (int64_t d = 0; d < rank; ++d) {
      const TensorType* type = d < std::ssize(indices) ? indices[d].type.tensor() : nullptr;
      (type ? order_ : whole).push_back(d);
      if (!type) continue;
      if (type->dtype != DType::Long && type->dtype != DType::Int) throw NotCovered("it is a mask");
      indices_.push_back(indices[d]);
      index_rank_ = std::max(index_rank_, type->rank());
    }
    if (order_.empty()) throw NotCovered("it has no index");
    const bool are_adjacent = order_.back() - order_[0] + 1 == std::ssize(order_);
    place_ = are_adjacent ? order_[0] : 0;
    part_rank_ = index_rank_ + std::ssize(whole);
    order_.insert(order_.end(), whole.begin(), whole.end());
  }

  Expr read(const Batched& x) const {
    const Expr source = batcher_.expr(x.node).call("permute", {order(x.varies)});
    return swapped(source.call("index.Tensor", {indices(x.varies)}), index_rank_, place_);
  }

  Expr write(const Expr& batch, const Expr& values, const Operand& accumulates) const {
    const std::vector<int64_t> forth = order(true);
    std::vector<int64_t> back(forth.size());
    for (size_t d = 0; d < forth.size(); ++d) back[forth[d]] = static_cast<int64_t>(d);
    if (values.rank() > part_rank_ + 1) throw NotCovered("its values have extra dimensions");
    const Expr part = swapped(with_rank(values, part_rank_), place_, index_rank_);
    return batch.call("permute", {forth})
        .call("index_put", {indices(true), part, accumulates})
        .call("permute", {back});
  }

 private:
  std::vector<int64_t> order(bool is_batch) const {
    std::vector<int64_t> dims(is_batch, 0);
    for (const int64_t d : order_) dims.push_back(d + is_batch);
    return dims;
  }

  List indices(bool of_batch) const {
    List all;
    for (const Batched& index : indices_) {
      const Expr given = batcher_.expr(index.node);
      all.emplace_back(index.varies ? with_rank(given, index_rank_) : given);
    }
    if (!of_batch) return all;
    Operand samples = None{};
    if (std::ranges::any_of(indices_, &Batched::varies)) {
      const Device device = indices_[0].type.tensor()->device;
      samples =
          with_rank(call("arange", {batcher_.size(), DType::Long, None{}, device}), index_rank_);
    }
    all.insert(all.begin(), samples);
    return all;
  }

  // Exchanges the samples' `first` dimensions with the `second` that follow them.
  static Expr swapped(const Expr& batch, int64_t first, int64_t second) {
    std::vector<int64_t> dims = dims_between(0, batch.rank());
    std::rotate(dims.begin() + 1, dims.begin() + 1 + first, dims.begin() + 1 + first + second);
    return batch.call("permute", {dims});
  }

  const Batcher& batcher_;
  std::vector<Batched> indices_;
  std::vector<int64_t> order_;
  int64_t index_rank_ = 0;  // Of the indices, once broadcast.
  int64_t part_rank_ = 0;   // Of what they choose from one sample.
  int64_t place_ = 0;       // Where their dimensions stand in that.
};

std::vector<Batched> listed_indices(const Call& c) {
  const Batched& list = c.value("indices");
  std::vector<Batched> indices;
  for (size_t i = 0; i < list.type.elements().size(); ++i)
    indices.push_back(c.batcher.item(list, i));
  return indices;
}

const Batched* lone_mask(const std::vector<Batched>& indices) {
  const TensorType* type = indices.size() == 1 ? indices[0].type.tensor() : nullptr;
  return type && type->dtype == DType::Bool ? indices.data() : nullptr;
}

Expr index_rule(Call& c) {
  const std::vector<Batched> indices = listed_indices(c);
  if (lone_mask(indices)) {
    return c.again({{"self", c.batch("self")}, {"indices", List{None{}, c["indices"][0]}}});
  }
  return Subscripts(c.batcher, c.rank("self"), indices).read(c.value("self"));
}

Expr index_put_rule(Call& c) {
  const std::vector<Batched> indices = listed_indices(c);
  const Batched* mask = lone_mask(indices);
  const Expr self = c.batch("self"), values = c.batch("values");
  if (!mask) {
    return Subscripts(c.batcher, c.rank("self"), indices).write(self, values, c["accumulate"]);
  }
  const int64_t rest = c.rank("self") - mask->type.tensor()->rank();
  if (!mask->varies) {
    return c.again({{"self", self},
                    {"indices", List{None{}, c["indices"][0]}},
                    {"values", with_rank(values, rest + 1)}});
  }
  if (c.rank("values") > rest) throw NotCovered("the count of its values may vary");
  Expr chosen = c.batcher.expr(mask->node);
  while (chosen.rank() < self.rank()) chosen = chosen.call("unsqueeze", {-1});
  const Expr part = with_rank(values, c.rank("self"));
  return where(chosen, c["accumulate"].boolean() ? self + part : part, self);
}

// For an int that each sample has of its own.
Subscripts selection(const Call& c, int64_t rank) {
  const int64_t dim = c["dim"].integer();
  std::vector<Batched> indices(dim < 0 ? dim + rank : dim, {nullptr, Kind::None});
  indices.push_back({c.value("index").node, TensorType::dense(DType::Long, c10::kCPU, {}), true});
  return {c.batcher, rank, indices};
}

int64_t batch_dim(const Call& c) { return c["dim"].integer() + (c["dim"].integer() >= 0); }

void define_selections(Rules& rules) {
  rules.define({"select.int"}, [](Call& c) {
    return c.varies("index") ? selection(c, c.rank("self")).read(c.value("self")) : along_dims(c);
  });
  rules.define({"select_scatter"}, [](Call& c) {
    const Expr self = c.batch("self"), part = cast(c.batch("src"), self.dtype());
    if (c.varies("index")) return selection(c, c.rank("self")).write(self, part, false);
    return c.again({{"self", self}, {"src", part}, {"dim", batch_dim(c)}});
  });
  rules.define({"select_backward"}, [](Call& c) {
    const Expr part = c.batch("grad_output");
    const List sizes = prefixed(c.size(), c["input_sizes"].elements());
    if (c.varies("index")) return selection(c, part.rank()).write(zeros(sizes, part), part, false);
    return c.again({{"grad_output", part}, {"input_sizes", sizes}, {"dim", batch_dim(c)}});
  });
}

// An index for each slice along `dim`, as one for each element of a batch like `like`.
Expr for_elements(const Call& c, const Expr& like) {
  const int64_t dim = like.wrap(batch_dim(c));
  const Expr index = cast(with_rank(c.batch("index"), 1), DType::Long);
  List aligned(like.rank(), 1);
  std::vector<Expr> sizes = like.sizes();
  aligned[0] = c.size();
  aligned[dim] = sizes[dim] = index.size(1);
  return expand(reshape(index, aligned), sizes);
}

// `by_elements` is the operator that does the same, given an index for each element.
Rules::Rule slices_rule(const char* by_elements) {
  return [by_elements](Call& c) {
    const Expr self = with_rank(c.batch("self"), 1);
    Changes changes = {{"self", self}, {"dim", batch_dim(c)}};
    if (c.has("source")) {
      const Expr source = with_rank(c.batch("source"), 1);
      changes.emplace_back("source", source);
      changes.emplace_back("src", c.has("alpha") ? source * c["alpha"] : source);
    }
    if (!c.varies("index")) return c.shaped(c.again(changes));
    if (!by_elements) throw NotCovered("its index varies");
    changes.emplace_back("index", for_elements(c, self));
    return c.shaped(c.as(by_elements, changes));
  };
}

// The tables are laid end to end. A row past the end of one must not be read from the next.
Expr table_rows(const Call& c, const Expr& rows) {
  const Expr indices = c.batch("indices");
  const Expr samples = call("arange", {c.size(), indices.dtype(), None{}, indices.device()});
  const Expr is_valid = (indices >= 0).call("logical_and", {indices < rows});
  return where(is_valid, indices + with_rank(samples * rows, c.rank("indices")), -1);
}

void define_embeddings(Rules& rules) {
  rules.define({"embedding"}, [](Call& c) {
    if (c["scale_grad_by_freq"].boolean()) throw NotCovered("it counts within a sample");
    if (!c.varies("weight")) return c.again({{"indices", c.batch("indices")}});
    if (!c["padding_idx"].equals(-1)) throw NotCovered("each table has a row for padding");
    const Expr tables = c.batch("weight");
    return c.again({{"weight", merged(tables)}, {"indices", table_rows(c, tables.size(1))}});
  });
  rules.define({"embedding_dense_backward"}, [](Call& c) {
    const Expr is_padding = eq(c.batch("indices"), c["padding_idx"]).call("unsqueeze", {-1});
    return c.shaped(c.again({{"grad_output", where(is_padding, 0, c.batch("grad_output"))},
                             {"indices", table_rows(c, c["num_weights"])},
                             {"num_weights", c.size() * c["num_weights"]},
                             {"padding_idx", -1}}));
  });
}

}  // namespace

void define_indexing(Rules& rules) {
  rules.define({"index.Tensor", "_unsafe_index.Tensor"}, index_rule);
  rules.define({"index_put", "_unsafe_index_put", "_index_put_impl"}, index_put_rule);
  rules.define({"gather", "scatter.src", "scatter.value", "scatter_add", "scatter_reduce.two"},
               along_dims);
  rules.define({"index_select"}, slices_rule("gather"));
  rules.define({"index_add"}, slices_rule("scatter_add"));
  rules.define({"index_copy"}, slices_rule("scatter.src"));
  rules.define({"index_fill.int_Scalar", "index_reduce"}, slices_rule(nullptr));
  define_selections(rules);
  define_embeddings(rules);
}

}  // namespace anf::vmap
