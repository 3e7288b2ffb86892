// Operators that treat each element alike: arithmetic, copies, fills, draws, and Python's numbers.
#include <algorithm>

#include "transforms/vmap/rule.h"

namespace anf::vmap {
namespace {

// Bool, integer, floating or complex.
int category(DType dtype) {
  if (c10::isComplexType(dtype)) return 3;
  return c10::isFloatingType(dtype) ? 2 : dtype != DType::Bool;
}

bool is_selector(const Argument& argument) {
  return argument.name == "condition" || argument.name == "mask";
}

// The dtype that the operands are promoted to. One with no dimensions counts only if its category
// is higher than the others', and a number only if its is higher again.
DType promoted_dtype(const Call& c) {
  std::array<std::optional<DType>, 3> tiers;
  for (const Argument& argument : c.primitive.arguments) {
    const Type& type = c.value(argument.name).type;
    if (is_selector(argument) || !(type.tensor() || (type.is_number() && c.varies(argument.name))))
      continue;
    const DType dtype = type.tensor() ? type.tensor()->dtype : dtype_for(type);
    std::optional<DType>& tier = tiers[!type.tensor() ? 2 : type.tensor()->rank() == 0];
    tier = c10::promoteTypes(tier.value_or(dtype), dtype);
  }
  std::optional<DType> common;
  for (const std::optional<DType>& tier : tiers) {
    if (tier && (!common || category(*tier) > category(*common))) common = tier;
  }
  if (!common) throw NotCovered("it has no operand to promote");
  return *common;
}

Expr filled(const Call& c, const Expr& values) {
  return expand(with_rank(cast(values, c.result.tensor()->dtype), c.result.tensor()->rank()),
                c.sizes_for(c.result));
}

Expr copy_rule(Call& c) {
  const Expr source = c.varies("src") ? with_rank(c.batch("src"), c.rank("self")) : c["src"];
  return c.again({{"self", c.batch("self")}, {"src", source}});
}

// Channels-last is a layout for one rank alone.
Expr alike_rule(Call& c) {
  Changes changes = c.batches();
  constexpr int64_t kPreserve = 1;
  if (c.is_given("memory_format") && c["memory_format"].integer() > kPreserve) {
    changes.emplace_back("memory_format", 0);
  }
  return c.again(changes);
}

// The result takes only its dtype and device from `self`.
Expr new_rule(Call& c) {
  c.gives_shared = true;
  return c.again({{"self", c.batch("self")}});
}

Expr draw_rule(Call& c) {
  if (!c.result.tensor()) throw NotCovered("it has several results");
  // A draw fills a copy with its operand's strides, so a broadcast operand needs memory first.
  return c.again(c.batches([&](const Expr& x) {
    const Expr batch = with_rank(x, c.result.tensor()->rank());
    return batch.tensor().is_dense() ? batch : batch.call("clone");
  }));
}

void define_fills(Rules& rules) {
  rules.define({"clone", "contiguous", "_to_copy", "empty_like", "zeros_like", "ones_like",
                "full_like", "rand_like", "randn_like", "randint_like", "randint_like.low_dtype"},
               alike_rule);
  rules.define({"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}, new_rule);
  rules.define({"copy"}, copy_rule);
  rules.define({"fill.Scalar", "zero"}, on_batches);
  rules.define({"fill.Tensor"}, [](Call& c) {
    return c.as("copy", {{"self", c.batch("self")}, {"src", filled(c, c.batch("value"))}});
  });
  rules.define({"full"}, [](Call& c) { return filled(c, c.batch("fill_value")).call("clone"); });
  rules.define({"masked_fill.Tensor"}, [](Call& c) {
    const int64_t rank = c.result.tensor()->rank();
    const Expr self = with_rank(c.batch("self"), rank);
    return where(with_rank(c.batch("mask"), rank),
                 with_rank(cast(c.batch("value"), self.dtype()), rank), self);
  });
  rules.define({"bernoulli", "bernoulli.p", "bernoulli.Tensor", "poisson", "normal.Tensor_float",
                "normal.float_Tensor", "normal.Tensor_Tensor", "_standard_gamma",
                "functional::bernoulli_.float", "functional::bernoulli_.Tensor",
                "functional::cauchy_", "functional::exponential_", "functional::geometric_",
                "functional::log_normal_", "functional::normal_", "functional::random_",
                "functional::random_.from", "functional::random_.to", "functional::uniform_"},
               draw_rule);
}

// Only what can neither raise nor leave 64 bits. The rest is left to Python's own arithmetic.
void define_numbers(Rules& rules) {
  const auto define = [&](std::string_view name, const char* op, bool takes_bools = false) {
    rules.define({name}, [=](Call& c) {
      const auto is_float = [](const Batched& x) { return x.type.is(Kind::Float); };
      const auto is_plain = [&](const Batched& x) {
        return takes_bools ? x.type.is(Kind::Bool) : x.type.is(Kind::Int) || is_float(x);
      };
      const bool has_float = std::ranges::any_of(c.operands, is_float);
      if (!std::ranges::all_of(c.operands, is_plain) || (name == "num.mul" && !has_float)) {
        throw NotCovered("it needs Python's arithmetic");
      }
      Nodes operands;
      for (const Batched& operand : c.operands) {
        const Expr batch = c.batcher.expr(c.batcher.packed(operand));
        operands.push_back((has_float ? cast(batch, DType::Double) : batch).node());
      }
      return c.batcher.expr(c.batcher.builder.call(op, std::move(operands)));
    });
  };
  define("num.add", "add.Tensor");
  define("num.sub", "sub.Tensor");
  define("num.mul", "mul.Tensor");
  define("num.neg", "neg");
  define("num.abs", "abs");
  define("num.lt", "lt.Tensor");
  define("num.le", "le.Tensor");
  define("num.eq", "eq.Tensor");
  define("num.ne", "ne.Tensor");
  define("num.and", "logical_and", true);
  define("num.or", "logical_or", true);
  define("num.not", "logical_not", true);
  rules.define({"_local_scalar_dense"}, [](Call& c) {
    const Expr values = reshape(c.batch("self").call("detach"), List{c.size()});
    const Expr numbers = cast(values, dtype_for(c.result));
    const Device cpu = c10::kCPU;
    return numbers.device() == cpu ? numbers : numbers.call("_to_copy", {None{}, None{}, cpu});
  });
}

}  // namespace

// A batch of 0-d tensors has a dimension, and so a say in promotion that its samples lack. It is
// cast first, and a shared 0-d tensor is too, since it would lose the say that it has.
Expr elementwise(Call& c) {
  const Type& result = c.result.is(Kind::Tuple) ? c.result.elements()[0] : c.result;
  if (!result.tensor()) throw NotCovered("it gives no tensor");
  const DType common = promoted_dtype(c);
  Changes changes;
  for (const Argument& argument : c.primitive.arguments) {
    const Batched& operand = c.value(argument.name);
    const TensorType* type = operand.type.tensor();
    if (!argument.is_tensor || !(type || operand.varies)) continue;
    Expr x = c.as_is(argument.name);
    if ((!type || type->rank() == 0) && !is_selector(argument)) x = cast(x, common);
    changes.emplace_back(argument.name, operand.varies ? with_rank(x, result.tensor()->rank()) : x);
  }
  return c.again(changes);
}

void define_elementwise(Rules& rules) {
  rules.define({Family::Elementwise}, elementwise);
  rules.define({"complex", "polar", "floor_divide.Scalar", "rsub.Tensor", "_prelu_kernel",
                "hardswish", "hardswish_backward", "hardshrink_backward", "hardsigmoid_backward",
                "hardtanh_backward", "softshrink_backward", "leaky_relu_backward", "elu_backward",
                "mish_backward", "frexp.Tensor"},
               elementwise);
  rules.define({"alias", "detach", "lift_fresh", "_conj", "_neg_view", "resolve_conj",
                "resolve_neg", "real", "imag", "view_as_real", "view_as_complex", "native_dropout",
                "log_sigmoid_forward", "log_sigmoid_backward"},
               on_batches);
  rules.define({"_linalg_check_errors"},
               [](Call& c) { return c.again({{"info", c.batch("info")}, {"is_matrix", false}}); });
  define_fills(rules);
  define_numbers(rules);
}

}  // namespace anf::vmap
