// What the compiler asks of the program that embeds it, which is usually Python.
#pragma once

#include <chrono>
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

// Functions that the host has compiled. They last as long as this does.
class MachineCode {
 public:
  virtual ~MachineCode() = default;
  virtual const uintptr_t* addresses() const = 0;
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

  // The width of the vectors that `compile` can make code for, or 0 if it can make none.
  virtual int vector_bytes() { return 0; }
  // A host that has no compiler at all leaves generated code to the interpreter. One whose compiler
  // can't serve this machine would rather have ATen.
  virtual bool runs_generated_code() { return true; }
  // The array `kernels` of a module of LLVM IR, or null if that can't be had.
  virtual std::shared_ptr<const MachineCode> compile(const std::string& /*llvm_ir*/) {
    return nullptr;
  }

  // Called now and then by a long run. Throws to stop it.
  virtual void poll() = 0;

  // Told of each plan. `change` says why an earlier one would not do, if there is one.
  virtual void planned(const std::string& /*name*/, const std::string& /*change*/,
                       double /*seconds*/) {}

 protected:
  virtual Type ask(const Primitive& primitive, std::span<const Type> operands) = 0;

 private:
  std::mutex mutex_;
  std::unordered_map<Type, Type, Hash> answers_;
};

// Times the making of a plan, for a host that may be null.
class PlanTimer {
 public:
  PlanTimer(Host* host, std::string name, std::string change)
      : host_(host), name_(std::move(name)), change_(std::move(change)) {}

  void report() const {
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start_;
    if (host_) host_->planned(name_, change_, taken.count());
  }

 private:
  Host* host_;
  std::string name_, change_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace anf
