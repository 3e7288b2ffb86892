// The geometry of a reduction, which its gradient has to undo.
#pragma once

#include <algorithm>
#include <numeric>

#include "transforms/rules/terms.h"

namespace anf::rules {

class Reduction {
 public:
  // Of `input`, by the call's `dim` and `keepdim`. No dimensions at all means every one.
  Reduction(const Bprop& g, const Expr& input)
      : input_(input), keepdim_(g.has("keepdim") && g["keepdim"].boolean()) {
    if (g.has("dim") && !g["dim"].is_none()) {
      dims_ = g["dim"].type().is_number() ? std::vector{g["dim"].integer()} : g["dim"].integers();
    }
    if (dims_.empty() || input.rank() == 0) {
      dims_.resize(input.rank());
      std::iota(dims_.begin(), dims_.end(), 0);
    }
    for (int64_t& dim : dims_) dim = input.wrap(dim);
    std::ranges::sort(dims_);
  }

  explicit Reduction(const Bprop& g) : Reduction(g, g["self"]) {}

  // How many elements each result stands for.
  Expr count() const {
    Expr count = Operand(1).in(input_.builder());
    for (int64_t dim : dims_) count = count * input_.size(dim);
    return count;
  }

  // A result or its gradient, shaped to broadcast against the input.
  Expr aligned(Expr result) const {
    if (keepdim_ || std::ssize(dims_) == input_.rank()) return result;
    for (int64_t dim : dims_) result = unsqueeze(result, dim);
    return result;
  }

  Expr spread(const Expr& result) const { return expand(aligned(result), input_.sizes()); }

  // These keep the reduced dimensions.
  Expr total(const Expr& x) const { return sum(x, dims_, true); }
  Expr mean(const Expr& x) const { return dims_.empty() ? x : x.call("mean.dim", {dims_, true}); }

  // What each of the winners gets, when they share dout equally.
  Expr share(const Expr& dout, const Expr& winners) const {
    return aligned(dout) / total(indicator(winners, dout));
  }

 private:
  Expr input_;
  bool keepdim_;
  std::vector<int64_t> dims_;
};

}  // namespace anf::rules
