// The text form. A line is `%result:type... = op %operand... [immediate]`, and then any blocks.
#include <algorithm>
#include <array>
#include <bit>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "kernels/ir/function.h"

namespace anf::kernels::ir {
namespace {

constexpr auto kOpNames = std::to_array<std::string_view>(
    {"constant",    "iota",        "neg",     "abs",       "sqrt",  "floor",      "ceil",
     "add",         "sub",         "mul",     "div",       "and",   "or",         "xor",
     "shift_left",  "shift_right", "fma",     "library",   "less",  "less_equal", "equal",
     "not_equal",   "select",      "convert", "bitcast",   "splat", "extract",    "insert",
     "shuffle",     "any",         "offset",  "load",      "store", "gather",     "scatter",
     "prefetch",    "call",        "require", "if",        "for",   "while",      "thread_index",
     "block_index", "shared",      "barrier", "atomic_add"});
static_assert(kOpNames.size() == static_cast<size_t>(Op::AtomicAdd) + 1);

constexpr auto kScalarNames =
    std::to_array<std::string_view>({"b8", "i32", "i64", "f32", "f64", "ptr", "f16", "bf16"});

bool has_immediate(Op op) {
  return op == Op::Constant || op == Op::Extract || op == Op::Insert || op == Op::Require ||
         op == Op::For || op == Op::Library || op == Op::Shared;
}

class TextPrinter {
 public:
  explicit TextPrinter(const Function& function) : types_(function.types) { out.precision(17); }

  void block(const Block& block, int depth) {
    out << "{";
    definitions(block.parameters);
    for (const Instruction& instruction : block.instructions) line(instruction, depth + 1);
    new_line(depth);
    out << "yield";
    for (const Id id : block.results) out << " %" << id;
    out << " }";
  }

  std::ostringstream out;

 private:
  void new_line(int depth) { out << "\n" << std::string(2 * static_cast<size_t>(depth), ' '); }

  void definitions(const std::vector<Id>& ids) {
    for (const Id id : ids) {
      out << " %" << id << ":" << kScalarNames[static_cast<size_t>(types_[id].scalar)];
      if (types_[id].lanes != 1) out << "x" << types_[id].lanes;
    }
    out << " =";
  }

  void line(const Instruction& instruction, int depth) {
    new_line(depth - 1);
    out << " ";
    if (!instruction.results.empty()) definitions(instruction.results);
    out << " " << name_of(instruction.op);
    for (const Id id : instruction.operands) out << " %" << id;
    if (instruction.op == Op::Constant && types_[instruction.results[0]].is_float()) {
      out << " " << std::bit_cast<double>(instruction.immediate);
    } else if (has_immediate(instruction.op)) {
      out << " " << instruction.immediate;
    }
    for (const Block& inner : instruction.blocks) {
      out << " ";
      block(inner, depth);
    }
  }

  const std::vector<Type>& types_;
};

// Words are parted by blanks, and line breaks mean nothing.
class TextParser {
 public:
  explicit TextParser(std::string_view text) : in_(std::string(text)) { advance(); }

  Function run() {
    function_.body = block(0);
    if (!word_.empty()) fail("the end");
    return std::move(function_);
  }

 private:
  static constexpr int kMaxDepth = 100;
  static constexpr size_t kMaxValues = 1 << 20;

  [[noreturn]] void fail(const std::string& wanted) const {
    throw std::invalid_argument("expected " + wanted + ", but found '" + word_ + "'");
  }

  std::string advance() {
    std::string next;
    in_ >> next;
    return std::exchange(word_, next);
  }

  void expect(const std::string& word) {
    if (word_ != word) fail("'" + word + "'");
    advance();
  }

  bool is_at_definition() const { return word_.starts_with('%') && word_.find(':') != word_.npos; }

  Id number() const {
    const size_t id = std::stoul(word_.substr(1));
    if (id >= kMaxValues) fail("a smaller number");
    return static_cast<Id>(id);
  }

  std::vector<Id> definitions() {
    std::vector<Id> ids;
    for (; is_at_definition(); advance()) {
      const std::string type = word_.substr(word_.find(':') + 1);
      const size_t times = type.find('x');
      const auto* name = std::ranges::find(kScalarNames, type.substr(0, times));
      if (name == kScalarNames.end()) fail("a type");
      const Id id = ids.emplace_back(number());
      if (std::ssize(function_.types) <= id) function_.types.resize(id + 1);
      function_.types[id] = {static_cast<Scalar>(name - kScalarNames.begin()),
                             times == type.npos ? 1 : std::stoi(type.substr(times + 1))};
    }
    expect("=");
    return ids;
  }

  std::vector<Id> operands() {
    std::vector<Id> ids;
    for (; word_.starts_with('%') && !is_at_definition(); advance()) ids.push_back(number());
    return ids;
  }

  Instruction instruction(int depth) {
    Instruction found;
    if (is_at_definition()) found.results = definitions();
    const auto* name = std::ranges::find(kOpNames, word_);
    if (name == kOpNames.end()) fail("an operation");
    found.op = static_cast<Op>(name - kOpNames.begin());
    advance();
    found.operands = operands();
    const bool gives_float = !found.results.empty() && function_.types[found.results[0]].is_float();
    if (found.op == Op::Constant && gives_float) {
      found.immediate = std::bit_cast<int64_t>(std::strtod(advance().c_str(), nullptr));
    } else if (has_immediate(found.op)) {
      found.immediate = std::stoll(advance());
    }
    while (word_ == "{") found.blocks.push_back(block(depth + 1));
    return found;
  }

  Block block(int depth) {
    if (depth > kMaxDepth) fail("fewer nested blocks");
    expect("{");
    Block found{definitions()};
    while (word_ != "yield") found.instructions.push_back(instruction(depth));
    advance();
    found.results = operands();
    expect("}");
    return found;
  }

  std::istringstream in_;
  std::string word_;
  Function function_;
};

}  // namespace

int64_t bytes_of(Scalar scalar) {
  if (scalar == Scalar::Bool) return 1;
  if (Type{scalar}.is_half()) return 2;
  return scalar == Scalar::I32 || scalar == Scalar::F32 ? 4 : 8;
}

std::string_view name_of(Op op) { return kOpNames[static_cast<size_t>(op)]; }

std::string print(const Function& function) {
  TextPrinter printer(function);
  printer.block(function.body, 0);
  return printer.out.str() + "\n";
}

Function parse(std::string_view text) {
  Function function = TextParser(text).run();
  verify(function);
  return function;
}

}  // namespace anf::kernels::ir
