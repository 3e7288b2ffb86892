#include "ir/parse.h"

#include <algorithm>

#include "ir/lexer.h"
#include "ir/verify.h"

namespace anf {
namespace {

class Parser {
 public:
  Parser(std::string_view text, Module& module, const Resolver& resolver)
      : lexer_(text), module_(module), resolver_(resolver) {}

  Graph* run() {
    scopes_.emplace_back();
    lexer_.expect("fn");
    Graph* first = function();
    while (lexer_.accept("fn")) function();
    if (lexer_.peek().sort != Lexer::Sort::End) lexer_.fail("'fn'");
    close_scope();
    for (auto [call, token] : calls_) complete(call, token);
    verify(first);
    return first;
  }

 private:
  // A name may be used before its definition, so each use is a hole until its scope closes.
  struct Scope {
    Graph* graph = nullptr;
    std::unordered_map<std::string, Node*> defined;
    Nodes holes;
  };

  // Bounds the parser's own recursion.
  class Nesting {
   public:
    explicit Nesting(Parser& parser) : depth_(parser.depth_) {
      if (++depth_ <= kMaxTextDepth) return;
      throw Error("the text nests deeper than " + std::to_string(kMaxTextDepth),
                  parser.lexer_.origin());
    }
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

  void define(const std::string& name, Node* node) {
    if (!scopes_.back().defined.emplace(name, node).second) {
      throw Error(name + " is defined twice", lexer_.origin());
    }
  }

  void close_scope() {
    Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (Node* hole : scope.holes) {
      if (const auto found = scope.defined.find(hole->name); found != scope.defined.end()) {
        if (found->second->current() == hole) throw Error("a name defines itself", hole->origin);
        hole->replacement = found->second;
      } else if (!scopes_.empty()) {
        scopes_.back().holes.push_back(hole);
      } else {
        hole->replacement = resolve(hole->name, hole->origin);
      }
    }
  }

  Node* resolve(const std::string& name, const Origin& origin) {
    const std::optional<Value> value = resolver_(name);
    if (!value) throw Error(name + " is not defined", origin);
    return module_.constant(*value);
  }

  // Reads items up to `closer`. Returns whether the last had a comma after it.
  bool list(std::string_view closer, const std::function<void()>& item) {
    while (!lexer_.accept(closer)) {
      item();
      if (!lexer_.accept(",")) {
        lexer_.expect(closer);
        return false;
      }
    }
    return true;
  }

  Graph* function() {
    const Nesting nesting(*this);
    Graph* graph = module_.add_graph(lexer_.name());
    define(graph->name, module_.constant(graph));
    scopes_.push_back({.graph = graph});
    lexer_.expect("(");
    list(")", [&] {
      const std::string name = lexer_.name();
      define(name, graph->add_parameter(name, lexer_.accept(":") ? type() : Type()));
    });
    lexer_.expect("{");
    while (!lexer_.accept("return")) {
      if (lexer_.accept("fn")) {
        function();
      } else {
        statement();
      }
    }
    graph->output = expression();
    lexer_.expect("}");
    close_scope();
    return graph;
  }

  void statement() {
    const bool pinned = lexer_.accept("pin");
    const bool recompute = lexer_.accept("recompute");
    const std::string name = lexer_.name();
    const Type declared = lexer_.accept(":") ? type() : Type();
    lexer_.expect("=");
    Node* node = expression();
    define(name, node);
    if (!node->is_call()) return;
    node->name = name;
    node->pinned = pinned;
    node->origin.recompute = recompute;
    node->type = node->declared = declared;
    if (lexer_.accept("at")) {
      node->origin.file = Origin::intern(literal<std::string>("a file's name"));
      node->origin.line = static_cast<int>(literal<int64_t>("a line"));
    }
  }

  template <typename T>
  T literal(const std::string& what) {
    if (lexer_.peek().sort != Lexer::Sort::Literal || !lexer_.peek().value.is<T>()) {
      lexer_.fail(what);
    }
    return *lexer_.take().value.as<T>();
  }

  Node* add_call(Nodes inputs, Origin origin, Node* token = nullptr) {
    origin.order = static_cast<int64_t>(calls_.size()) + 1;
    return calls_.emplace_back(scopes_.back().graph->add_call(std::move(inputs), origin), token)
        .first;
  }

  Node* expression() {
    const Nesting nesting(*this);
    const Origin origin = lexer_.origin();
    Node* node = atom();
    while (lexer_.accept("(")) {
      Nodes inputs = {node};
      Node* token = nullptr;
      list(")", [&] {
        if (lexer_.peek().text != ";") inputs.push_back(expression());
        if (lexer_.accept(";")) token = expression();
      });
      node = add_call(std::move(inputs), origin, token);
    }
    return node;
  }

  Node* atom() {
    const Origin origin = lexer_.origin();
    if (lexer_.peek().sort == Lexer::Sort::Literal) return module_.constant(lexer_.take().value);
    if (lexer_.accept("(")) return tuple(origin);
    if (lexer_.accept("{")) return module_.constant(braced_size());
    if (lexer_.accept("$")) return resolve("$" + lexer_.name(), origin);
    if (lexer_.accept("<")) {
      const auto real = literal<double>("a float");
      lexer_.expect(",");
      const auto imaginary = literal<double>("a float");
      lexer_.expect(">");
      return module_.constant(std::complex(real, imaginary));
    }
    for (const Value& word :
         {Value(None{}), Value(Zero{}), Value(Token{}), Value(true), Value(false)}) {
      if (lexer_.accept(word.str())) return module_.constant(word);
    }
    const std::string name = lexer_.name();
    if (const auto dtype = dtype_named(name)) return module_.constant(*dtype);
    Node* hole = scopes_.back().holes.emplace_back(module_.add_hole());
    hole->name = name;
    hole->origin = origin;
    return hole;
  }

  Node* tuple(const Origin& origin) {
    Nodes inputs = {resolve("tuple", origin)};
    const bool has_comma = list(")", [&] { inputs.push_back(expression()); });
    if (inputs.size() == 2 && !has_comma) return inputs[1];
    Value::Tuple values;
    for (const Node* element : NodeSpan(inputs).subspan(1)) {
      if (!element->is_constant()) return add_call(std::move(inputs), origin);
      values.push_back(element->value);
    }
    return module_.constant(std::move(values));
  }

  Size size_factor() {
    const Nesting nesting(*this);
    if (lexer_.peek().sort == Lexer::Sort::Literal) return literal<int64_t>("a size");
    for (const auto& [name, combine] :
         {std::pair{"div", &floor_divide}, {"min", &minimum}, {"max", &maximum}}) {
      if (!lexer_.accept(name)) continue;
      lexer_.expect("(");
      const Size left = size();
      lexer_.expect(",");
      const Size right = size();
      lexer_.expect(")");
      return combine(left, right);
    }
    constexpr size_t kLongestSymbol = 5;
    const std::string_view name = lexer_.peek().text;
    const size_t range = std::string_view("sui").find(name.substr(0, 1));
    if (name.size() < 2 || name.size() > kLongestSymbol || range == std::string_view::npos ||
        name.find_first_not_of("0123456789", 1) != std::string_view::npos) {
      lexer_.fail("a size");
    }
    return Size(Symbol{std::stoi(lexer_.name().substr(1)), static_cast<Symbol::Range>(range)});
  }

  Size size() {
    Size sum = 0;
    for (int64_t sign = 1; sign != 0; sign = lexer_.accept("+") ? 1 : lexer_.accept("-") ? -1 : 0) {
      Size term = size_factor();
      while (lexer_.accept("*")) term = term * size_factor();
      sum = sum + term * sign;
    }
    if (sum.is_unknown()) throw Error("a size is too large or too long", lexer_.origin());
    return sum;
  }

  Size braced_size() {
    const Size found = size();
    lexer_.expect("}");
    return found;
  }

  Shape dims(std::string_view closer) {
    Shape shape;
    list(closer, [&] {
      shape.push_back(closer == "]" && lexer_.accept("?") ? kUnknown : size());
      if (shape.back().constant().value_or(0) < 0) lexer_.fail("a size");
    });
    return shape;
  }

  Type tensor_type(DType dtype) {
    lexer_.expect("[");
    Shape sizes = dims("]");
    double count = 1;
    for (const Size& size : sizes)
      count *= std::max(static_cast<double>(size.constant().value_or(1)), 1.0);
    if (count > 0x1p62) throw Error("a tensor is too large", lexer_.origin());
    TensorType tensor = TensorType::dense(dtype, c10::kCPU, std::move(sizes));
    if (lexer_.accept("<")) tensor.strides = dims(">");
    if (tensor.strides && tensor.strides->size() != tensor.sizes.size()) {
      throw Error("a tensor needs one stride for each size", lexer_.origin());
    }
    if (lexer_.peek().text.starts_with('@')) tensor.device = literal<Device>("a device");
    return tensor;
  }

  Type certain_type() {
    if (lexer_.accept("{")) return Type::of(braced_size());
    if (lexer_.accept("(")) {
      std::vector<Type> elements;
      list(")", [&] { elements.push_back(type()); });
      return Type::tuple(std::move(elements));
    }
    if (const auto dtype = dtype_named(lexer_.peek().text)) {
      lexer_.take();
      return tensor_type(*dtype);
    }
    for (int code = 0; code <= static_cast<int>(Kind::Any); ++code) {
      const auto kind = static_cast<Kind>(code);
      if (kind != Kind::Tensor && kind != Kind::Tuple && lexer_.accept(Type(kind).str()))
        return kind;
    }
    lexer_.fail("a type");
  }

  Type type() {
    const Nesting nesting(*this);
    const Type certain = certain_type();
    return lexer_.accept("?") ? certain.or_zero() : certain;
  }

  // Adds the default arguments and the token, now that the callee is known.
  void complete(Node* call, Node* token) {
    call->inputs[0] = call->inputs[0]->current();
    const Primitive* primitive = call->primitive();
    const bool has_effect = primitive && primitive->has_effect;
    if (has_effect != (token != nullptr)) {
      throw Error(has_effect ? "an effect needs a token" : "only an effect takes a token",
                  call->origin);
    }
    while (primitive && call->operands().size() < primitive->arguments.size()) {
      const auto& value = primitive->arguments[call->operands().size()].default_value;
      if (!value) break;
      call->inputs.push_back(module_.constant(*value));
    }
    if (token) call->inputs.push_back(token);
  }

  Lexer lexer_;
  Module& module_;
  const Resolver& resolver_;
  std::vector<Scope> scopes_;
  std::vector<std::pair<Node*, Node*>> calls_;  // Each with its token.
  int depth_ = 0;
};

}  // namespace

Graph* parse(std::string_view text, Module& module, const Resolver& resolver) {
  return Parser(text, module, resolver).run();
}

}  // namespace anf
