// What the compiler asks of the program that embeds it, which is usually Python.
#pragma once

#include <mutex>

#include "ir/graph.h"

namespace c10 {
struct IValue;
}

namespace anf {

// A function outside the VM.
class Callback : public Object {
 public:
  virtual c10::IValue call(const std::vector<c10::IValue>& arguments) const = 0;

  // Its bprop: (arguments..., dout) -> one gradient for each argument, None where not needed.
  virtual std::shared_ptr<const Callback> vjp(const std::vector<bool>& needs) const = 0;
};

// Its virtual methods may take the GIL, so they are never called under a lock of ours.
class Host {
 public:
  virtual ~Host() = default;

  // The result of an ATen call that has no shape function, or Any. Answers are cached.
  Type infer(const Primitive& primitive, std::span<const Type> operands);

  // An operator as a callback that PyTorch differentiates, or null if that can't be had.
  virtual std::shared_ptr<const Callback> native(const Primitive& primitive,
                                                 const Origin& origin) = 0;

  // Called now and then by a long run. Throws to stop it.
  virtual void poll() = 0;

 protected:
  virtual Type ask(const Primitive& primitive, std::span<const Type> operands) = 0;

 private:
  std::mutex mutex_;
  std::unordered_map<Type, Type, Hash> answers_;
};

}  // namespace anf
