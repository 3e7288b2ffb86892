// What a call can name besides a graph. `ops` creates these, and they live as long as the process.
#pragma once

#include "ir/traits.h"
#include "ir/value.h"

namespace anf {

// Zero absorbs: an Aten, Number, Size or Callback call with a zero operand gives zero. Rules are
// linear in their sensitivity, so this is all that it takes to skip a bprop at run time.
enum class Op : uint8_t {
  Aten,         // An operator of PyTorch's dispatcher.
  Number,       // num.add(a, b) and so on, as Python computes them.
  Size,         // size(x, dim)
  Bind,         // bind(x, symbol, dim) gives a symbol the value of an int, or of a tensor's size
  Tuple,        // tuple(a, b, ...)
  GetItem,      // getitem(tuple, i)
  Switch,       // switch(c, a, b) = a if c else b
  Place,        // place(i, x, n) = a tuple of n zeros, but for x at i
  After,        // after(x, y) = x, once y has been computed
  Closure,      // closure(code, captures...) = a list of these, whose gradient is an env
  EnvSet,       // env_set(env, key, x) adds x at that position. The empty env is zero.
  EnvGet,       // env_get(env, key) reads a position of an env or of a closure, or gives zero
  Accumulate,   // accumulate(a, b) = a + b, for sensitivities of one type
  Materialize,  // materialize(d, dense) = d, or `dense` if d is zero
  Attach,       // attach(x, history) = x, with its gradient going to `history`
  WithRule,     // with_rule(rule, values, inputs, saved) = values, differentiated by `rule`
  Grad,         // grad(ys, xs, douts), as torch.autograd.grad
  Jvp,          // jvp(ys, xs, tangents). See ops/marks.h for this and the next two.
  SampleOf,     // sample_of(batch, size, level)
  BatchOf,      // batch_of(y, size, level)
  Callback,     // callback(function, args...) calls out of the VM
  Fail,         // fail(message, d) raises, unless d is zero
  Invoke,       // invoke(f, args...) = f(args...). See ops/control.h for this and the next three.
  Branch,       // branch(c, f, g, args...) = f(args...) if c else g(args...)
  SwitchLayer,  // switch_layer(i, f0, f1, ..., args...) = fi(args...)
  Loop,         // loop(f, carries..., invariants...) repeats f while the first carry is true
  ListAdd,     // list_add(list, i, xs...) adds xs to the entries from i on. The empty list is zero.
  ListGet,     // list_get(list, i, n) = the n entries from i on, with zeros past the end
  ListSize,    // list_size(list)
  ListStack,   // list_stack(list, dim, sizes) = a tensor of these sizes, whose slices are entries
  ListUnbind,  // list_unbind(x, dim) = the list of x's slices
  WriteAt,     // write_at(whole, how, ...) changes a part. See ops/updates.h for this and the next.
  AddAt,       // add_at(sum, sizes, how, ...) adds to a part
  Stop,        // stop(x) = x, as a tensor of its own with no gradient
  Present,     // present(tuple, i) = whether that gradient is there
  Exit,        // exit(unless, number, values) leaves the VM with these, if `unless` is false
  KeepDraws,   // keep_draws(is_on) = the list of the results of the draws since it was last on
  RepeatDraws,  // repeat_draws(list) has later draws give its entries in turn, until it gets None
};

struct Argument {
  std::string name;
  std::optional<Value> default_value;
  bool is_tensor = false;  // Or an optional one, or a list of them.
  bool is_written = false;
};

struct Primitive {
  Op op = Op::Aten;
  std::string name;   // "mul.Tensor"
  std::string label;  // "mul": the shortest name that finds it.
  std::vector<Argument> arguments;
  bool is_variadic = false;
  // Takes a token after its arguments, and is never merged, recomputed or reordered.
  bool has_effect = false;
  bool is_random = false;
  bool is_view = false;  // The result shares the first argument's memory.
  bool writes = false;
  // For the functional form of an operator that writes: that operator, which is run on copies.
  const Primitive* in_place = nullptr;
  int results = 1;  // More than one make a tuple.
  Traits traits;

  // Whether a replay must not run it again: it draws, or is called only for its effect.
  bool happens_once() const { return op == Op::Aten && (is_random || results == 0); }

  // The position of a named argument, or -1.
  int position(std::string_view argument) const {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].name == argument) return static_cast<int>(i);
    }
    return -1;
  }
};

}  // namespace anf
