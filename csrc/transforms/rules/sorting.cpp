// Operators that give (values, indices). Each value's gradient goes to the element that it names.
#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

Rule::Formula sent_back_by(const char* scatter) {
  return [scatter](Bprop& g) {
    const Expr x = g["self"];
    const bool dropped = g.has("keepdim") && !g["keepdim"].boolean() && x.rank() > 0;
    const auto aligned = [&](const Expr& result) {
      return dropped ? result.call("unsqueeze", {g["dim"]}) : result;
    };
    return zeros_like(x).call(scatter, {g["dim"], aligned(g.out[1]), aligned(g.dout[0])});
  };
}

}  // namespace

void define_sorting(Registry& rules) {
  rules
      .define({"sort", "sort.stable", "topk", "kthvalue", "mode", "max.dim", "min.dim",
               "median.dim", "nanmedian.dim"})
      .only_results({0})
      .wrt("self", sent_back_by("scatter.src"));

  // A running extremum names one element many times.
  rules.define({"cummax", "cummin"}).only_results({0}).wrt("self", sent_back_by("scatter_add"));
}

}  // namespace anf::rules
