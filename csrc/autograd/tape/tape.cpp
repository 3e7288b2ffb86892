#include "autograd/tape/tape.h"

namespace anf::tape {

bool Record::is_fresh() const {
  return std::ranges::all_of(saved, [](const Saved& entry) {
    return !entry.value.isTensor() || entry.value.toTensor()._version() == entry.version;
  });
}

Tape::Tape(std::shared_ptr<Caches> caches, edge_list sources)
    : caches(std::move(caches)), sources(std::move(sources)) {}

void Tape::add(Record record) {
  const Record& kept = records_.emplace_back(std::move(record));
  by_node_[kept.node.get()] = &kept;
}

const Record* Tape::find(const torch::autograd::Node* node) const {
  const auto found = by_node_.find(node);
  return found == by_node_.end() ? nullptr : found->second;
}

}  // namespace anf::tape
