// Operators that make, copy or overwrite a tensor, and those that have no gradient.
#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

void define_copies(Registry& rules) {
  rules
      .define({"alias", "alias_copy", "clone", "_lazy_clone", "_to_copy", "lift", "lift_fresh",
               "lift_fresh_copy", "resolve_conj", "resolve_neg", "_pin_memory"})
      .wrt("self", pass_through);

  flat_in(rules.define({"copy", "fill.Scalar", "fill.Tensor", "zero"}), {"self"})
      .wrt("src", pass_through)
      .wrt("value", pass_through);
}

void define_draws(Registry& rules) {
  flat_in(
      rules.define({"bernoulli", "bernoulli.p", "bernoulli.Tensor", "poisson",
                    "normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor",
                    "functional::bernoulli_.float", "functional::bernoulli_.Tensor",
                    "functional::cauchy_", "functional::exponential_", "functional::geometric_",
                    "functional::log_normal_", "functional::normal_", "functional::random_",
                    "functional::random_.from", "functional::random_.to", "functional::uniform_"}),
      {"self", "p", "mean", "std"});

  rules.not_differentiable({"rand", "rand_like", "randn", "randn_like", "randint", "randint.low",
                            "randint_like", "randint_like.low_dtype", "randperm", "multinomial"});
}

void define_constants(Registry& rules) {
  rules.not_differentiable({"empty.memory_format", "empty_strided", "zeros", "ones", "full",
                            "scalar_tensor", "arange", "arange.start", "arange.start_step", "eye",
                            "eye.m", "tril_indices", "triu_indices"});
  rules.not_differentiable({"empty_like", "zeros_like", "ones_like", "full_like", "new_empty",
                            "new_empty_strided", "new_zeros", "new_ones", "new_full"});
  rules.not_differentiable({"detach", "detach_copy", "view.dtype", "view_copy.dtype", "histc",
                            "_local_scalar_dense", "equal", "allclose"});
}

// Their results are booleans or integers.
void define_discrete(Registry& rules) {
  rules.not_differentiable({"eq.Tensor", "eq.Scalar", "ne.Tensor", "ne.Scalar", "lt.Tensor",
                            "lt.Scalar", "le.Tensor", "le.Scalar", "gt.Tensor", "gt.Scalar",
                            "ge.Tensor", "ge.Scalar"});
  rules.not_differentiable({"logical_and", "logical_or", "logical_xor", "logical_not", "isnan",
                            "isinf", "isposinf", "isneginf", "signbit", "isin.Tensor_Tensor",
                            "isin.Tensor_Scalar", "isin.Scalar_Tensor"});
  rules.not_differentiable({"any", "any.dim", "any.dims", "all", "all.dim", "all.dims", "argmax",
                            "argmin", "count_nonzero", "count_nonzero.dim_IntList"});
  rules.not_differentiable({"nonzero", "nonzero_static", "searchsorted.Tensor",
                            "searchsorted.Scalar", "bucketize.Tensor", "bucketize.Scalar"});
}

}  // namespace

void define_factories(Registry& rules) {
  define_copies(rules);
  define_draws(rules);
  define_constants(rules);
  define_discrete(rules);
}

}  // namespace anf::rules
