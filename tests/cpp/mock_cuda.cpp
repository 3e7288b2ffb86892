#include "mock_cuda.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>
#include <torch/library.h>
#include <ucontext.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <regex>

namespace anf::testing::mock_cuda {
namespace {

using kernels::cuda::kBlockThreads;

// It includes no header, which keeps a build to a few hundredths of a second.
constexpr const char* kShim = R"(
#define __global__
#define __device__
#define __shared__ static
#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
extern "C" {
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(erf)
UNARY(sin) UNARY(cos) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(tan) UNARY(asin) UNARY(acos)
UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(atanh) UNARY(exp2) UNARY(log2) UNARY(log10) UNARY(erfc)
UNARY(lgamma) BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod)
struct { unsigned x; } threadIdx, blockIdx;
void (*__syncthreads)();
}
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static double rsqrt(double x) { return 1 / sqrt(x); }
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
template <class... A> struct Call { Call(void (*f)(A...), A... arguments) { f(arguments...); } };
template <class... A> void call(void (*f)(A...), void** at) { Call<A...>{f, *(A*)*at++...}; }
)";

constexpr int kFailure = 2;
int status(const char* function) { return state().failing == function ? kFailure : 0; }

// NVRTC. The "machine code" is the name of a shared library.

struct Program {
  std::string source, file;
};

int compile(Program* program, int, const char* const* options) {
  state().sources.push_back(program->source);
  state().target = options[0];
  if (const int failure = status("nvrtcCompileProgram")) return failure;
  static int count = 0;
  const std::string stem = "anf_" + std::to_string(getpid()) + "_" + std::to_string(++count);
  program->file = std::filesystem::temp_directory_path() / (stem + ".so");
  std::string text = kShim + program->source;
  const std::regex header(R"(__global__ void (\w+))");
  const std::string& source = program->source;
  for (std::sregex_iterator at(source.begin(), source.end(), header), end; at != end; ++at) {
    text += at->format("extern \"C\" void call_$1(void** at) { call($1, at); }\n");
  }
  const std::string command =
      "${CXX:-c++} -x c++ -std=c++17 -ffp-contract=off -shared -fPIC -nostdlib -o '" +
      program->file + "' -";
  FILE* compiler = popen(command.c_str(), "w");  // NOLINT(bugprone-command-processor)
  fputs(text.c_str(), compiler);
  return pclose(compiler);
}

// The driver.

struct Function {
  void (*call)(void**);
  unsigned *thread, *block;
  bool has_barriers;
};

struct Module {
  void* library;
  bool has_barriers;
  std::deque<Function> functions;
};

// Each thread runs until it reaches a barrier, and then the next one does.
class Block {
 public:
  static void run(const Function& function, void** arguments) {
    static Block block;
    current = &block;
    block.start(function, arguments);
    for (int done = 0; done == 0;) {
      for (unsigned i = 0; i < kBlockThreads; ++i) {
        *function.thread = state().runs_backwards ? kBlockThreads - 1 - i : i;
        if (function.has_barriers) {
          swapcontext(&block.scheduler_, &block.fibers_[*function.thread]);
        } else {
          thread();
        }
      }
      done = std::exchange(block.finished_, 0);
      TORCH_CHECK(done == 0 || done == kBlockThreads, "some threads have missed a barrier");
    }
  }

  static void barrier() {
    swapcontext(&current->fibers_[*current->function_->thread], &current->scheduler_);
  }

 private:
  static constexpr size_t kStackBytes = 1 << 16;

  static void thread() {
    current->function_->call(current->arguments_);
    ++current->finished_;
  }

  void start(const Function& function, void** arguments) {
    function_ = &function;
    arguments_ = arguments;
    for (size_t i = 0; function.has_barriers && i < kBlockThreads; ++i) {
      getcontext(&fibers_[i]);
      fibers_[i].uc_stack = {.ss_sp = &stacks_[i * kStackBytes], .ss_size = kStackBytes};
      fibers_[i].uc_link = &scheduler_;
      makecontext(&fibers_[i], thread, 0);
    }
  }

  static inline Block* current = nullptr;
  const Function* function_ = nullptr;
  void** arguments_ = nullptr;
  int finished_ = 0;
  ucontext_t scheduler_{};
  std::vector<ucontext_t> fibers_{kBlockThreads};
  std::vector<char> stacks_ = std::vector<char>(kBlockThreads * kStackBytes);
};

int primary_context = 0;
thread_local std::vector<void*> contexts;

int in_context(const char* function) {
  return !contexts.empty() && contexts.back() == &primary_context ? status(function) : kFailure;
}

int load(Module** module, const char* file) {
  void* library = in_context("cuModuleLoadData") == 0 ? dlopen(file, RTLD_NOW) : nullptr;
  std::filesystem::remove(file);
  if (library == nullptr) return kFailure;
  *static_cast<void (**)()>(dlsym(library, "__syncthreads")) = Block::barrier;
  *module = new Module{library, state().sources.back().find("__sync") != std::string::npos};
  ++state().modules;
  return 0;
}

int unload(Module* module) {
  if (const int failure = in_context("cuModuleUnload")) return failure;
  dlclose(module->library);
  delete module;
  --state().modules;
  return 0;
}

int get_function(Function** function, Module* module, const char* name) {
  void* call = dlsym(module->library, (std::string("call_") + name).c_str());
  *function = &module->functions.emplace_back(
      Function{reinterpret_cast<void (*)(void**)>(call),
               static_cast<unsigned*>(dlsym(module->library, "threadIdx")),
               static_cast<unsigned*>(dlsym(module->library, "blockIdx")), module->has_barriers});
  return call == nullptr ? kFailure : in_context("cuModuleGetFunction");
}

int launch(Function* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
           unsigned, unsigned, void* stream, void** arguments, void**) {
  if (threads != kBlockThreads || in_context("cuLaunchKernel") != 0) return kFailure;
  ++state().launches;
  state().launch_stream = reinterpret_cast<int64_t>(stream);
  for (unsigned i = 0; i < (state().runs_last_block ? 1 : blocks); ++i) {
    *function->block = state().runs_backwards || state().runs_last_block ? blocks - 1 - i : i;
    Block::run(*function, arguments);
  }
  return 0;
}

// PyTorch's side: a current stream, and memory.

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, device, state().stream);
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());  // NOLINT(performance-no-int-to-ptr)
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<c10::Device> device, std::optional<bool>) {
  TORCH_CHECK(device == kDevice, "memory was asked of another device");
  const at::Tensor memory = at::detail::empty_strided_cpu(sizes, strides, dtype.value());
  std::memset(memory.mutable_data_ptr(), 0xff, memory.storage().nbytes());  // NaN
  return on_device(memory);
}

// Any other operator runs on the host. As on a real device, it takes no CPU tensor but a number.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (auto at = stack->end() - op.schema().arguments().size(); at != stack->end(); ++at) {
    if (at->isDevice()) *at = c10::Device(c10::kCPU);
    if (!at->isTensor() || !at->toTensor().defined()) continue;
    TORCH_CHECK(at->toTensor().is_cuda() || at->toTensor().dim() == 0, "a CPU tensor has reached ",
                op.operator_name());
    if (at->toTensor().is_cuda()) *at = on_host(at->toTensor());
  }
  op.callBoxed(stack);
  for (auto at = stack->end() - op.schema().returns().size(); at != stack->end(); ++at) {
    if (at->isTensor() && at->toTensor().defined()) *at = on_device(at->toTensor());
  }
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool) {
  on_host(to).copy_(on_host(from));
  return to;
}

TORCH_LIBRARY_IMPL(aten, CUDA, operators) {
  operators.impl("empty_strided", empty_strided);
  operators.impl("copy_", copy);
}

TORCH_LIBRARY_IMPL(_, CUDA, operators) {
  operators.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

at::Tensor alias(const at::Tensor& tensor, c10::Device device, c10::DispatchKey key) {
  c10::DataPtr memory(
      tensor.storage().mutable_data(), new c10::Storage(tensor.storage()),
      [](void* storage) { delete static_cast<c10::Storage*>(storage); }, device);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(memory), c10::GetCPUAllocator(),
                       true);
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
  return result;
}

}  // namespace

State& state() {
  static State state;
  return state;
}

kernels::cuda::Library library() {
  static constexpr auto kAny = [](auto function) { return reinterpret_cast<void*>(+function); };
  static constexpr auto kPut = [](auto* to, auto value) { return *to = value, 0; };
  static const std::map<std::string_view, void*> functions = {
      {"nvrtcCreateProgram", kAny([](Program** to, const char* source, const char*, int, void*,
                                     void*) { return kPut(to, new Program{source}); })},
      {"nvrtcCompileProgram", kAny(compile)},
      {"nvrtcDestroyProgram", kAny([](Program** program) { return delete *program, 0; })},
      {"nvrtcGetProgramLogSize", kAny([](Program*, size_t* to) { return kPut(to, 8); })},
      {"nvrtcGetProgramLog", kAny([](Program*, char* to) { return strcpy(to, "the log"), 0; })},
      {"nvrtcGetCUBINSize", kAny([](Program* p, size_t* to) { return kPut(to, p->file.size()); })},
      {"nvrtcGetCUBIN", kAny([](Program* p, char* to) { return p->file.copy(to, SIZE_MAX), 0; })},
      {"nvrtcGetErrorString", kAny([](int) { return "no luck"; })},
      {"cuInit", kAny([](unsigned) { return status("cuInit"); })},
      {"cuGetErrorString", kAny([](int, const char** to) { return kPut(to, "no luck"); })},
      {"cuDeviceGet", kAny([](int* to, int ordinal) { return kPut(to, ordinal); })},
      {"cuDeviceGetAttribute",
       kAny([](int* to, int which, int) { return kPut(to, which == 75 ? 8 : 6); })},
      {"cuDevicePrimaryCtxRetain", kAny([](void** to, int device) {
         return device == kDevice.index() ? kPut(to, &primary_context) : kFailure;
       })},
      {"cuCtxPushCurrent_v2", kAny([](void* context) { return contexts.push_back(context), 0; })},
      {"cuCtxPopCurrent_v2", kAny([](void**) { return contexts.pop_back(), 0; })},
      {"cuModuleLoadData", kAny(load)},
      {"cuModuleUnload", kAny(unload)},
      {"cuModuleGetFunction", kAny(get_function)},
      {"cuLaunchKernel", kAny(launch)},
  };
  return [](const char* name) { return functions.contains(name) ? functions.at(name) : nullptr; };
}

at::Tensor on_device(const at::Tensor& tensor) {
  return alias(tensor, kDevice, c10::DispatchKey::CUDA);
}

at::Tensor on_host(const at::Tensor& tensor) {
  return alias(tensor, c10::kCPU, c10::DispatchKey::CPU);
}

}  // namespace anf::testing::mock_cuda
