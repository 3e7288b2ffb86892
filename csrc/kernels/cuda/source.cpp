#include "kernels/cuda/source.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <sstream>

namespace anf::kernels::cuda {
namespace {

using std::string;
using std::to_string;

constexpr const char* kHalves = R"(
struct F16 { unsigned short bits; };
struct BF16 { unsigned short bits; };
#ifdef __CUDA_ARCH__
__device__ float widen(F16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
__device__ F16 to_f16(float x) {
  F16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}
#else
float widen(F16 x) { return __builtin_bit_cast(_Float16, x); }
F16 to_f16(float x) { return __builtin_bit_cast(F16, _Float16(x)); }
#endif
__device__ float widen(BF16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ BF16 to_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  const unsigned rounded = x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
  return {(unsigned short)(rounded >> 16)};
}
)";

// The sum over `count` threads that lie `gap` apart. The one whose lane is 0 gets it.
constexpr const char* kBlockSum = R"(
__device__ double block_sum(double* parts, double x, unsigned lane, unsigned count, unsigned gap) {
  __syncthreads();
  parts[threadIdx.x] = x;
  for (count /= 2; count > 0; count /= 2) {
    __syncthreads();
    if (lane < count) parts[threadIdx.x] += parts[threadIdx.x + count * gap];
  }
  return parts[threadIdx.x];
}
)";

bool is_half(Element element) { return element == Element::F16 || element == Element::BF16; }

string type_name(Element element) {
  return std::array{"float", "double", "bool", "F16", "BF16"}[static_cast<size_t>(element)];
}

string narrowed(const string& value, Element element) {
  if (element == Element::F16) return "to_f16(" + value + ")";
  return (element == Element::BF16 ? "to_bf16" : type_name(element)) + "(" + value + ")";
}

string literal(double value, Element compute) {
  if (compute == Element::F32) value = static_cast<float>(value);
  std::ostringstream text;
  text.imbue(std::locale::classic());
  if (std::isfinite(value)) {
    text << std::hexfloat << value << (compute == Element::F32 ? "f" : "");
  } else {
    text << "__longlong_as_double(" << std::bit_cast<int64_t>(value) << "LL)";
  }
  return text.str();
}

// A, B and C stand for the operands, and F for the suffix of a float function.
const char* pattern(Math math) {
  // clang-format off
  switch (math) {
    case Math::Load: case Math::Constant: break;
    case Math::Neg: return "-A";
    case Math::Abs: return "fabsF(A)";
    case Math::Sign: return "(A > 0) - (A < 0)";
    case Math::Sqrt: return "sqrtF(A)";
    case Math::Rsqrt: return "rsqrtF(A)";
    case Math::Reciprocal: return "1 / A";
    case Math::Exp: return "expF(A)";
    case Math::Expm1: return "expm1F(A)";
    case Math::Log: return "logF(A)";
    case Math::Log1p: return "log1pF(A)";
    case Math::Tanh: return "tanhF(A)";
    case Math::Sigmoid: return "1 / (1 + expF(-A))";
    case Math::Erf: return "erfF(A)";
    case Math::Sin: return "sinF(A)";
    case Math::Cos: return "cosF(A)";
    case Math::Floor: return "floorF(A)";
    case Math::Ceil: return "ceilF(A)";
    case Math::Add: return "A + B";
    case Math::Sub: return "A - B";
    case Math::Mul: return "A * B";
    case Math::Div: return "A / B";
    case Math::Tan: return "tanF(A)";
    case Math::Asin: return "asinF(A)";
    case Math::Acos: return "acosF(A)";
    case Math::Atan: return "atanF(A)";
    case Math::Sinh: return "sinhF(A)";
    case Math::Cosh: return "coshF(A)";
    case Math::Atanh: return "atanhF(A)";
    case Math::Exp2: return "exp2F(A)";
    case Math::Log2: return "log2F(A)";
    case Math::Log10: return "log10F(A)";
    case Math::Erfc: return "erfcF(A)";
    case Math::Lgamma: return "lgammaF(A)";
    case Math::Round: return "rintF(A)";
    case Math::Atan2: return "atan2F(A, B)";
    case Math::Hypot: return "hypotF(A, B)";
    case Math::Fmod: return "fmodF(A, B)";
    case Math::Pow: return "powF(A, B)";
    case Math::Maximum: return "A != A || A > B ? A : B";
    case Math::Minimum: return "A != A || A < B ? A : B";
    case Math::Less: return "A < B";
    case Math::LessEqual: return "A <= B";
    case Math::Equal: return "A == B";
    case Math::NotEqual: return "A != B";
    case Math::Where: return "A != 0 ? B : C";
  }
  // clang-format on
  return nullptr;
}

// One function. A thread has one kept position, k, and takes its share of the terms, t.
class Writer {
 public:
  explicit Writer(const Pass& pass) : pass_(pass) {}

  string body() {
    line("typedef " + string(fits_32_bits() ? "unsigned" : "unsigned long long") + " Index;");
    place_thread();
    coordinates("k", 0, pass_.kept_rank);
    for_each_sum([&](const Operand&, const string& sum) { line("double " + sum + " = 0;"); });
    const string stride = to_string(pass_.sum_threads * pass_.splits);
    open("for (Index t = first; t < " + to_string(pass_.summed) + " && k < " +
         to_string(pass_.kept) + "; t += " + stride + ")");
    coordinates("t", pass_.kept_rank, pass_.shape.size());
    for (size_t i = 0; i < pass_.steps.size(); ++i) {
      line("const " + type_name(pass_.compute) + " v" + to_string(i) + " = " +
           expression(pass_.steps[i]) + ";");
    }
    for (const Operand& output : pass_.outputs) {
      if (!output.is_sum) store(output, "v" + to_string(output.step));
    }
    for_each_sum([&](const Operand& output, const string& sum) {
      line(sum + " += v" + to_string(output.step) + ";");
    });
    close();
    finish_sums();
    return text_;
  }

 private:
  void line(const string& text) { text_ += string(2 * depth_, ' ') + text + "\n"; }
  void open(const string& text) {
    line(text + " {");
    ++depth_;
  }
  void close() {
    --depth_;
    line("}");
  }

  template <class F>
  void for_each_sum(F f) const {
    for (size_t i = 0; i < pass_.outputs.size(); ++i) {
      if (pass_.outputs[i].is_sum) f(pass_.outputs[i], "sum" + to_string(i));
    }
  }

  // With a bit to spare, for the threads that lie past the end.
  bool fits_32_bits() const {
    const auto fits = [&](const Operand& operand) {
      int64_t last = operand.offset + pass_.kept * pass_.splits;
      for (size_t d = 0; d < pass_.shape.size(); ++d) {
        last += (pass_.shape[d] - 1) * operand.access.strides[d];
      }
      return std::max(last, pass_.summed) <= std::numeric_limits<int32_t>::max();
    };
    return std::ranges::all_of(pass_.inputs, fits) && std::ranges::all_of(pass_.outputs, fits);
  }

  int64_t lane_gap() const { return pass_.terms_are_adjacent ? 1 : pass_.sums_per_block(); }

  void place_thread() {
    const string splits = to_string(pass_.splits);
    const string threads = to_string(pass_.sum_threads);
    const string sums = to_string(pass_.sums_per_block());
    line("const Index split = blockIdx.x % " + splits + ";");
    line("const Index lane = threadIdx.x / " + to_string(lane_gap()) + " % " + threads + ";");
    line("const Index first = split * " + threads + " + lane;");
    line("const Index k = Index(blockIdx.x / " + splits + ") * " + sums + " + threadIdx.x " +
         (pass_.terms_are_adjacent ? "/ " + threads : "% " + sums) + ";");
  }

  void coordinates(const string& flat, size_t begin, size_t end) {
    int64_t below = 1;
    for (size_t d = end; d-- > begin; below *= pass_.shape[d]) {
      const string wrapped = d == begin ? "" : " % " + to_string(pass_.shape[d]);
      line("const Index i" + to_string(d) + " = " + flat + " / " + to_string(below) + wrapped +
           ";");
    }
  }

  string element(const Operand& operand, const string& further = "") const {
    const bool is_scratch = operand.pointer == Operand::kScratch;
    string name = is_scratch ? "scratch" : "p" + to_string(operand.pointer);
    if (operand.access.is_on_host) return name;
    string index = to_string(operand.offset) + further;
    for (size_t d = 0; d < pass_.shape.size(); ++d) {
      const int64_t stride = operand.access.strides[d];
      if (stride != 0) index += " + i" + to_string(d) + " * " + to_string(stride);
    }
    return name + "[" + index + "]";
  }

  string expression(const Step& step) const {
    if (step.math == Math::Constant) return literal(step.constant, pass_.compute);
    if (step.math == Math::Load) {
      const Operand& input = pass_.inputs[step.operands[0]];
      return is_half(input.access.element) ? "widen(" + element(input) + ")" : element(input);
    }
    string text;
    for (const char c : std::string_view(pattern(step.math))) {
      if (c == 'F') {
        text += pass_.compute == Element::F32 ? "f" : "";
      } else {
        text += c >= 'A' && c <= 'C' ? "v" + to_string(step.operands[c - 'A']) : string(1, c);
      }
    }
    return text;
  }

  void store(const Operand& output, string value, const string& further = "") {
    if (output.scale != 1) value += " * " + literal(output.scale, Element::F64);
    line(element(output, further) + " = " + narrowed(value, output.access.element) + ";");
  }

  void finish_sums() {
    if (std::ranges::none_of(pass_.outputs, &Operand::is_sum)) return;
    if (pass_.sum_threads > 1) {
      line("__shared__ double parts[" + to_string(kBlockThreads) + "];");
      for_each_sum([&](const Operand&, const string& sum) {
        line(sum + " = block_sum(parts, " + sum + ", lane, " + to_string(pass_.sum_threads) + ", " +
             to_string(lane_gap()) + ");");
      });
    }
    open("if (lane == 0 && k < " + to_string(pass_.kept) + ")");
    for_each_sum([&](const Operand& output, const string& sum) {
      store(output, sum, " + split * " + to_string(pass_.kept));
    });
    close();
  }

  const Pass& pass_;
  string text_;
  size_t depth_ = 1;
};

string parameters(const Region& region) {
  string text;
  int pointer = 0;
  for (const Access& input : region.inputs) {
    text += "const " + type_name(input.element) + (input.is_on_host ? " p" : "* p");
    text += to_string(pointer++) + ", ";
  }
  for (const Output& output : region.outputs) {
    text += type_name(output.access.element) + "* p" + to_string(pointer++) + ", ";
  }
  return text + "double* scratch";
}

}  // namespace

Source generate(const Region& region) {
  const Passes passes = plan_passes(region);
  Source source{.scratch_bytes = passes.scratch_doubles * 8};
  for (const Pass& pass : passes.list) {
    const string name = "anf_pass" + to_string(source.launches.size());
    source.text += "\nextern \"C\" __global__ void " + name + "(" + parameters(region) + ") {\n";
    source.text += Writer(pass).body() + "}\n";
    source.launches.push_back({name, pass.blocks()});
  }
  if (source.text.find("block_sum") != string::npos) source.text.insert(0, kBlockSum);
  if (source.text.find("F16") != string::npos) source.text.insert(0, kHalves);
  return source;
}

}  // namespace anf::kernels::cuda
