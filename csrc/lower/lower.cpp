#include "lower/lower.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/cpu/region.h"
#include "kernels/cuda/library.h"
#include "lower/base_cases.h"
#include "lower/devices.h"
#include "lower/fuse.h"
#include "lower/kernel_call.h"
#include "lower/loop/device/loop.h"
#include "lower/loop/loop.h"
#include "lower/memory_plan.h"
#include "lower/rows/grouping.h"
#include "lower/slow_path.h"
#include "ops/infer.h"
#include "ops/number.h"
#include "ops/primitives.h"
#include "ops/updates.h"
#include "opt/passes.h"

namespace anf::vm {
namespace {

// What every graph of one program shares.
struct Program {
  Manager manager;
  Tier tier;
  Bytecode bytecode;
  std::unordered_map<const Graph*, int> codes;
  std::unordered_map<Value, int, Hash> constants;
  std::unordered_map<const Graph*, Nodes> results;
  std::unordered_map<const Graph*, Op> bodies;  // With the kind of call that runs each.
  DeviceCode device_code;
};

class Lowering {
 public:
  Lowering(Program& program, const Graph* graph)
      : program_(program),
        graph_(graph),
        locations_(graph, program.tier == Tier::Fused ? program.manager.calls(graph) : NodeSpan()) {
  }

  Code run() {
    code_.name = graph_->name;
    code_.parameters = static_cast<int>(graph_->parameters.size());
    for (const Node* parameter : graph_->parameters) define(parameter);

    const std::vector<Unit> units =
        fuse(graph_, program_.manager, program_.tier == Tier::Fused ? &locations_ : nullptr);
    // Backwards, since what a unit must store depends on its readers.
    std::vector<std::optional<KernelCall>> works(units.size());
    for (Node* result : results()) need(result);
    for (size_t i = units.size(); i-- > 0;) works[i] = plan(units[i]);
    if (graph_ == program_.manager.graphs()[0]) bind_parameters(units);
    emit_symbolic_constants();
    for (size_t i = 0; i < units.size(); ++i) {
      if (const auto& work = works[i]) {
        emit_kernel(units[i], *work);
      } else if (units[i].sort == Unit::Sort::Plain && needed_.contains(units[i].members[0])) {
        emit_plain(units[i].members[0]);
      }
    }
    emit_return();
    return std::move(code_);
  }

 private:
  // A body's results go straight to its caller's registers, with no tuple.
  Nodes results() const {
    const bool is_body = program_.bodies.contains(graph_);
    return is_body ? program_.results.at(graph_) : Nodes{graph_->output};
  }

  static bool has_registers(const Node* call) {
    return is_control(call) || call->calls(Op::ListGet);
  }

  bool reads_register(const Node* call) const {
    return call->calls(Op::GetItem) && call->operand(0)->graph == graph_ &&
           has_registers(call->operand(0)) && call->operand(1)->type.integer() >= 0;
  }

  // For present(tuple(x), 0), x. A tuple would make a tensor of it.
  Node* tested_by(const Node* call) const {
    const Node* tuple = call->calls(Op::Present) ? call->operand(0) : nullptr;
    const bool is_one =
        tuple && tuple->calls(Op::Tuple) && tuple->graph == graph_ && tuple->operands().size() == 1;
    return is_one && call->operand(1)->type.integer() == 0 ? tuple->operand(0) : nullptr;
  }

  Node* local(Node* node) const { return locations_.local(node); }
  Location locate(Node* node) const { return locations_.stored(node); }

  void need(Node* node) {
    node = local(node);
    if (!node->is_constant()) {
      needed_.insert(node);
    } else if (node->value.is_symbolic() && needed_.insert(node).second) {
      symbolic_constants_.push_back(node);
    }
  }

  std::optional<KernelCall> plan(const Unit& unit) {
    Node* first = unit.members[0];
    if (unit.sort == Unit::Sort::Plain) {
      if (has_registers(first) && needed_.contains(first)) whole_.insert(first);
      if (first->calls(Op::Bind)) {
        needed_.insert(first);
        need(first->operand(0));
        return std::nullopt;
      }
      if (!first->primitive()) throw Unsupported("a call that was never inlined", first->origin);
      // A body may have effects, whether or not its results are read.
      if (first->primitive()->has_effect || has_registers(first)) {
        needed_.insert(first);
      }
      if (!needed_.contains(first) || reads_register(first)) return std::nullopt;
      if (std::optional<KernelCall> work = optional_kernel(unit)) return work;
      if (locations_.is_view(first)) {
        need(locate(first).base);
      } else if (Node* gradient = tested_by(first)) {
        need(gradient);
      } else {
        for (Node* argument : arguments_of(first)) need(argument);
      }
      return std::nullopt;
    }
    Nodes outputs = unit.members;
    std::erase_if(outputs, [&](const Node* member) { return !needed_.contains(member); });
    if (outputs.empty()) return std::nullopt;
    KernelCall work = unit.sort == Unit::Sort::Region
                          ? region_call(unit.members, outputs, unit.compute, locations_)
                      : unit.sort == Unit::Sort::Concat ? concat_call(first)
                                                        : library_call(first, outputs);
    for (const KernelCall::Input& input : work.inputs) {
      if (input.node) need(locate(input.node).base);
    }
    if (work.presences) return work;
    for (Node* base : slow_inputs(unit, work, locations_)) need(base);
    return work;
  }

  // The call as a kernel that only a device or row blocks can run. On the CPU, it is lowered as
  // usual if those don't take it.
  std::optional<KernelCall> optional_kernel(const Unit& unit) {
    const Node* call = unit.members[0];
    if (program_.tier != Tier::Fused || !is_addressable(call->type)) return std::nullopt;
    const bool is_on_cpu = call->type.tensor()->device.is_cpu();
    if (is_on_cpu && call->type.tensor()->numel().hint() < kLeastRowsInBlocks) return std::nullopt;
    std::optional<KernelCall> work = indexed_call(call);
    if (!work && is_on_cpu) work = parts_call(call);
    if (!work) return std::nullopt;
    const Nodes bases = bases_read_by(unit, locations_);
    if (std::ranges::any_of(bases, [](const Node* x) { return x->type.maybe_zero(); })) return {};
    for (Node* base : bases) need(base);
    for (const KernelCall::Input& input : work->inputs) {
      if (input.node) need(locate(input.node).base);
    }
    return work;
  }

  struct Unfused {
    std::vector<Instruction> instructions;
    std::unordered_map<const Node*, int> registers;
  };

  // Computes a unit's members one by one, from `bases` alone.
  Unfused unfuse(const Unit& unit, const Nodes& bases) {
    Unfused apart;
    for (const Node* base : bases) apart.registers[base] = registers_.at(base);
    const auto swap = [&] {
      std::swap(registers_, apart.registers);
      std::swap(code_.instructions, apart.instructions);
    };
    swap();
    for (Node* member : unit.members) emit_if_missing(member);
    swap();
    return apart;
  }

  void emit_bind(Opcode opcode, const Symbol& symbol, Node* value, std::optional<int64_t> dim) {
    std::vector<Source> operands = {source(value, {})};
    if (dim) operands.push_back(source(graph_->module->constant(*dim), {}));
    Instruction& bind = add(opcode, value->origin);
    bind.operands = std::move(operands);
    bind.target = symbol.number;
    program_.bytecode.symbols = std::max(program_.bytecode.symbols, symbol.number + 1);
  }

  // Each symbol of the entry's parameters stands alone in some place: an int, a size or a stride.
  void bind_parameters(const std::vector<Unit>& units) {
    std::vector<Symbol> bound;
    const auto bind = [&](Opcode opcode, const Size& size, Node* value,
                          std::optional<int64_t> dim) {
      if (!size.symbol() || std::ranges::count(bound, *size.symbol()) > 0) return;
      emit_bind(opcode, bound.emplace_back(*size.symbol()), value, dim);
    };
    for (Node* x : graph_->parameters) bind(Opcode::Bind, x->type.size(), x, std::nullopt);
    for (const Opcode opcode : {Opcode::Bind, Opcode::BindStride}) {
      for (Node* x : graph_->parameters) {
        const TensorType* type = x->type.maybe_zero() ? nullptr : x->type.tensor();
        for (int64_t d = 0; type && d < type->rank(); ++d) {
          if (opcode == Opcode::Bind) bind(opcode, type->sizes[d], x, d);
          if (opcode == Opcode::BindStride && type->strides)
            bind(opcode, (*type->strides)[d], x, d);
        }
      }
    }
    for (const Unit& unit : units) {
      if (unit.members[0]->calls(Op::Bind))
        unit.members[0]->operand(1)->type.list_symbols(unbound_);
    }
  }

  // Whether each of its symbols has a value by this point of the code.
  bool is_bound(const Type& type) const {
    std::vector<Symbol> symbols;
    type.list_symbols(symbols);
    return std::ranges::find_first_of(symbols, unbound_) == symbols.end();
  }

  // As soon as their symbols are bound, since between two kernels they would end a run of row
  // blocks.
  void emit_symbolic_constants() {
    std::erase_if(symbolic_constants_, [&](Node* constant) {
      if (!is_bound(constant->type)) return false;
      source(constant, {});
      return true;
    });
  }

  void emit_if_missing(Node* node) {
    node = local(node);
    if (node->is_constant() || registers_.contains(node)) return;
    if (locations_.is_view(node)) {
      emit_if_missing(locate(node).base);
    } else {
      for (Node* operand : node->operands()) emit_if_missing(operand);
    }
    emit_plain(node);
  }

  void add_slow_path(const Unit& unit, const KernelCall& work, Instruction& fused) {
    const Nodes bases = slow_inputs(unit, work, locations_);
    Nodes optional;
    for (Node* base : bases) {
      const int index = fused.kept.emplace_back(registers_.at(base));
      if (!base->type.maybe_zero()) continue;
      if (!can_read_as_zeros(base, unit, optional, locations_)) {
        fused.guards.push_back(index);
        continue;
      }
      optional.push_back(base);
      for (Buffer& input : fused.inputs) input.may_be_absent |= input.index == index;
    }
    if (fused.guards.empty()) {
      // Something must still end the life of what only the slow path would have read.
      const auto is_input = [&](int index) {
        return std::ranges::count(fused.inputs, index, &Buffer::index) > 0;
      };
      std::erase_if(fused.kept, is_input);
      return;
    }
    const int first_temporary = code_.registers;
    auto [steps, registers] = unfuse(unit, bases);
    for (size_t i = 0; i < work.outputs.size(); ++i) {
      if (!work.outputs[i].node) continue;
      steps.push_back({.opcode = Opcode::Conform,
                       .result = fused.outputs[i].index,
                       .operands = {{registers.at(work.outputs[i].node)}},
                       .layout = fused.outputs[i].layout,
                       .origin = fused.origin});
    }
    std::vector<int>& temporaries = steps.back().releases;
    temporaries.resize(code_.registers - first_temporary);
    std::iota(temporaries.begin(), temporaries.end(), first_temporary);
    fused.slow = std::move(steps);
  }

  void emit_with_registers(Node* call) {
    std::vector<Source> operands;
    if (call->calls(Op::Invoke)) operands.push_back(source(graph_->module->constant(true), {}));
    for (Node* operand : call->operands()) {
      if (!operand->as_graph()) operands.push_back(source(operand, call->origin));
    }
    const std::vector<Graph*> bodies = bodies_of(call);
    const Opcode opcode = bodies.empty()                 ? Opcode::Entries
                          : call->calls(Op::Loop)        ? Opcode::Loop
                          : call->calls(Op::SwitchLayer) ? Opcode::SwitchLayer
                                                         : Opcode::Branch;
    Instruction& instruction = add(opcode, call->origin);
    instruction.operands = std::move(operands);
    instruction.primitive = call->primitive();
    for (const Graph* body : bodies) instruction.bodies.push_back(program_.codes.at(body));
    const size_t count =
        bodies.empty() ? call->type.elements().size() : program_.results.at(bodies[0]).size();
    first_results_[call] = code_.registers;
    std::vector<Source> results;
    for (size_t i = 0; i < count; ++i) {
      results.push_back({instruction.results.emplace_back(code_.registers++)});
    }
    if (!whole_.contains(call)) return;
    Instruction& tuple = add(Opcode::Builtin, call->origin);
    tuple.primitive = primitive(Op::Tuple);
    tuple.operands = std::move(results);
    tuple.result = define(call);
  }

  static void choose_arithmetic(const Node* call, Instruction& instruction) {
    const std::string& name = call->primitive()->name;
    instruction.target = static_cast<int>(&number_function(name) - number_functions().data());
    const auto* quick = std::ranges::find(kIntegerMath, name);
    const auto is_int = [](const Node* x) {
      return (x->type.is(Kind::Int) || x->type.is(Kind::Bool)) && !x->type.maybe_zero();
    };
    const auto is_float = [](const Node* x) {
      return x->type.is(Kind::Float) && !x->type.maybe_zero();
    };
    const auto is_real = [&](const Node* x) { return is_float(x) || is_int(x); };
    if (number_function(name).on_floats && std::ranges::any_of(call->operands(), is_float) &&
        std::ranges::all_of(call->operands(), is_real)) {
      instruction.opcode = Opcode::Real;
    }
    if (quick == kIntegerMath.end() || !std::ranges::all_of(call->operands(), is_int)) return;
    instruction.opcode = Opcode::Integer;
    instruction.math = static_cast<IntegerMath>(quick - kIntegerMath.begin());
  }

  int define(const Node* node) { return registers_[node] = code_.registers++; }

  Instruction& add(Opcode opcode, const Origin& origin) {
    return code_.instructions.emplace_back(Instruction{.opcode = opcode, .origin = origin});
  }

  Source source(Node* node, const Origin& origin) {
    node = local(node);
    if (!node->is_constant() || registers_.contains(node)) return {registers_.at(node)};
    std::vector<Value>& constants = program_.bytecode.constants;
    const auto [entry, is_new] =
        program_.constants.try_emplace(node->value, static_cast<int>(constants.size()));
    if (is_new) constants.push_back(node->value);
    const Source constant{entry->second, true};
    if (!node->value.is_symbolic()) return constant;
    Instruction& evaluation = add(Opcode::Evaluate, origin);
    evaluation.operands = {constant};
    return {evaluation.result = define(node)};
  }

  const Layout* layout_of(const Node* node) const {
    return program_.bytecode.layouts->of(node->type);
  }

  void emit_view(Node* view) {
    const Location location = locate(view);
    Instruction& instruction = add(Opcode::View, view->origin);
    instruction.operands = {{registers_.at(location.base)}};
    instruction.layout = layout_of(view);
    instruction.base_layout = layout_of(location.base);
    instruction.offset = location.offset * instruction.layout->item_bytes;
    instruction.result = define(view);
  }

  void emit_plain(Node* call) {
    if (locations_.is_view(call)) return emit_view(call);
    if (call->calls(Op::Bind)) {
      const Symbol symbol = *call->operand(1)->type.size().symbol();
      emit_bind(Opcode::Bind, symbol, call->operand(0), call->operand(2)->type.integer());
      std::erase(unbound_, symbol);
      return emit_symbolic_constants();
    }
    if (has_registers(call)) return emit_with_registers(call);
    if (reads_register(call)) {
      const auto index = static_cast<int>(call->operand(1)->type.integer().value());
      registers_[call] = first_results_.at(call->operand(0)) + index;
      return;
    }
    const Primitive* primitive = call->primitive();
    if (!can_run(*primitive)) {
      throw Unsupported(primitive->name + " is left in code that is about to run", call->origin);
    }
    std::vector<Source> operands;
    Node* const tested = tested_by(call);
    for (Node* argument : tested ? NodeSpan(&tested, 1) : arguments_of(call))
      operands.push_back(source(argument, call->origin));
    const Opcode opcode = primitive->op == Op::Aten ? Opcode::Aten : Opcode::Builtin;
    Instruction& instruction = add(opcode, call->origin);
    instruction.primitive = primitive;
    instruction.operands = std::move(operands);
    instruction.result = define(call);
    if (call->calls(Op::Number)) choose_arithmetic(call, instruction);
    if (call->calls(Op::Exit)) instruction.opcode = Opcode::Check;
    if (tested) instruction.opcode = Opcode::Present;
    if (call->calls(Op::ListSize)) instruction.opcode = Opcode::Length;
    if (call->calls(Op::ListAdd)) instruction.opcode = Opcode::Append;
    if (call->calls(Op::WriteAt) || call->calls(Op::AddAt)) instruction.opcode = Opcode::Update;
    if (program_.tier != Tier::Fused) return;
    if (call->calls("_local_scalar_dense")) instruction.opcode = Opcode::Item;
    // A slice whose length is read from its own result has no layout until ATen has taken it.
    if (takes_part(call) && is_addressable(call->type) && is_bound(call->type) &&
        !call->operand(0)->is_constant()) {
      instruction.opcode = call->calls("select.int") ? Opcode::Select : Opcode::Slice;
      instruction.layout = layout_of(call);
    }
  }

  static bool can_run(const Primitive& primitive) {
    constexpr std::array kCompileTime = {Op::Attach, Op::WithRule, Op::Grad,
                                         Op::Jvp,    Op::SampleOf, Op::BatchOf};
    return !primitive.writes && std::ranges::count(kCompileTime, primitive.op) == 0;
  }

  // An offset with symbols goes into the recipe.
  void add_input(Node* node, Instruction& fused, Recipe& recipe) {
    Buffer& buffer = fused.inputs.emplace_back();
    if (!node) return;
    if (!node->type.tensor()) {
      buffer = {Buffer::Place::Number, source(node, fused.origin).index};
      return;
    }
    const Location location = locate(node);
    const Layout* layout = layout_of(location.base);
    const Size offset = location.offset * layout->item_bytes;
    buffer = {Buffer::Place::Tensor, registers_.at(location.base), offset.constant().value_or(0),
              layout};
    if (offset.is_symbolic()) recipe.offsets.emplace_back(fused.inputs.size() - 1, offset);
  }

  void emit_kernel(const Unit& unit, const KernelCall& work) {
    const auto recipe = std::make_shared<Recipe>(work.recipe);
    Instruction fused{
        .opcode = Opcode::Kernel, .recipe = recipe, .origin = unit.members[0]->origin};
    for (const Node* member : unit.members) {
      if (member->calls(Op::Aten) || member->calls(Op::AddAt))
        fused.label += (fused.label.empty() ? "" : " ") + member->primitive()->label;
    }
    TORCH_INTERNAL_ASSERT(work.inputs.size() + work.outputs.size() <= kMaxBuffers);
    for (const KernelCall::Input& input : work.inputs) {
      if (input.is_presence) {
        fused.inputs.push_back({Buffer::Place::Presence, registers_.at(locate(input.node).base)});
      } else {
        add_input(input.node, fused, *recipe);
      }
    }
    std::vector<bool> is_taken(work.inputs.size());
    for (const KernelCall::Output& output : work.outputs) {
      Buffer& buffer = fused.outputs.emplace_back();
      if (!output.type) continue;
      buffer = {Buffer::Place::Tensor, output.node ? define(output.node) : code_.registers++, 0,
                program_.bytecode.layouts->of(*output.type)};
      for (size_t i = 0; output.can_overwrite && i < work.inputs.size() && buffer.reusable < 0;
           ++i) {
        if (is_taken[i] || !work.inputs[i].can_overwrite) continue;
        // The whole of a dense base, read in the order that the output is written.
        const TensorType& read = *work.inputs[i].node->type.tensor();
        const TensorType& base = *locate(work.inputs[i].node).base->type.tensor();
        const auto is_same = [&](const Buffer& input) {
          return input.index == fused.inputs[i].index && input.place != Buffer::Place::Presence;
        };
        is_taken[i] = std::ranges::count_if(fused.inputs, is_same) == 1 &&
                      read.same_layout(*output.type) && base.is_dense() &&
                      base.numel() == read.numel();
        if (is_taken[i]) buffer.reusable = fused.inputs[i].index;
      }
    }
    if (recipe->work) program_.device_code.prepare(*recipe, work.outputs[0].type->device);
    if (unit.sort == Unit::Sort::Plain && recipe->work) {
      fused.slow = unfuse(unit, bases_read_by(unit, locations_)).instructions;
      fused.slow.back().result = registers_.at(unit.members[0]);
    } else if (work.presences) {
      fused.presences = std::make_shared<Presences>(*work.presences);
      for (const Presences::Rule& rule : work.presences->rules) {
        if (rule.input < 0) continue;
        fused.inputs[rule.input].may_be_absent = true;
        fused.guards.push_back(fused.inputs[rule.input].index);
      }
    } else {
      add_slow_path(unit, work, fused);
    }
    code_.instructions.push_back(std::move(fused));
  }

  void emit_return() {
    if (const auto body = program_.bodies.find(graph_); body != program_.bodies.end()) {
      std::vector<Source> operands;
      for (Node* result : results()) operands.push_back(source(result, {}));
      if (body->second == Op::Loop) code_.carries = static_cast<int>(operands.size());
      Instruction& yield = add(Opcode::Yield, {});
      for (int i = 0; i < std::ssize(operands); ++i) {
        yield.reads_overwritten |= !operands[i].is_constant && operands[i].index < i;
      }
      yield.operands = std::move(operands);
      return;
    }
    const Source result = source(graph_->output, {});
    add(Opcode::Return, {}).operands = {result};
  }

  Program& program_;
  const Graph* graph_;
  Locations locations_;
  Code code_;
  NodeSet needed_;
  NodeSet whole_;             // Calls whose several registers are also read as a tuple.
  Nodes symbolic_constants_;  // Those that are needed, and have no register yet.
  std::vector<Symbol> unbound_;
  std::unordered_map<const Node*, int> first_results_;
  std::unordered_map<const Node*, int> registers_;
};

// Prepares the kernels that have no symbols, now that row blocks have taken the place of some.
void finish_kernels(Code& code, Bytecode& bytecode) {
  const auto is_symbolic = [](const Buffer& x) { return x.layout && x.layout->symbolic; };
  for (Instruction& next : std::exchange(code.instructions, {})) {
    if (next.lacks_kernel()) {
      std::ranges::move(next.slow, std::back_inserter(code.instructions));
      continue;
    }
    Instruction& fused = code.instructions.emplace_back(std::move(next));
    if (!fused.recipe) continue;
    Recipe recipe{fused.recipe->make, fused.recipe->is_symbolic, fused.recipe->offsets};
    if (!recipe.make) {
      recipe.make = kernels::cpu::prepare(std::get<kernels::SymbolicRegion>(*fused.recipe->work),
                                          *code.procedures);
    }
    if (!recipe.is_symbolic) fused.kernel = recipe.make({});
    fused.recipe = std::make_shared<Recipe>(std::move(recipe));
    if (fused.kernel && fused.recipe->offsets.empty() &&
        std::ranges::none_of(fused.inputs, is_symbolic) &&
        std::ranges::none_of(fused.outputs, is_symbolic)) {
      fused.recipe = nullptr;
    } else {
      fused.target = bytecode.symbolic_kernels++;
    }
  }
}

std::shared_ptr<Layouts> layouts_for(Graph* root, const Manager& manager) {
  const bool has_bodies = manager.graphs().size() > 1;
  const auto makes_list = [](const Node* call) { return call->type.is(Kind::List); };
  const bool has_lists = has_bodies || std::ranges::any_of(manager.calls(root), makes_list);
  return std::make_shared<Layouts>(has_lists || !symbols_of(root).empty(), has_lists);
}

CompiledLoop compile_whole_loop(Graph* body, Program& program) {
  Layouts& layouts = *program.bytecode.layouts;
  const Device device = loop::device::device_of(body);
  if (kernels::cuda::Module* module = program.device_code.module_for(device)) {
    CompiledLoop compiled = loop::device::compile(body, program.manager, layouts, *module);
    if (!device.is_cpu()) return compiled;
  }
  return compile_loop(body, program.manager, layouts);
}

Bytecode lower_program(Graph* root, Tier tier) {
  Program program{Manager(root), tier};
  program.bytecode.layouts = layouts_for(root, program.manager);
  if (!program.manager.free_variables(root).empty())
    throw Error("a closure can't be run on its own");
  for (const Graph* graph : program.manager.graphs()) {
    program.codes.emplace(graph, static_cast<int>(program.codes.size()));
    for (const Node* call : program.manager.calls(graph)) {
      for (Graph* body : bodies_of(call)) {
        if (!program.manager.free_variables(body).empty()) {
          throw Error("the body " + body->name + " was never lifted", call->origin);
        }
        program.bodies[body] = call->primitive()->op;
        program.results[body] = results_of(body);
      }
    }
  }
  const auto procedures = std::make_shared<kernels::cpu::Procedures>();
  for (Graph* graph : program.manager.graphs()) {
    Code code = Lowering(program, graph).run();
    if (code.carries >= 0 && tier == Tier::Fused) {
      CompiledLoop loop = compile_whole_loop(graph, program);
      code.native = std::move(loop.native);
      code.obstacle = std::move(loop.obstacle);
    }
    code.procedures = code.native ? std::make_shared<kernels::cpu::Procedures>() : procedures;
    if (runs_generated_code(graph)) group_in_row_blocks(code);
    finish_kernels(code, program.bytecode);
    program.bytecode.codes.push_back(std::move(code));
  }
  test_base_cases_in_callers(program.bytecode.codes);
  for (Code& code : program.bytecode.codes) {
    program.bytecode.workspace_bytes =
        std::max(program.bytecode.workspace_bytes, plan_memory(code));
  }
  program.device_code.load();
  return std::move(program.bytecode);
}

}  // namespace

Bytecode lower(Graph* root, Tier tier) {
  try {
    return lower_program(root, tier);
  } catch (const kernels::cuda::Unavailable& failure) {
    TORCH_WARN_ONCE("torch_anf runs CUDA operators through ATen, unfused: ", failure.what());
    return lower_program(root, Tier::Aten);
  }
}

}  // namespace anf::vm
