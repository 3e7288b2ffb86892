#include "kernels/cuda/source.h"

#include <array>
#include <bit>
#include <cmath>
#include <sstream>

namespace anf::kernels::cuda {
namespace {

using ir::Id;
using ir::Op;
using ir::Scalar;
using std::string;

// A half is held as its bits. The second pair of conversions is for a build for the host.
constexpr const char* kPrelude = R"(typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
template <int N> struct Words { i64 at[N]; };
#ifdef __CUDA_ARCH__
static __device__ float from_f16(u16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}
static __device__ u16 to_f16(float x) {
  u16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}
#else
static float from_f16(u16 x) { return __builtin_bit_cast(_Float16, x); }
static u16 to_f16(float x) { return __builtin_bit_cast(u16, _Float16(x)); }
#endif
static __device__ float from_bf16(u16 x) { return __int_as_float(i32(u32(x) << 16)); }
static __device__ u16 to_bf16(float x) {
  const u32 bits = __float_as_int(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static __device__ __noinline__ void fail() {
  __assertfail("index out of bounds", "torch_anf", 0, "a generated kernel", 1);
}
)";

string type_name(Scalar scalar) {
  constexpr std::array kNames = {"bool", "i32", "i64", "float", "double", "char*", "u16", "u16"};
  return kNames[static_cast<size_t>(scalar)];
}

string literal(ir::Type type, int64_t immediate) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << type_name(type.scalar) << "(";
  const auto number = std::bit_cast<double>(immediate);
  if (type.is_float() && std::isfinite(number)) {
    text << std::hexfloat << number;
  } else if (type.is_float()) {
    text << "__longlong_as_double(" << literal({Scalar::I64}, immediate) << ")";
  } else if (immediate == INT64_MIN) {
    text << "1ULL << 63";
  } else {
    text << immediate;
  }
  text << ")";
  return text.str();
}

class CudaPrinter {
 public:
  explicit CudaPrinter(const ir::Function& function)
      : types_(function.types), names_(function.types.size()) {}

  string run(const ir::Block& body, int words) {
    open("(const Words<" + std::to_string(words) + "> words)");
    define(body.parameters[0], "(char*)&words");
    print(body);
    close();
    return std::move(text_);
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

  // Gives its type and its name.
  string declare(Id id) {
    names_[id] = "v" + std::to_string(id);
    return type_name(types_[id].scalar) + " " + names_[id];
  }
  void define(Id id, const string& value) { line(declare(id) + " = " + value + ";"); }

  void assign(const std::vector<Id>& to, const std::vector<Id>& from) {
    for (size_t i = 0; i < to.size(); ++i) line(names_[to[i]] + " = " + names_[from[i]] + ";");
  }

  void print(const ir::Block& block) {
    for (const ir::Instruction& instruction : block.instructions) {
      if (instruction.op == Op::If) {
        print_if(instruction);
      } else if (instruction.op == Op::For) {
        print_for(instruction);
      } else if (instruction.results.empty()) {
        line(effect(instruction) + ";");
      } else if (const Id id = instruction.results[0]; instruction.op == Op::Constant) {
        names_[id] = literal(types_[id], instruction.immediate);
      } else if (instruction.op == Op::Shared) {
        const string memory = "shared" + std::to_string(id);
        line("__shared__ double " + memory + "[" + std::to_string((instruction.immediate + 7) / 8) +
             "];");
        define(id, "(char*)" + memory);
      } else {
        define(id, value(instruction, types_[id]));
      }
    }
  }

  void print_if(const ir::Instruction& choice) {
    for (const Id id : choice.results) line(declare(id) + ";");
    for (size_t side = 0; side < 2; ++side) {
      const ir::Block& block = choice.blocks[side];
      if (side == 1 && block.instructions.empty() && block.results.empty()) break;
      open(side == 0 ? "if (" + names_[choice.operands[0]] + ")" : "else");
      print(block);
      assign(choice.results, block.results);
      close();
    }
  }

  // The results hold the carries between trips. A trip reads copies, since carries may trade
  // places.
  void print_for(const ir::Instruction& loop) {
    const ir::Block& block = loop.blocks[0];
    for (size_t i = 0; i < loop.results.size(); ++i)
      define(loop.results[i], names_[loop.operands[i + 2]]);
    const string start = declare(block.parameters[0]) + " = " + names_[loop.operands[0]];
    const string& index = names_[block.parameters[0]];
    open("for (" + start + "; " + index + " < " + names_[loop.operands[1]] + "; " + index +
         " += " + std::to_string(loop.immediate) + ")");
    for (size_t i = 0; i < loop.results.size(); ++i)
      define(block.parameters[i + 1], names_[loop.results[i]]);
    print(block);
    assign(loop.results, block.results);
    close();
  }

  string pointer_to(Scalar scalar, Id address) const {
    return "(" + (scalar == Scalar::Bool ? "u8" : type_name(scalar)) + "*)" + names_[address];
  }

  string effect(const ir::Instruction& instruction) const {
    const std::vector<Id>& x = instruction.operands;
    if (instruction.op == Op::Barrier) return "__syncthreads()";
    if (instruction.op == Op::Require) return "if (!" + names_[x[0]] + ") return fail()";
    const string pointer = pointer_to(types_[x[1]].scalar, x[0]);
    if (instruction.op == Op::AtomicAdd) return "atomicAdd(" + pointer + ", " + names_[x[1]] + ")";
    return (x.size() == 3 ? "if (" + names_[x[2]] + ") *" : "*") + pointer + " = " + names_[x[1]];
  }

  static string conversion(Scalar from, Scalar to) {
    if (from == Scalar::F16 || from == Scalar::BF16)
      return from == Scalar::F16 ? "from_f16" : "from_bf16";
    if (to == Scalar::F16 || to == Scalar::BF16) return to == Scalar::F16 ? "to_f16" : "to_bf16";
    return type_name(to);
  }

  static string bitcast_to(Scalar scalar) {
    if (scalar == Scalar::F32 || scalar == Scalar::F64)
      return scalar == Scalar::F32 ? "__int_as_float" : "__longlong_as_double";
    return scalar == Scalar::I32 ? "__float_as_int" : "__double_as_longlong";
  }

  string value(const ir::Instruction& instruction, ir::Type type) const {
    const std::vector<Id>& x = instruction.operands;
    const auto infix = [&](const string& sign) {
      return names_[x[0]] + " " + sign + " " + names_[x[1]];
    };
    // The IR's ints wrap, which in C++ only unsigned ones do.
    const auto wrapping = [&](const string& sign) {
      if (type.is_float()) return infix(sign);
      return (type.scalar == Scalar::I32 ? "(u32)" : "(u64)") + infix(sign);
    };
    const auto call = [&](const string& function) {
      string arguments;
      for (const Id id : x) arguments += (arguments.empty() ? "" : ", ") + names_[id];
      return function + "(" + arguments + ")";
    };
    const string suffix = type.scalar == Scalar::F32 ? "f" : "";
    // clang-format off
    switch (instruction.op) {
      case Op::Iota: return "0";
      case Op::Neg: return "-" + names_[x[0]];
      case Op::Abs: return call("fabs" + suffix);
      case Op::Sqrt: return call("sqrt" + suffix);
      case Op::Floor: return call("floor" + suffix);
      case Op::Ceil: return call("ceil" + suffix);
      case Op::Fma: return call("fma" + suffix);
      case Op::Library: return call("library_" + string(ir::library_name(static_cast<Math>(instruction.immediate))));
      case Op::Add: return wrapping("+");
      case Op::Sub: return wrapping("-");
      case Op::Mul: return wrapping("*");
      case Op::ShiftLeft: return wrapping("<<");
      case Op::ShiftRight: return infix(">>");
      case Op::Div: return infix("/");
      case Op::And: return infix("&");
      case Op::Or: return infix("|");
      case Op::Xor: return infix("^");
      case Op::Less: return infix("<");
      case Op::LessEqual: return infix("<=");
      case Op::Equal: return infix("==");
      case Op::NotEqual: return infix("!=");
      case Op::Offset: return infix("+");
      case Op::Select: return infix("?") + " : " + names_[x[2]];
      case Op::Convert: return call(conversion(types_[x[0]].scalar, type.scalar));
      case Op::Bitcast: return call(bitcast_to(type.scalar));
      case Op::ThreadIndex: return "threadIdx.x";
      case Op::BlockIndex: return "blockIdx.x";
      default: return "*" + pointer_to(type.scalar, x[0]);  // The rest need vectors.
    }
    // clang-format on
  }

  const std::vector<ir::Type>& types_;
  std::vector<string> names_;  // A constant's is its text.
  string text_;
  size_t depth_ = 0;
};

}  // namespace

std::string to_cuda(const ir::Function& function, int words) {
  ir::verify(function, true);
  return CudaPrinter(function).run(function.body, words);
}

std::string source_file(std::span<const std::string> kernels) {
  string text = kPrelude;
  // The C library's functions are long, and some are rarely called, so each has one copy.
  for (auto math = static_cast<int>(Math::Neg); math < static_cast<int>(Math::Where); ++math) {
    const string name(ir::library_name(static_cast<Math>(math)));
    if (name.empty()) continue;
    text += "template <class... T> __device__ __noinline__ auto library_" + name +
            "(T... x) { return " + name + "(x...); }\n";
  }
  for (size_t i = 0; i < kernels.size(); ++i) {
    text += "\nextern \"C\" __global__ void __launch_bounds__(" +
            std::to_string(kMostBlockThreads) + ") " + kernel_name(i) + kernels[i];
  }
  return text;
}

std::string kernel_name(size_t position) { return "anf_kernel" + std::to_string(position); }

}  // namespace anf::kernels::cuda
