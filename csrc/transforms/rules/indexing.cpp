// Operators that read or write the elements that another tensor chooses.
#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

void define_subscripts(Registry& rules) {
  rules.define({"index.Tensor", "_unsafe_index.Tensor"}).wrt("self", [](Bprop& g) {
    return zeros_like(g["self"]).call("index_put", {g["indices"], g.dout, true});
  });
  rules.define({"index_put", "_unsafe_index_put", "_index_put_impl"})
      .wrt("self",
           [](Bprop& g) {
             if (g["accumulate"].boolean()) return g.dout;
             return g.dout.call("index_put", {g["indices"], zeros(List(), g.out)});
           })
      .wrt("values", [](Bprop& g) { return g.dout.call("index.Tensor", {g["indices"]}); });

  rules.define("take").wrt("self", [](Bprop& g) {
    return zeros_like(g["self"]).call("put", {g["index"], g.dout, true});
  });
  rules.define("put")
      .wrt("self",
           [](Bprop& g) {
             if (g["accumulate"].boolean()) return g.dout;
             return g.dout.call("put", {g["index"], zeros_like(g["source"])});
           })
      .wrt("source", [](Bprop& g) {
        return reshape(g.dout.call("take", {g["index"]}), g["source"].sizes());
      });
}

// The two ways to index along one dimension: an index for each element, or one for each slice.
struct Indexer {
  const char* source;  // What the writers call the tensor that they write.
  const char* reader;
  const char* adder;
  const char* filler;

  // The elements of x that the source's were written to.
  Expr read(Bprop& g, const Expr& x) const {
    const Expr part = x.call(reader, {g["dim"], g["index"]});
    return part.rank() < g[source].rank() ? expand(part, g[source].sizes()) : part;
  }
  Expr add(Bprop& g, const Expr& x, const Expr& values) const {
    return x.call(adder, {g["dim"], g["index"], values});
  }
  Expr fill(Bprop& g, const Expr& x, int value) const {
    return x.call(filler, {g["dim"], g["index"], value});
  }
};

constexpr Indexer kElements{"src", "gather", "scatter_add", "scatter.value"};
constexpr Indexer kSlices{"source", "index_select", "index_add", "index_fill.int_Scalar"};

// The gradients of `self` and the source, when what meets in one place is reduced.
std::vector<Expr> reduced_gradients(Bprop& g, const Indexer& indexer) {
  const std::string& reduce = g["reduce"].text();
  const bool includes_self = g["include_self"].boolean();
  const Expr source = g[indexer.source];
  const auto gradients = [&](const Expr& dself, const Expr& dsource) {
    return std::vector{includes_self ? dself : indexer.fill(g, dself, 0), dsource};
  };
  if (reduce == "sum") return gradients(g.dout, indexer.read(g, g.dout));
  if (reduce == "mean") {
    const Expr counts = indexer.add(g, full(g.out.sizes(), includes_self ? 1 : 0, g.out),
                                    full(source.sizes(), 1, g.out));
    const Expr share = g.dout / counts.call("clamp_min", {1});
    return gradients(share, indexer.read(g, share));
  }
  if (reduce == "amax" || reduce == "amin") {
    const Expr self_wins = indicator(eq(g["self"], g.out), g.out);
    const Expr source_wins = indicator(eq(source, indexer.read(g, g.out)), g.out);
    const Expr share = g.dout / indexer.add(g, self_wins, source_wins);
    return gradients(share * self_wins, indexer.read(g, share) * source_wins);
  }
  // Dividing a product by each factor would give wrong higher derivatives where zeros meet.
  throw NotCovered("it reduces by " + reduce);
}

void define_gathers(Registry& rules) {
  rules.define("gather").wrt("self", [](Bprop& g) {
    if (g["sparse_grad"].boolean()) throw NotCovered("its gradient is sparse");
    return kElements.add(g, zeros_like(g["self"]), g.dout);
  });
  rules.define({"scatter.src", "scatter.value"})
      .wrt("self", [](Bprop& g) { return kElements.fill(g, g.dout, 0); })
      .wrt("src", [](Bprop& g) { return kElements.read(g, g.dout); });
  rules.define("scatter_add").wrt("self", pass_through).wrt("src", [](Bprop& g) {
    return kElements.read(g, g.dout);
  });
  rules.define("scatter_reduce.two").wrt_all({"self", "src"}, [](Bprop& g) {
    return reduced_gradients(g, kElements);
  });
}

void define_slices(Registry& rules) {
  rules.define("index_select").wrt("self", [](Bprop& g) {
    return kSlices.add(g, zeros_like(g["self"]), g.dout);
  });
  rules.define({"index_copy", "index_fill.int_Scalar", "index_fill.int_Tensor"})
      .wrt("self", [](Bprop& g) { return kSlices.fill(g, g.dout, 0); })
      .wrt("source", [](Bprop& g) { return kSlices.read(g, g.dout); })
      // A mask counts a repeated index once.
      .wrt("value",
           [](Bprop& g) { return where(ne(kSlices.fill(g, zeros_like(g.out), 1), 0), g.dout, 0); });
  rules.define("index_add").wrt("self", pass_through).wrt("source", [](Bprop& g) {
    return kSlices.read(g, g.dout) * conj(g["alpha"]);
  });
  rules.define("index_reduce").wrt_all({"self", "source"}, [](Bprop& g) {
    return reduced_gradients(g, kSlices);
  });
}

void define_masks(Registry& rules) {
  rules.define("masked_select").wrt("self", [](Bprop& g) {
    return zeros_like(g["self"]).call("masked_scatter", {g["mask"], g.dout});
  });
  rules.define("masked_scatter")
      .wrt("self", [](Bprop& g) { return where(g["mask"], 0, g.dout); })
      .wrt("source", [](Bprop& g) {
        return g.dout.call("masked_scatter_backward", {g["mask"], g["source"].sizes()});
      });
  rules.define("masked_scatter_backward").wrt("grad_output", [](Bprop& g) {
    return zeros_like(g["grad_output"]).call("masked_scatter", {g["mask"], g.dout});
  });
}

}  // namespace

void define_indexing(Registry& rules) {
  define_subscripts(rules);
  define_gathers(rules);
  define_slices(rules);
  define_masks(rules);
  define_embeddings(rules);
}

}  // namespace anf::rules
