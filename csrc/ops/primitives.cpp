#include "ops/primitives.h"

#include <map>
#include <mutex>

#include "ops/number.h"
#include "ops/schema.h"

namespace anf {
namespace {

constexpr std::string_view kFunctional = "functional::";

class Table {
 public:
  static Table& instance() {
    static auto* table = new Table();  // Outlives every static module.
    return *table;
  }

  const Primitive* core(Op op) const { return core_[static_cast<size_t>(op)]; }

  const Primitive* find(std::string_view name) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = names_.find(name); found != names_.end()) return found->second;
    std::optional<Primitive> read;
    if (name.starts_with(kFunctional)) {
      const Primitive* writer = find(name.substr(kFunctional.size()));
      if (writer && writer->writes) read = run_on_copies(*writer);
    } else if (name == "no_grad" || name == "data" || name == "leaf") {
      // A detach that tangents pass, one that has a version counter of its own, and an alias that
      // requires a gradient. Each has that operator's name too, so few passes tell them from it.
      Primitive& twin = primitives_.emplace_back(*find(name == "leaf" ? "alias" : "detach"));
      twin.label = name;
      return names_[twin.label] = &twin;
    } else {
      read = read_schema(std::string(name));
      if (!read) read = read_schema(std::string(name) + ".Tensor");
    }
    return read ? names_[std::string(name)] = add(std::move(*read)) : nullptr;
  }

  const Primitive* functional_form(const Primitive& writer) {
    const std::scoped_lock lock(mutex_);
    const Primitive*& form = functional_forms_[&writer];
    if (!form) {
      form = find(functional_twin(writer.name).value_or(std::string(kFunctional) + writer.name));
    }
    return form;
  }

 private:
  Table() {
    add_core(Op::Size, "size", {"self", "dim"});
    add_core(Op::Bind, "bind", {"value", "symbol", "dim"});
    add_core(Op::Tuple, "tuple", {}, true);
    add_core(Op::GetItem, "getitem", {"tuple", "index"});
    add_core(Op::Switch, "switch", {"condition", "then", "otherwise"});
    add_core(Op::SwitchLayer, "switch_layer", {"index", "first"}, true);
    add_core(Op::Place, "place", {"index", "value", "count"});
    add_core(Op::Closure, "closure", {"code"}, true);
    add_core(Op::After, "after", {"value", "earlier"});
    add_core(Op::EnvSet, "env_set", {"env", "key", "value"});
    add_core(Op::EnvGet, "env_get", {"env", "key"});
    add_core(Op::Accumulate, "accumulate", {"left", "right"});
    add_core(Op::Materialize, "materialize", {"value", "dense"});
    add_core(Op::Attach, "attach", {"value", "history"});
    add_core(Op::WithRule, "with_rule", {"rule", "values", "inputs", "saved"});
    add_core(Op::Grad, "grad", {"ys", "xs", "douts"});
    add_core(Op::Jvp, "jvp", {"ys", "xs", "tangents"});
    add_core(Op::SampleOf, "sample_of", {"batch", "size", "level"});
    add_core(Op::BatchOf, "batch_of", {"value", "size", "level"});
    add_core(Op::Callback, "callback", {"function"}, true);
    add_core(Op::Fail, "fail", {"message", "value"});
    add_core(Op::Invoke, "invoke", {"function"}, true);
    add_core(Op::Branch, "branch", {"condition", "then", "otherwise"}, true);
    add_core(Op::Loop, "loop", {"body", "go"}, true);
    add_core(Op::ListAdd, "list_add", {"list", "index"}, true);
    add_core(Op::ListGet, "list_get", {"list", "index", "count"});
    add_core(Op::ListSize, "list_size", {"list"});
    add_core(Op::ListStack, "list_stack", {"list", "dim", "sizes"});
    add_core(Op::ListUnbind, "list_unbind", {"self", "dim"});
    add_core(Op::WriteAt, "write_at", {"whole", "how"}, true);
    add_core(Op::AddAt, "add_at", {"sum", "sizes", "how"}, true);
    add_core(Op::Stop, "stop", {"value"});
    add_core(Op::Present, "present", {"tuple", "index"});
    add_core(Op::Exit, "exit", {"unless", "number", "values"});
    add_core(Op::KeepDraws, "keep_draws", {"is_on"});
    add_core(Op::RepeatDraws, "repeat_draws", {"list"});
    for (const NumberFunction& function : number_functions()) {
      Primitive primitive{Op::Number, function.name, function.name};
      primitive.arguments.resize(function.arity);
      add(std::move(primitive));
    }
  }

  void add_core(Op op, const char* name, std::initializer_list<const char*> arguments,
                bool is_variadic = false) {
    Primitive primitive{.op = op, .name = name, .label = name, .is_variadic = is_variadic};
    primitive.has_effect = op == Op::Exit || op == Op::KeepDraws || op == Op::RepeatDraws;
    for (const char* argument : arguments) primitive.arguments.push_back({argument});
    core_.resize(std::max(core_.size(), static_cast<size_t>(op) + 1));
    core_[static_cast<size_t>(op)] = add(std::move(primitive));
  }

  const Primitive* add(Primitive primitive) {
    const Primitive*& entry = names_[primitive.name];
    if (!entry) entry = &primitives_.emplace_back(std::move(primitive));
    return entry;
  }

  static Primitive run_on_copies(const Primitive& writer) {
    Primitive form = writer;
    form.name = form.label = std::string(kFunctional) + writer.name;
    form.in_place = &writer;
    form.traits = {};
    form.writes = false;
    form.has_effect = writer.is_random;
    form.results = fresh_results(writer.name);
    for (Argument& argument : form.arguments)
      form.results += std::exchange(argument.is_written, false);
    return form;
  }

  std::recursive_mutex mutex_;
  std::deque<Primitive> primitives_;
  std::vector<const Primitive*> core_;
  std::map<std::string, const Primitive*, std::less<>> names_;
  std::unordered_map<const Primitive*, const Primitive*> functional_forms_;
};

}  // namespace

const Primitive* primitive(Op op) { return Table::instance().core(op); }

const Primitive* find_primitive(std::string_view name) { return Table::instance().find(name); }

const Primitive* primitive(std::string_view name) {
  if (const Primitive* found = find_primitive(name)) return found;
  throw Unsupported("there is no operator named " + std::string(name));
}

const Primitive* functional_form(const Primitive& writer) {
  return Table::instance().functional_form(writer);
}

}  // namespace anf
