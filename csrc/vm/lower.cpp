#include "vm/lower.h"

#include <algorithm>
#include <array>

#include "ops/infer.h"
#include "ops/primitives.h"
#include "vm/fuse.h"
#include "vm/memory_plan.h"
#include "vm/raw_work.h"

namespace anf::vm {
namespace {

// What every graph of one program shares.
struct Program {
  Manager manager;
  Tier tier;
  Bytecode bytecode;
  std::unordered_map<const Graph*, int> codes;
  std::unordered_map<Value, int, Hash> constants;
};

class Lowering {
 public:
  Lowering(Program& program, const Graph* graph) : program_(program), graph_(graph) {
    if (program.tier == Tier::Raw) locations_ = Locations(program.manager.calls(graph));
  }

  Code run() {
    code_.name = graph_->name;
    code_.parameters = static_cast<int>(graph_->parameters.size());
    for (const Node* parameter : graph_->parameters) define(parameter);
    for (const Node* variable : program_.manager.free_variables(graph_)) define(variable);

    const std::vector<Unit> units =
        fuse(graph_, program_.manager, program_.tier == Tier::Raw ? &locations_ : nullptr);
    // Backwards, since what a unit must store depends on its readers.
    std::vector<std::optional<RawWork>> works(units.size());
    need(graph_->output);
    for (size_t i = units.size(); i-- > 0;) works[i] = plan(units[i]);
    for (size_t i = 0; i < units.size(); ++i) {
      if (const auto& work = works[i]) {
        emit_raw(units[i], *work);
      } else if (units[i].sort == Unit::Sort::Plain && needed_.contains(units[i].members[0])) {
        emit_plain(units[i].members[0]);
      }
    }
    emit_return();
    return std::move(code_);
  }

 private:
  // after(x, y) only orders the schedule, and is x. A captured one has a register of its own.
  Node* local(Node* node) const {
    while (node->graph == graph_ && node->calls(Op::After)) node = node->operand(0);
    return node;
  }

  Location locate(Node* node) const {
    Location location = locations_.of(local(node));
    while (local(location.base) != location.base) {
      const Location further = locations_.of(local(location.base));
      location = {further.base, location.offset + further.offset};
    }
    return location;
  }

  void need(Node* node) {
    node = local(node);
    if (const Graph* closure = node->as_graph()) {
      for (Node* variable : program_.manager.free_variables(closure))
        needed_.insert(local(variable));
    } else if (!node->is_constant()) {
      needed_.insert(node);
    }
  }

  std::optional<RawWork> plan(const Unit& unit) {
    Node* first = unit.members[0];
    if (unit.sort == Unit::Sort::Plain) {
      // A function may have effects, whether or not its result is read.
      if (!first->primitive() || first->primitive()->has_effect) needed_.insert(first);
      if (!needed_.contains(first)) return std::nullopt;
      if (locations_.is_view(first)) {
        need(locate(first).base);
      } else {
        need(first->callee());
        for (Node* argument : arguments_of(first)) need(argument);
      }
      return std::nullopt;
    }
    Nodes outputs = unit.members;
    std::erase_if(outputs, [&](const Node* member) { return !needed_.contains(member); });
    if (outputs.empty()) return std::nullopt;
    RawWork work = unit.sort == Unit::Sort::Region
                       ? region_work(unit.members, outputs, unit.compute, locations_)
                       : own_work(first, outputs);
    for (const RawWork::Input& input : work.inputs) {
      if (input.node) need(locate(input.node).base);
    }
    return work;
  }

  int define(const Node* node) { return registers_[node] = code_.registers++; }

  Instruction& add(Opcode opcode, const Origin& origin) {
    return code_.instructions.emplace_back(Instruction{.opcode = opcode, .origin = origin});
  }

  Source source(Node* node, const Origin& origin) {
    node = local(node);
    if (const Graph* graph = node->as_graph()) {
      std::vector<Source> captures;
      for (Node* variable : program_.manager.free_variables(graph))
        captures.push_back(source(variable, origin));
      Instruction& closure = add(Opcode::Closure, origin);
      closure.target = program_.codes.at(graph);
      closure.operands = std::move(captures);
      return {closure.result = code_.registers++};
    }
    if (!node->is_constant()) return {registers_.at(node)};
    std::vector<Value>& constants = program_.bytecode.constants;
    const auto [entry, is_new] =
        program_.constants.try_emplace(node->value, static_cast<int>(constants.size()));
    if (is_new) constants.push_back(node->value);
    return {entry->second, true};
  }

  // The register of a tensor whose memory is about to be read.
  int conformed(const Node* base, const Origin& origin) {
    const int index = registers_.at(base);
    if (trusted_.insert(index).second) {
      Instruction& conform = add(Opcode::Conform, origin);
      conform.result = index;
      conform.type = *base->type.tensor();
    }
    return index;
  }

  void emit_view(Node* view) {
    const Location location = locate(view);
    const int base = conformed(location.base, view->origin);
    Instruction& instruction = add(Opcode::View, view->origin);
    instruction.operands = {{base}};
    instruction.type = *view->type.tensor();
    instruction.offset = location.offset;
    instruction.result = define(view);
  }

  void emit_plain(Node* call) {
    if (locations_.is_view(call)) return emit_view(call);
    const Primitive* primitive = call->primitive();
    if (primitive && !can_run(*primitive)) {
      throw Unsupported(primitive->name + " is left in code that is about to run", call->origin);
    }
    std::vector<Source> operands;
    if (!primitive) operands.push_back(source(call->callee(), call->origin));
    for (Node* argument : arguments_of(call)) operands.push_back(source(argument, call->origin));
    const Opcode opcode = !primitive                  ? Opcode::Call
                          : primitive->op == Op::Aten ? Opcode::Aten
                                                      : Opcode::Builtin;
    Instruction& instruction = add(opcode, call->origin);
    instruction.primitive = primitive;
    instruction.operands = std::move(operands);
    instruction.result = define(call);
  }

  static bool can_run(const Primitive& primitive) {
    constexpr std::array kCompileTime = {Op::Partial, Op::Attach, Op::WithRule, Op::Grad, Op::J};
    return !primitive.writes && std::ranges::count(kCompileTime, primitive.op) == 0;
  }

  Buffer input_buffer(Node* node, const Origin& origin) {
    if (!node) return {};
    if (!node->type.tensor()) return {Buffer::Place::Number, registers_.at(local(node))};
    const Location location = locate(node);
    const auto element = static_cast<int64_t>(c10::elementSize(node->type.tensor()->dtype));
    return {Buffer::Place::Tensor, conformed(location.base, origin), location.offset * element};
  }

  void emit_raw(const Unit& unit, const RawWork& work) {
    Instruction raw{
        .opcode = Opcode::Raw, .kernel = work.kernel, .origin = unit.members[0]->origin};
    for (const Node* member : unit.members) {
      if (member->calls(Op::Aten))
        raw.label += (raw.label.empty() ? "" : " ") + member->primitive()->label;
    }
    for (const RawWork::Input& input : work.inputs)
      raw.inputs.push_back(input_buffer(input.node, raw.origin));
    std::vector<bool> is_taken(work.inputs.size());
    for (const RawWork::Output& output : work.outputs) {
      Buffer& buffer = raw.outputs.emplace_back();
      if (!output.type) continue;
      buffer = {Buffer::Place::Tensor, output.node ? define(output.node) : code_.registers++, 0,
                *output.type};
      trusted_.insert(buffer.index);
      for (size_t i = 0; output.can_overwrite && i < work.inputs.size() && buffer.reusable < 0;
           ++i) {
        if (is_taken[i] || !work.inputs[i].can_overwrite) continue;
        // The whole of a dense base, read in the order that the output is written.
        const TensorType& read = *work.inputs[i].node->type.tensor();
        const TensorType& base = *locate(work.inputs[i].node).base->type.tensor();
        is_taken[i] =
            read.same_layout(buffer.type) && base.is_dense() && base.numel() == read.numel();
        if (is_taken[i]) buffer.reusable = raw.inputs[i].index;
      }
    }
    code_.instructions.push_back(std::move(raw));
  }

  void emit_return() {
    const Source result = source(graph_->output, {});
    Instruction* last = code_.instructions.empty() ? nullptr : &code_.instructions.back();
    if (last && last->opcode == Opcode::Call && !result.is_constant &&
        last->result == result.index) {
      last->opcode = Opcode::TailCall;
      last->result = -1;
    } else {
      add(Opcode::Return, {}).operands = {result};
    }
  }

  Program& program_;
  const Graph* graph_;
  Locations locations_;
  Code code_;
  std::unordered_set<const Node*> needed_;
  std::unordered_map<const Node*, int> registers_;
  std::unordered_set<int> trusted_;  // Registers known to hold the layout that their type says.
};

}  // namespace

Bytecode lower(Graph* root, Tier tier) {
  Program program{Manager(root), tier};
  if (!program.manager.free_variables(root).empty())
    throw Error("a closure can't be run on its own");
  for (const Graph* graph : program.manager.graphs()) {
    program.codes.emplace(graph, static_cast<int>(program.codes.size()));
  }
  for (const Graph* graph : program.manager.graphs()) {
    Code code = Lowering(program, graph).run();
    program.bytecode.workspace_bytes =
        std::max(program.bytecode.workspace_bytes, plan_memory(code));
    program.bytecode.codes.push_back(std::move(code));
  }
  return std::move(program.bytecode);
}

}  // namespace anf::vm
