// Records that backward meets one after another, with no cut between. They run as one program.
#pragma once

#include "autograd/tape/tape.h"

namespace anf::tape {

// Gradients are summed in numbered cells, one for each output of a node.
inline constexpr int64_t kNoCell = -1;
void add_cotangent(at::Tensor& cell, at::Tensor gradient);

class Stretch {
 public:
  Stretch(Caches& caches, variable_list& cells) : caches_(caches), cells_(cells) {}

  // The record takes its douts from the cells `from`, and credits its inputs' gradients to `to`.
  void add(const Record& record, c10::IntArrayRef from, c10::IntArrayRef to);

  // Runs what has been added, and starts afresh.
  void flush();

 private:
  int64_t argument(const IValue& value);
  int64_t local_cell(int64_t cell);
  std::shared_ptr<const Program> compile() const;

  Caches& caches_;
  variable_list& cells_;
  // For each record: its rule, the argument of each value that it reads, an argument or kNoCell and
  // a local cell for each dout, and a local cell for each gradient. This is all of the structure.
  Key key_;
  std::vector<const CallRule*> rules_;
  std::vector<IValue> arguments_;
  ska::flat_hash_map<const c10::TensorImpl*, int64_t> positions_;
  // Local cells are numbered as they are met. Those that no record takes are the results.
  ska::flat_hash_map<int64_t, int64_t> locals_;
  std::vector<int64_t> destinations_;
};

}  // namespace anf::tape
