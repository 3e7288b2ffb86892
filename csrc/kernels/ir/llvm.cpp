#include "kernels/ir/llvm.h"

#include <array>
#include <set>
#include <sstream>

namespace anf::kernels::ir {
namespace {

using std::string;

// In memory, Bools are bytes.
string llvm_type(Type type, bool in_memory = false) {
  constexpr std::array kNames = {"i1", "i32", "i64", "float", "double", "ptr"};
  const bool is_byte = in_memory && type.scalar == Scalar::Bool;
  const string scalar = is_byte ? "i8" : kNames[static_cast<size_t>(type.scalar)];
  return type.lanes == 1 ? scalar : "<" + std::to_string(type.lanes) + " x " + scalar + ">";
}

// As the names of overloaded intrinsics end.
string suffix(Type type) {
  constexpr std::array kNames = {"i8", "i32", "i64", "f32", "f64", "p0"};
  const string scalar = kNames[static_cast<size_t>(type.scalar)];
  return type.lanes == 1 ? "." + scalar : ".v" + std::to_string(type.lanes) + scalar;
}

// A constant whose lane i is `lane(i)`.
template <typename Lane>
string vector_of(Type type, Lane lane) {
  if (type.lanes == 1) return lane(0);
  string text;
  for (int i = 0; i < type.lanes; ++i) {
    text += (i == 0 ? "<" : ", ") + llvm_type({type.scalar}) + " " + lane(i);
  }
  return text + ">";
}

string literal(Type type, int64_t immediate) {
  std::ostringstream text;
  if (type.is_float()) {
    text << "0x" << std::hex << immediate;
  } else {
    text << immediate;
  }
  return vector_of(type, [&](int) { return text.str(); });
}

class LlvmPrinter {
 public:
  LlvmPrinter(const Function& function, Library library, std::set<string>& declarations)
      : types_(function.types),
        library_(library),
        names_(function.types.size()),
        declarations_(declarations) {}

  string run(const Block& body, const string& name) {
    names_[body.parameters[0]] = "%arguments";
    start(fresh());
    print(body);
    out_ << "  ret i32 0\n";
    for (const int64_t status : statuses_)
      out_ << "status" << status << ":\n  ret i32 " << status << "\n";
    string head = "define internal i32 " + name + "(ptr %arguments) #0 {\n";
    if (calls_library_) {
      const string room = " = alloca [" + std::to_string(kMaxLanes) + " x double], align 64\n";
      head += "  %first" + room + "  %second" + room + "  br label %v0\n";
    }
    return head + out_.str() + "}\n";
  }

 private:
  // A type, and the text of a value of it.
  struct Operand {
    string type, name;
    string text() const { return type + " " + name; }
  };

  string fresh() { return "%v" + std::to_string(count_++); }
  void start(const string& label) { out_ << (label_ = label).substr(1) << ":\n"; }
  Operand operand(Id id) const { return {llvm_type(types_[id]), names_[id]}; }
  string typed(Id id) const { return operand(id).text(); }

  string emit(const string& text) {
    string name = fresh();
    out_ << "  " << name << " = " << text << "\n";
    return name;
  }

  string call(const string& result, const string& function, const std::vector<Operand>& operands) {
    string types;
    string arguments;
    for (const Operand& x : operands) {
      types += (types.empty() ? "" : ", ") + x.type;
      arguments += (arguments.empty() ? "" : ", ") + x.text();
    }
    const string head = result + " @llvm." + function + "(";
    declarations_.insert("declare " + head + types + ")");
    if (result != "void") return emit("call " + head + arguments + ")");
    out_ << "  call " << head << arguments << ")\n";
    return {};
  }

  void print(const Block& block) {
    for (const Instruction& instruction : block.instructions) {
      if (instruction.op == Op::If) {
        print_if(instruction);
      } else if (instruction.op == Op::For || instruction.op == Op::While) {
        print_loop(instruction);
      } else if (instruction.results.empty()) {
        print_effect(instruction);
      } else {
        names_[instruction.results[0]] = value(instruction, types_[instruction.results[0]]);
      }
    }
  }

  // Defines the results as phis of what two blocks hand over.
  void merge(const std::vector<Id>& results, const std::array<std::vector<Id>, 2>& values,
             const std::array<string, 2>& labels) {
    for (size_t i = 0; i < results.size(); ++i) {
      names_[results[i]] =
          emit("phi " + llvm_type(types_[results[i]]) + " [" + names_[values[0][i]] + ", " +
               labels[0] + "], [" + names_[values[1][i]] + ", " + labels[1] + "]");
    }
  }

  // Told so, LLVM keeps the saving of registers for the call out of the usual path.
  static bool is_rare(const Block& block) {
    return !block.instructions.empty() && block.instructions[0].op == Op::Library;
  }

  void print_if(const Instruction& choice) {
    std::array labels = {fresh(), fresh()};
    const string end = fresh();
    out_ << "  br " << typed(choice.operands[0]) << ", label " << labels[0] << ", label "
         << labels[1] << (is_rare(choice.blocks[0]) ? ", !prof !1\n" : "\n");
    for (size_t side = 0; side < 2; ++side) {
      start(labels[side]);
      print(choice.blocks[side]);
      labels[side] = label_;
      out_ << "  br label " << end << "\n";
    }
    start(end);
    merge(choice.results, {choice.blocks[0].results, choice.blocks[1].results}, labels);
  }

  // For and While. The test comes last. The latch names the next values of the block's parameters,
  // which the phis need before they exist.
  void print_loop(const Instruction& loop) {
    const Block& block = loop.blocks[0];
    const bool counts = loop.op == Op::For;
    const string before = label_;
    const string head = fresh();
    const string latch = fresh();
    const string end = fresh();
    const auto go_on = [&](const string& index, const std::vector<Id>& given) {
      const string test = counts ? emit("icmp slt i64 " + index + ", " + names_[loop.operands[1]])
                                 : names_[given[0]];
      out_ << "  br i1 " << test << ", label " << head << ", label " << end << "\n";
    };
    const auto carries_in = [&](const std::vector<Id>& ids) {
      return std::vector<Id>(ids.end() - std::ssize(loop.results), ids.end());
    };
    go_on(names_[loop.operands[0]], loop.operands);
    start(head);
    const auto add_phi = [&](Id parameter, Id first) {
      string next = fresh();
      names_[parameter] = emit("phi " + llvm_type(types_[first]) + " [" + names_[first] + ", " +
                               before + "], [" + next + ", " + latch + "]");
      return next;
    };
    const string index = counts ? add_phi(block.parameters[0], loop.operands[0]) : "";
    const std::vector<Id> firsts = carries_in(loop.operands);
    const std::vector<Id> lasts = carries_in(block.results);
    std::vector<string> nexts;
    for (const Id carry : carries_in(block.parameters))
      nexts.push_back(add_phi(carry, firsts[nexts.size()]));
    print(block);
    out_ << "  br label " << latch << "\n";
    start(latch);
    if (counts) {
      out_ << "  " << index << " = add nsw " << typed(block.parameters[0]) << ", " << loop.immediate
           << "\n";
    }
    for (size_t i = 0; i < lasts.size(); ++i) {
      const Operand next = operand(lasts[i]);
      out_ << "  " << nexts[i] << " = bitcast " << next.text() << " to " << next.type << "\n";
    }
    go_on(index, block.results);
    start(end);
    merge(loop.results, {firsts, lasts}, {before, latch});
  }

  Operand to_memory(Id id) {
    const string type = llvm_type(types_[id], true);
    if (types_[id].scalar != Scalar::Bool) return operand(id);
    return {type, emit("zext " + typed(id) + " to " + type)};
  }

  Operand lane_pointers(const Instruction& access) {
    const std::vector<Id>& x = access.operands;
    return {llvm_type(types_[x[1]].with(Scalar::Pointer)),
            emit("getelementptr i8, " + typed(x[0]) + ", " + typed(x[1]))};
  }

  static string alignment(Type type) { return std::to_string(bytes_of(type.scalar)); }

  void print_effect(const Instruction& effect) {
    const std::vector<Id>& x = effect.operands;
    if (effect.op == Op::Require) {
      const string next = fresh();
      statuses_.insert(effect.immediate);
      out_ << "  br " << typed(x[0]) << ", label " << next << ", label %status" << effect.immediate
           << ", !prof !0\n";
      return start(next);
    }
    if (effect.op == Op::Prefetch) {
      // For reading, into every level of the cache, as data.
      call("void", "prefetch.p0", {operand(x[0]), {"i32", "0"}, {"i32", "3"}, {"i32", "1"}});
      return;
    }
    const bool is_scatter = effect.op == Op::Scatter;
    const Type type = types_[x[is_scatter ? 2 : 1]];
    const Operand value = to_memory(x[is_scatter ? 2 : 1]);
    if (x.size() == 2) {
      out_ << "  store " << value.text() << ", " << typed(x[0]) << ", align " << alignment(type)
           << "\n";
      return;
    }
    const Type pointer = is_scatter ? type.with(Scalar::Pointer) : Type{Scalar::Pointer};
    call("void", (is_scatter ? "masked.scatter" : "masked.store") + suffix(type) + suffix(pointer),
         {value,
          is_scatter ? lane_pointers(effect) : operand(x[0]),
          {"i32", alignment(type)},
          operand(x.back())});
  }

  string load(const Instruction& access, Type type) {
    const std::vector<Id>& x = access.operands;
    const string stored = llvm_type(type, true);
    string found;
    if (x.size() == 1) {
      found = emit("load " + stored + ", " + typed(x[0]) + ", align " + alignment(type));
    } else {
      const bool is_gather = access.op == Op::Gather;
      const Type pointer = is_gather ? type.with(Scalar::Pointer) : Type{Scalar::Pointer};
      found = call(stored,
                   (is_gather ? "masked.gather" : "masked.load") + suffix(type) + suffix(pointer),
                   {is_gather ? lane_pointers(access) : operand(x[0]),
                    {"i32", alignment(type)},
                    operand(x[x.size() - 2]),
                    to_memory(x.back())});
    }
    if (type.scalar != Scalar::Bool) return found;
    return emit("icmp ne " + stored + " " + found + ", zeroinitializer");
  }

  string conversion(Id from, Type to) {
    const Type type = types_[from];
    const bool widens = bytes_of(type.scalar) < bytes_of(to.scalar);
    const char* how = widens ? "sext" : "trunc";
    if (type.is_float()) {
      how = widens ? "fpext" : "fptrunc";
    } else if (type.scalar == Scalar::Bool) {
      how = to.is_float() ? "uitofp" : "zext";
    } else if (to.is_float()) {
      how = "sitofp";
    }
    return emit(how + (" " + typed(from)) + " to " + llvm_type(to));
  }

  string shuffle(const Operand& vector, int lanes, int64_t first, int step) {
    const Type mask{Scalar::I32, lanes};
    const auto lane = [&](int i) { return std::to_string(first + int64_t{i} * step); };
    return emit("shufflevector " + vector.text() + ", " + vector.type + " poison, " +
                llvm_type(mask) + " " + vector_of(mask, lane));
  }

  string call_library(const Instruction& call, Type type) {
    calls_library_ = true;
    out_ << "  store " << typed(call.operands[0]) << ", ptr %first, align 64\n";
    if (call.operands.size() == 2)
      out_ << "  store " << typed(call.operands[1]) << ", ptr %second, align 64\n";
    const LibraryFunction function = library_(static_cast<Math>(call.immediate), type.scalar);
    out_ << "  call void inttoptr (i64 " << reinterpret_cast<uintptr_t>(function)
         << " to ptr)(ptr %first, ptr %second, i64 " << type.lanes << ")\n";
    return emit("load " + llvm_type(type) + ", ptr %first, align 64");
  }

  string value(const Instruction& instruction, Type type) {
    const std::vector<Id>& x = instruction.operands;
    const string lane = ", i32 " + std::to_string(instruction.immediate);
    const auto binary = [&](const string& of_floats, const string& of_ints) {
      return emit((types_[x[0]].is_float() ? of_floats : of_ints) + " " + typed(x[0]) + ", " +
                  names_[x[1]]);
    };
    const auto intrinsic = [&](const string& name) {
      std::vector<Operand> operands;
      for (const Id id : x) operands.push_back(operand(id));
      return call(llvm_type(type), name + suffix(type), operands);
    };
    switch (instruction.op) {
      case Op::Constant:
        return literal(type, instruction.immediate);
      case Op::Iota:
        return vector_of(type, [](int i) { return std::to_string(i); });
      case Op::Neg:
        return emit("fneg " + typed(x[0]));
      case Op::Abs:
        return intrinsic("fabs");
      case Op::Sqrt:
      case Op::Floor:
      case Op::Ceil:
      case Op::Fma:
        return intrinsic(string(name_of(instruction.op)));
      case Op::Library:
        return call_library(instruction, type);
      case Op::Add:
        return binary("fadd", "add");
      case Op::Sub:
        return binary("fsub", "sub");
      case Op::Mul:
        return binary("fmul", "mul");
      case Op::Div:
        return binary("fdiv", "sdiv");
      case Op::And:
      case Op::Or:
      case Op::Xor:
        return binary("", string(name_of(instruction.op)));
      case Op::ShiftLeft:
        return binary("", "shl");
      case Op::ShiftRight:
        return binary("", "ashr");
      case Op::Less:
        return binary("fcmp olt", "icmp slt");
      case Op::LessEqual:
        return binary("fcmp ole", "icmp sle");
      case Op::Equal:
        return binary("fcmp oeq", "icmp eq");
      case Op::NotEqual:
        return binary("fcmp une", "icmp ne");
      case Op::Select:
        return emit("select " + typed(x[0]) + ", " + typed(x[1]) + ", " + typed(x[2]));
      case Op::Convert:
        return conversion(x[0], type);
      case Op::Bitcast:
        return emit("bitcast " + typed(x[0]) + " to " + llvm_type(type));
      case Op::Splat: {
        const string first =
            emit("insertelement " + llvm_type(type) + " poison, " + typed(x[0]) + ", i32 0");
        return shuffle({llvm_type(type), first}, type.lanes, 0, 0);
      }
      case Op::Extract:
        if (type.lanes == 1) return emit("extractelement " + typed(x[0]) + lane);
        return shuffle(operand(x[0]), type.lanes, instruction.immediate, 1);
      case Op::Insert:
        return emit("insertelement " + typed(x[0]) + ", " + typed(x[1]) + lane);
      case Op::Shuffle: {
        const Type picks = type.with(Scalar::I32);
        return emit("shufflevector " + typed(x[0]) + ", " + typed(x[1]) + ", " + llvm_type(picks) +
                    " " + vector_of(picks, [&](int i) { return names_[x[2 + i]]; }));
      }
      case Op::Any:
        return call("i1", "vector.reduce.or.v" + std::to_string(types_[x[0]].lanes) + "i1",
                    {operand(x[0])});
      case Op::Offset:
        return emit("getelementptr i8, " + typed(x[0]) + ", " + typed(x[1]));
      case Op::Call:
        return emit("call i32 " + names_[x[0]] + "(" + typed(x[1]) + ", " + typed(x[2]) + ")");
      default:
        return load(instruction, type);
    }
  }

  const std::vector<Type>& types_;
  Library library_;
  std::vector<string> names_;  // A constant's is its text.
  std::ostringstream out_;
  std::set<string>& declarations_;
  std::set<int64_t> statuses_;
  string label_;  // Of the basic block being written.
  int count_ = 0;
  bool calls_library_ = false;
};

}  // namespace

std::string to_llvm(std::span<const Function* const> functions, Library library) {
  std::set<string> declarations;
  string text;
  string table;
  for (size_t i = 0; i < functions.size(); ++i) {
    const string name = "@kernel" + std::to_string(i);
    text += LlvmPrinter(*functions[i], library, declarations).run(functions[i]->body, name);
    table += (i == 0 ? "ptr " : ", ptr ") + name;
  }
  text += "@kernels = constant [" + std::to_string(functions.size()) + " x ptr] [" + table + "]\n";
  for (const string& declaration : declarations) text += declaration + "\n";
  // Vectors are as wide as they are written.
  return text + R"(attributes #0 = { nounwind "prefer-vector-width"="512" }
!0 = !{!"branch_weights", i32 10000, i32 1}
!1 = !{!"branch_weights", i32 1, i32 10000}
)";
}

}  // namespace anf::kernels::ir
