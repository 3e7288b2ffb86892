// The eager tape: the calls that ran while it was open, each with its rule and what that reads.
//
// PyTorch builds its own graph meanwhile, and the tape knows a call by the node that it got there.
// So writes, views and grad mode mean just what they do in eager, and a node with no record, such
// as an autograd.Function's, is a cut: backward calls that node.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "autograd/tape/call_rule.h"
#include "autograd/versions.h"

namespace anf::tape {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::variable_list;

class Program;

// What tapes share.
struct Caches {
  explicit Caches(std::shared_ptr<Host> host) : host(std::move(host)) {}

  std::shared_ptr<Host> host;
  Cache<const CallRule> rules{8192};
  Cache<const Program> programs{256};
  std::atomic<int64_t> compilations = 0;  // Of programs.
};

struct Record {
  struct Saved {
    IValue value;
    int64_t version = 0;
  };

  // Whether nothing that the rule reads has been overwritten.
  bool is_fresh() const;

  std::shared_ptr<const CallRule> rule;
  NodePointer node;
  c10::SmallVector<Saved, 2> saved;      // For each of the rule's reads,
  c10::SmallVector<Edge, 3> inputs;      // inputs,
  c10::SmallVector<uint32_t, 1> places;  // and outputs: its number in the node.
};

class Tape {
 public:
  // Gradients stop at the `sources`. An edge that isn't valid never gets one.
  Tape(std::shared_ptr<Caches> caches, edge_list sources);

  void add(Record record);
  const Record* find(const torch::autograd::Node* node) const;

  const std::shared_ptr<Caches> caches;
  const edge_list sources;

 private:
  std::deque<Record> records_;
  ska::flat_hash_map<const torch::autograd::Node*, const Record*> by_node_;
};

}  // namespace anf::tape
