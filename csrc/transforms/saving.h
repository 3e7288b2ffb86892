// Chooses which of forward's values are saved for backward, and which backward computes again.
//
// The choice is a minimum cut between the two. Saving just what the rules read is one such cut, and
// is what eager does, so the result never costs more.
#pragma once

#include "ir/graph.h"

namespace anf {

// All in bytes of memory traffic.
class SavingCosts {
 public:
  // For what is saved only if there is no other way.
  static constexpr int64_t kProhibitive = int64_t{1} << 50;
  // How much dearer it is to save a value that the user has asked to have computed again.
  static constexpr int64_t kReluctance = 1024;

  virtual ~SavingCosts() = default;
  virtual int64_t of_saving(Node* node) const = 0;
  // From its operands. Nothing if that can't be done.
  virtual std::optional<int64_t> of_computing(Node* node) const = 0;
};

// With a guess for each size that has symbols.
int64_t bytes_of(const Node* node);

// The cheapest values to save, from which backward can get all that is `needed`.
Nodes choose_saved(NodeSpan needed, const SavingCosts& costs);

}  // namespace anf
