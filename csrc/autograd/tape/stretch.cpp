#include "autograd/tape/stretch.h"

#include "autograd/tape/program.h"
#include "composite/sensitivity.h"
#include "opt/passes.h"

namespace anf::tape {

void add_cotangent(at::Tensor& cell, at::Tensor gradient) {
  if (!gradient.defined()) return;
  // ATen adds a sparse tensor to a dense one, but not the other way round.
  if (cell.defined()) gradient = cell.is_sparse() ? gradient.add(cell) : cell.add(gradient);
  cell = std::move(gradient);
}

int64_t Stretch::argument(const IValue& value) {
  const int64_t next = std::ssize(arguments_);
  if (value.isTensor()) {
    const auto [entry, is_new] = positions_.emplace(value.unsafeToTensorImpl(), next);
    if (!is_new) return entry->second;
  }
  arguments_.push_back(value);
  return next;
}

int64_t Stretch::local_cell(int64_t cell) {
  if (cell == kNoCell) return kNoCell;
  const auto [entry, is_new] = locals_.emplace(cell, std::ssize(destinations_));
  if (is_new) destinations_.push_back(cell);
  return entry->second;
}

void Stretch::add(const Record& record, c10::IntArrayRef from, c10::IntArrayRef to) {
  rules_.push_back(record.rule.get());
  key_.add(record.rule->id);
  for (const Record::Saved& saved : record.saved) key_.add(argument(saved.value));
  for (const int64_t cell : from) {
    const int64_t local = local_cell(cell);
    const bool has_arrived = cell != kNoCell && cells_[cell].defined();
    key_.add({has_arrived ? argument(std::exchange(cells_[cell], {})) : kNoCell, local});
    if (local != kNoCell) destinations_[local] = kNoCell;
  }
  for (const int64_t cell : to) key_.add(local_cell(cell));
}

std::shared_ptr<const Program> Stretch::compile() const {
  ++caches_.compilations;
  Module module(caches_.host);
  Builder builder(module.add_graph("tape_backward"), {.role = Role::Backward});
  Graph* graph = builder.graph;
  for (const IValue& value : arguments_) {
    graph->add_parameter("saved", value.isTensor() ? vm::type_of(value.toTensor())
                                                   : Type::of(vm::to_constant(value)).kind());
  }
  const int64_t* word = key_.words.begin();
  const auto next_of = [&](const Nodes& nodes) {
    const int64_t index = *word++;
    return index == kNoCell ? builder.zero() : nodes[index];
  };
  Nodes sums(destinations_.size(), builder.zero());
  for (const CallRule* rule : rules_) {
    ++word;
    ++builder.origin.order;
    Nodes operands;
    for (size_t i = 0; i < rule->reads.size(); ++i) operands.push_back(next_of(graph->parameters));
    bool has_dout = false;
    for (size_t i = 0; i < rule->outputs.size(); ++i) {
      Node* arrived = next_of(graph->parameters);
      operands.push_back(add_sensitivities(builder, arrived, next_of(sums)));
      has_dout |= !operands.back()->type.is(Kind::Zero);
    }
    const Nodes gradients =
        has_dout ? rule->emit(builder, operands) : Nodes(rule->inputs.size(), builder.zero());
    for (Node* gradient : gradients) {
      const int64_t cell = *word++;
      if (cell != kNoCell) sums[cell] = add_sensitivities(builder, sums[cell], gradient);
    }
  }
  Nodes results;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (destinations_[i] != kNoCell) results.push_back(sums[i]);
  }
  graph->output = builder.tuple(std::move(results));
  optimize(graph);
  return std::make_shared<Program>(graph, current_tier());
}

void Stretch::flush() {
  if (rules_.empty()) return;
  key_.add({kNoCell, static_cast<int64_t>(current_tier())});
  for (const IValue& value : arguments_) {
    if (!value.isTensor()) continue;
    const at::Tensor& tensor = value.toTensor();
    key_.add({static_cast<int64_t>(tensor.scalar_type()), tensor.dim()});
    key_.add(tensor.sizes());
    key_.add(tensor.strides());
  }
  std::shared_ptr<const Program> program = caches_.programs.find(key_);
  if (!program) program = caches_.programs.put(key_, compile());

  variable_list results = program->run(std::exchange(arguments_, {}));
  for (size_t next = 0; const int64_t cell : destinations_) {
    if (cell != kNoCell) add_cotangent(cells_[cell], std::move(results[next++]));
  }
  key_.words.clear();
  rules_.clear();
  positions_.clear();
  locals_.clear();
  destinations_.clear();
}

}  // namespace anf::tape
