#include "mock_cuda.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>
#include <torch/library.h>
#include <ucontext.h>
#include <unistd.h>

#include <bit>
#include <deque>
#include <filesystem>
#include <map>
#include <set>

namespace anf::testing::mock_cuda {
namespace {

// It includes no header, which keeps a build short.
constexpr const char* kShim = R"(
#define __global__
#define __device__
#define __noinline__
#define __launch_bounds__(threads)
#define __shared__ static
#define UNARY(name) extern "C" { float name##f(float); double name(double); } \
  static float name(float x) { return name##f(x); }
#define BINARY(name) extern "C" { float name##f(float, float); double name(double, double); } \
  static float name(float x, float y) { return name##f(x, y); }
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(erf) UNARY(erfc) UNARY(sin) UNARY(cos)
UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(atanh) UNARY(exp2)
UNARY(log2) UNARY(log10) UNARY(lgamma) BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod)
extern "C" {
float fmaf(float, float, float);
double fma(double, double, double);
struct { unsigned x; } threadIdx, blockIdx;
void (*__syncthreads)();
int *atomics, *asserts;
}
#define __assertfail(...) ++*asserts
#define __int_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_int(x) __builtin_bit_cast(int, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#define __double_as_longlong(x) __builtin_bit_cast(long long, x)
template <class T> void atomicAdd(T* to, T x) { *to += x, ++*atomics; }
template <class W> int call(void (*f)(W), void* words) { return words ? f(*(W*)words), 0 : sizeof(W); }
)";

constexpr int kFailure = 2;
constexpr uint64_t kTag = uint64_t{0x7dea} << 48;

int status(const char* function) { return state().failing == function ? kFailure : 0; }

uint64_t without_tag(uint64_t word) { return word >> 48 == kTag >> 48 ? word ^ kTag : word; }

// NVRTC. The "machine code" is a shared library, and "PTX" is one too.

struct Program {
  std::string source, code;
  bool is_ptx = false;
};

std::string new_file() {
  static int count = 0;
  return std::filesystem::temp_directory_path() /
         ("anf_" + std::to_string(getpid()) + "_" + std::to_string(++count) + ".so");
}

int compile(Program* program, const char* target) {
  state().sources.push_back(program->source);
  state().target = target;
  if (const int failure = status("nvrtcCompileProgram")) return failure;
  program->is_ptx = state().target.find("compute_") != std::string::npos;
  program->code = new_file();
  std::string text = kShim + program->source;
  for (int i = 0;; ++i) {
    const std::string name = "anf_kernel" + std::to_string(i);
    if (program->source.find(name + "(") == std::string::npos) break;
    text += "extern \"C\" int call_" + name + "(void* at) { return call(" + name + ", at); }\n";
  }
  const std::string command =
      "${CXX:-c++} -x c++ -std=c++17 -ffp-contract=off -shared -fPIC -nostdlib -o '" +
      program->code + "' - -lm -lgcc";
  FILE* compiler = popen(command.c_str(), "w");  // NOLINT(bugprone-command-processor)
  fputs(text.c_str(), compiler);
  return pclose(compiler);
}

// The driver.

struct Function {
  int (*call)(void* words);  // With null, it gives their count of bytes.
  unsigned *thread, *block;
};

// Each thread runs until it reaches a barrier, and then the next one does.
class Block {
 public:
  // Says whether every thread came to every barrier.
  static bool run(const Function& function, unsigned threads, void* words) {
    static Block block;
    current = &block;
    block.function_ = &function;
    block.words_ = words;
    block.has_missed_ = false;
    for (bool is_first = true;; is_first = false) {
      block.finished_ = 0;
      for (unsigned i = 0; i < threads; ++i) {
        *function.thread = state().runs_backwards ? threads - 1 - i : i;
        // If the first thread has met no barrier, the rest need no fibers.
        block.is_in_fiber_ = !is_first || block.finished_ == 0;
        block.is_in_fiber_ ? block.resume(is_first) : thread();
      }
      if (block.finished_ > 0) return block.finished_ == threads && !block.has_missed_;
    }
  }

  static void barrier() {
    current->has_missed_ |= !current->is_in_fiber_;
    if (current->is_in_fiber_)
      swapcontext(&current->fibers_[*current->function_->thread], &current->scheduler_);
  }

 private:
  static constexpr size_t kMostThreads = 256, kStackBytes = 1 << 18;

  static void thread() {
    current->function_->call(current->words_);
    ++current->finished_;
  }

  void resume(bool starts) {
    const unsigned i = *function_->thread;
    if (starts) {
      getcontext(&fibers_.at(i));
      fibers_[i].uc_stack = {.ss_sp = &stacks_[i * kStackBytes], .ss_size = kStackBytes};
      fibers_[i].uc_link = &scheduler_;
      makecontext(&fibers_[i], thread, 0);
    }
    swapcontext(&scheduler_, &fibers_[i]);
  }

  static inline Block* current = nullptr;
  const Function* function_ = nullptr;
  void* words_ = nullptr;
  unsigned finished_ = 0;
  bool is_in_fiber_ = false, has_missed_ = false;
  ucontext_t scheduler_{};
  std::vector<ucontext_t> fibers_{kMostThreads};
  std::unique_ptr<char[]> stacks_ =
      std::make_unique_for_overwrite<char[]>(kMostThreads * kStackBytes);
};

int primary_context = 0;
thread_local std::vector<void*> contexts;

int in_context(const char* function) {
  return !contexts.empty() && contexts.back() == &primary_context ? status(function) : kFailure;
}

int load(void** module, const char* file) {
  *module = in_context("cuModuleLoadData") == 0 ? dlopen(file, RTLD_NOW) : nullptr;
  std::filesystem::remove(file);
  if (*module == nullptr) return kFailure;
  *static_cast<void (**)()>(dlsym(*module, "__syncthreads")) = Block::barrier;
  *static_cast<int**>(dlsym(*module, "atomics")) = &state().atomics;
  *static_cast<int**>(dlsym(*module, "asserts")) = &state().asserts;
  ++state().modules;
  return 0;
}

int get_function(Function** function, void* module, const char* name) {
  static std::deque<Function> functions;
  void* call = dlsym(module, (std::string("call_") + name).c_str());
  *function = &functions.emplace_back(Function{reinterpret_cast<int (*)(void*)>(call),
                                               static_cast<unsigned*>(dlsym(module, "threadIdx")),
                                               static_cast<unsigned*>(dlsym(module, "blockIdx"))});
  return call == nullptr ? kFailure : in_context("cuModuleGetFunction");
}

int launch(const Function& function, unsigned blocks, unsigned threads, const void* parameter) {
  std::vector<uint64_t> words(function.call(nullptr) / sizeof(uint64_t));
  std::memcpy(words.data(), parameter, function.call(nullptr));
  for (uint64_t& word : words) {
    const bool is_host_address = word >> 40 != 0 && word >> 48 == 0;
    if (is_host_address && !state().takes_host_memory) return kFailure;
    word = without_tag(word);
  }
  if (blocks == 0 || in_context("cuLaunchKernel") != 0) return kFailure;
  ++state().launches;
  for (unsigned i = 0; i < (state().runs_last_block ? 1 : blocks); ++i) {
    *function.block = state().runs_backwards || state().runs_last_block ? blocks - 1 - i : i;
    if (!Block::run(function, threads, words.data())) return kFailure;
  }
  return 0;
}

// PyTorch's side: devices, a current stream, and memory.

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, device, state().stream);
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());  // NOLINT(performance-no-int-to-ptr)
  }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Autograd's engine takes only the accelerator that torch was built for.
struct CUDAHooks : at::CUDAHooksInterface {
  explicit CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return index == kDevice.index(); }
};

using at::CUDAHooksRegistry;
using at::RegistererCUDAHooksRegistry;
REGISTER_CUDA_HOOKS(CUDAHooks);

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<c10::Device> device, std::optional<bool>) {
  TORCH_CHECK(device == kDevice || !device.value().has_index(),
              "memory was asked of another device");
  const at::Tensor memory =
      at::detail::empty_strided_cpu(sizes, strides, c10::dtype_or_default(dtype));
  if (memory.numel() > 0) std::memset(memory.mutable_data_ptr(), 0xff, memory.storage().nbytes());
  return on_device(memory);  // Its floats are NaN.
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> is_pinned, std::optional<at::MemoryFormat> format) {
  const at::TensorBase model = at::detail::empty_cpu(sizes, at::kByte, false, format);
  return empty_strided(sizes, model.strides(), dtype, layout, device, is_pinned);
}

// Those whose results the host must see, or whose sizes hang on elements.
bool waits(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  static const std::set<std::string> kNames = {"aten::_local_scalar_dense", "aten::equal"};
  const auto has_mask = [](const c10::IValue& x) {
    return x.isList() && std::ranges::any_of(x.toListRef(), [](const c10::IValue& index) {
             return index.isTensor() && index.toTensor().defined() &&
                    index.toTensor().scalar_type() == at::kBool;
           });
  };
  const std::string& name = op.schema().name();
  if (name.find("index") != std::string::npos) return std::ranges::any_of(arguments, has_mask);
  return kNames.contains(name) || op.hasTag(at::Tag::dynamic_output_shape);
}

// As on a real device, an operator takes no CPU tensor but a number or an index.
c10::IValue moved(const c10::IValue& value, bool to_device, const std::string& name) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, moved(list.get(i), to_device, "index"));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  const at::Tensor& tensor = value.toTensor();
  if (to_device) return on_device(tensor);
  TORCH_CHECK(tensor.is_cuda() || tensor.dim() == 0 || name == "index", "a CPU tensor has reached ",
              name);
  return tensor.is_cuda() ? on_host(tensor) : tensor;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::vector<c10::IValue> given = torch::jit::pop(*stack, schema.arguments().size());
  ++state().operators;
  state().waits += waits(op, given) ? 1 : 0;
  torch::jit::Stack arguments;
  for (const c10::IValue& x : given) arguments.push_back(moved(x, false, schema.name()));
  torch::jit::Stack results = arguments;
  op.callBoxed(&results);
  std::vector<c10::IValue> written;
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (!alias || !alias->isWrite() || !given[i].isTensor()) continue;
    const at::Tensor& tensor = written.emplace_back(given[i]).toTensor();
    const at::Tensor& now = arguments[i].toTensor();
    if (now.storage().data() != on_host(tensor).storage().data())  // It has been resized.
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(on_device(now).storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(now.sizes(), now.strides(),
                                                        now.storage_offset());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const c10::AliasInfo* alias = schema.returns()[i].alias_info();
    stack->push_back(alias && alias->isWrite() ? written.at(i) : moved(results[i], true, ""));
  }
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool) {
  ++state().operators;
  state().waits += to.is_cuda() != from.is_cuda() ? 1 : 0;
  on_host(to).copy_(on_host(from));
  return to;
}

TORCH_LIBRARY_IMPL(aten, CUDA, operators) {
  operators.impl("empty_strided", empty_strided);
  operators.impl("empty.memory_format", empty);
  operators.impl("copy_", copy);
  operators.impl("as_strided", at::native::as_strided_tensorimpl);
  operators.impl("view", at::native::view);
  operators.impl("_reshape_alias", at::native::_reshape_alias);
  operators.impl("unfold", at::native::unfold);
}

TORCH_LIBRARY_IMPL(_, CUDA, operators) {
  operators.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

at::Tensor alias(const at::Tensor& tensor, c10::Device device, c10::DispatchKey key) {
  uint64_t address = without_tag(reinterpret_cast<uintptr_t>(tensor.storage().mutable_data()));
  if (address != 0 && device.is_cuda()) address |= kTag;
  c10::DataPtr memory(
      std::bit_cast<void*>(address), new c10::Storage(tensor.storage()),
      [](void* storage) { delete static_cast<c10::Storage*>(storage); }, device);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(memory), c10::GetCPUAllocator(),
                       true);
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

template <class To, class From>
int put(To* to, From value) {
  *to = value;
  return 0;
}

int size_of(const Program* program, size_t* to, bool is_ptx) {
  return put(to, program->is_ptx == is_ptx ? program->code.size() : 0);
}

int copy_code(const Program* program, char* to, bool is_ptx) {
  if (program->is_ptx == is_ptx) program->code.copy(to, SIZE_MAX);
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
#pragma GCC visibility push(default)
extern "C" {
int nvrtcCreateProgram(void** to, const char* source, const char*, int, void*, void*) {
  return put(to, new Program{source});
}
int nvrtcCompileProgram(void* program, int, const char* const* options) {
  return compile(static_cast<Program*>(program), options[0]);
}
int nvrtcDestroyProgram(void** program) { return delete static_cast<Program*>(*program), 0; }
int nvrtcGetProgramLogSize(void*, size_t* to) { return put(to, 8); }
int nvrtcGetProgramLog(void*, char* to) { return std::memcpy(to, "the log", 8), 0; }
int nvrtcGetCUBINSize(void* x, size_t* to) { return size_of(static_cast<Program*>(x), to, false); }
int nvrtcGetCUBIN(void* x, char* to) { return copy_code(static_cast<Program*>(x), to, false); }
int nvrtcGetPTXSize(void* x, size_t* to) { return size_of(static_cast<Program*>(x), to, true); }
int nvrtcGetPTX(void* x, char* to) { return copy_code(static_cast<Program*>(x), to, true); }
int nvrtcGetNumSupportedArchs(int* to) { return put(to, 3); }
int nvrtcGetSupportedArchs(int* to) { return std::ranges::copy(std::array{80, 86, 90}, to), 0; }
const char* nvrtcGetErrorString(int) { return "no luck"; }

int cuInit(unsigned) { return status("cuInit"); }
int cuGetErrorString(int, const char** to) { return put(to, "no luck"); }
int cuDeviceGet(int* to, int ordinal) { return put(to, ordinal); }
int cuDeviceGetAttribute(int* to, int which, int) {
  return put(to, which == 75 ? state().architecture / 10 : state().architecture % 10);
}
int cuDevicePrimaryCtxRetain(void** to, int device) {
  return device == kDevice.index() ? put(to, &primary_context) : kFailure;
}
int cuCtxPushCurrent_v2(void* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(void**) { return contexts.pop_back(), 0; }
int cuModuleLoadData(void** module, const char* file) { return load(module, file); }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return get_function(reinterpret_cast<Function**>(function), module, name);
}
int cuLaunchKernel(void* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, void* stream, void** parameters, void**) {
  state().launch_stream = reinterpret_cast<int64_t>(stream);
  return launch(*static_cast<Function*>(function), blocks, threads, parameters[0]);
}

// For Python: the counts of sources, launches, operators, waits, atomics and asserts.
void mock_cuda_counts(int* to) {
  const State& x = state();
  const auto sources = static_cast<int>(x.sources.size());
  std::ranges::copy(std::array{sources, x.launches, x.operators, x.waits, x.atomics, x.asserts},
                    to);
}
const char* mock_cuda_source(int position) { return state().sources.at(position).c_str(); }
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

State& state() {
  static State state;
  return state;
}

kernels::cuda::Library library() {
#define NAMED(function)                          \
  {                                              \
    #function, reinterpret_cast<void*>(function) \
  }
  static const std::map<std::string_view, void*> functions = {NAMED(nvrtcCreateProgram),
                                                              NAMED(nvrtcCompileProgram),
                                                              NAMED(nvrtcDestroyProgram),
                                                              NAMED(nvrtcGetProgramLogSize),
                                                              NAMED(nvrtcGetProgramLog),
                                                              NAMED(nvrtcGetCUBINSize),
                                                              NAMED(nvrtcGetCUBIN),
                                                              NAMED(nvrtcGetPTXSize),
                                                              NAMED(nvrtcGetPTX),
                                                              NAMED(nvrtcGetNumSupportedArchs),
                                                              NAMED(nvrtcGetSupportedArchs),
                                                              NAMED(nvrtcGetErrorString),
                                                              NAMED(cuInit),
                                                              NAMED(cuGetErrorString),
                                                              NAMED(cuDeviceGet),
                                                              NAMED(cuDeviceGetAttribute),
                                                              NAMED(cuDevicePrimaryCtxRetain),
                                                              NAMED(cuCtxPushCurrent_v2),
                                                              NAMED(cuCtxPopCurrent_v2),
                                                              NAMED(cuModuleLoadData),
                                                              NAMED(cuModuleGetFunction),
                                                              NAMED(cuLaunchKernel)};
#undef NAMED
  return [](const char* name) { return functions.contains(name) ? functions.at(name) : nullptr; };
}

at::Tensor on_device(const at::Tensor& tensor) {
  return alias(tensor, kDevice, c10::DispatchKey::CUDA);
}

at::Tensor on_host(const at::Tensor& tensor) {
  return alias(tensor, c10::kCPU, c10::DispatchKey::CPU);
}

}  // namespace anf::testing::mock_cuda
