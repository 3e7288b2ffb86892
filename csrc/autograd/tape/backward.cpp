#include "autograd/tape/backward.h"

#include <torch/csrc/autograd/engine.h>

#include <queue>

#include "autograd/tape/stretch.h"

namespace anf::tape {
namespace {

namespace autograd = torch::autograd;

bool has_pre_hooks(autograd::Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty();
}

variable_list after_tensor_hooks(autograd::Node& node, variable_list douts) {
  for (const auto& hook : node.tensor_pre_hooks()) douts = (*hook)(douts);
  for (const auto& [place, hook] : node.retains_grad_hooks()) douts = (*hook)(douts);
  return douts;
}

// The generated nodes end in a number or in "_copy", and a user's Function in "Backward".
bool is_pytorch_formula(const std::string& name) {
  return std::isdigit(name.back()) != 0 || name.ends_with("_copy") ||
         name.starts_with("torch::autograd::Copy");
}

class Walk {
 public:
  Walk(const Tape& tape, const Report& report)
      : tape_(tape), report_(report), stretch_(*tape.caches, cells_) {}

  variable_list run(const edge_list& roots, variable_list douts, const std::vector<bool>& wanted) {
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!tape_.sources[i].is_valid()) continue;
      const int64_t cell = link(tape_.sources[i]).cell;
      if (uses_[cell] != Use::Wanted) uses_[cell] = wanted[i] ? Use::Wanted : Use::Ignored;
    }
    for (size_t i = 0; i < roots.size(); ++i) {
      const Link root = link(roots[i]);
      if (root.vertex) discover(*root.vertex);
      if (root.cell != kNoCell) add_cotangent(cells_[root.cell], std::move(douts[i]));
    }
    for (Vertex& vertex : vertices_) {
      if (vertex.is_needed && vertex.waiting == 0) ready_.push(&vertex);
    }
    while (!ready_.empty()) {
      const Vertex& vertex = *ready_.top();
      ready_.pop();
      visit(vertex);
    }
    stretch_.flush();
    return results(wanted);
  }

 private:
  // A source's cell ends the walk, whether or not its gradient was asked for.
  enum class Use : uint8_t { Passed, Wanted, Ignored };

  struct Vertex;
  struct Link {
    Vertex* vertex = nullptr;  // Null at a source.
    int64_t cell = kNoCell;
  };

  struct Vertex {
    autograd::Node* node;
    int64_t first_cell;
    uint32_t cells;
    const Record* record = nullptr;  // Null for a cut.
    c10::SmallVector<Link, 3> links;
    int waiting = 0;  // For this many links from needed vertices.
    bool is_seen = false;
    bool is_needed = false;
  };

  // Eager's order, which frees memory as eager does.
  struct RanEarlier {
    bool operator()(const Vertex* a, const Vertex* b) const {
      return a->node->sequence_nr() < b->node->sequence_nr();
    }
  };

  Link link(const Edge& edge) {
    if (!edge.is_valid()) return {};
    Vertex*& vertex = by_node_[edge.function.get()];
    if (!vertex) {
      const uint32_t count = edge.function->num_inputs();
      vertex = &vertices_.emplace_back(Vertex{edge.function.get(), std::ssize(cells_), count});
      cells_.resize(cells_.size() + count);
      uses_.resize(cells_.size(), Use::Passed);
    }
    const int64_t cell = vertex->first_cell + edge.input_nr;
    return {uses_[cell] == Use::Passed ? vertex : nullptr, cell};
  }

  void expand(Vertex& vertex) {
    vertex.is_seen = true;
    const Record* record = tape_.find(vertex.node);
    // If a value is gone, PyTorch's node either does without it or raises as eager does.
    if (record && record->is_fresh() && vertex.node->post_hooks().empty()) vertex.record = record;
    // It would add to the weights' .grad, and give the tape nothing for them.
    TORCH_CHECK_NOT_IMPLEMENTED(
        record || vertex.node->num_outputs() == 0 || vertex.node->name() != kReentrantCheckpoint,
        "a tape cannot follow a reentrant checkpoint: pass use_reentrant=False");
    const auto edges = vertex.record ? c10::ArrayRef<Edge>(record->inputs)
                                     : c10::ArrayRef<Edge>(vertex.node->next_edges());
    for (const Edge& edge : edges) vertex.links.push_back(link(edge));
  }

  // Keeps the links that lead to a wanted source.
  void prune_links(Vertex& vertex) {
    for (Link& next : vertex.links) {
      if (next.cell == kNoCell) continue;
      if (next.vertex ? next.vertex->is_needed : uses_[next.cell] == Use::Wanted) {
        vertex.is_needed = true;
        if (next.vertex) ++next.vertex->waiting;
      } else {
        next = {};
      }
    }
  }

  void discover(Vertex& root) {
    if (root.is_seen) return;
    expand(root);
    std::vector<std::pair<Vertex*, size_t>> path = {{&root, 0}};
    while (!path.empty()) {
      auto& [vertex, position] = path.back();
      if (position == vertex->links.size()) {
        prune_links(*vertex);
        path.pop_back();
      } else if (Vertex* next = vertex->links[position++].vertex; next && !next->is_seen) {
        expand(*next);
        path.emplace_back(next, 0);
      }
    }
  }

  int64_t own_cell(const Vertex& vertex, uint32_t place) const {
    const int64_t cell = vertex.first_cell + place;
    return uses_[cell] == Use::Passed ? cell : kNoCell;
  }

  variable_list take_douts(const Vertex& vertex) {
    variable_list douts(vertex.node->num_inputs());
    for (uint32_t place = 0; place < vertex.cells; ++place) {
      const int64_t cell = own_cell(vertex, place);
      if (cell != kNoCell) douts[place] = std::exchange(cells_[cell], {});
    }
    return douts;
  }

  void run_pre_hooks(const Vertex& vertex) {
    stretch_.flush();
    variable_list douts = after_tensor_hooks(*vertex.node, take_douts(vertex));
    for (const auto& hook : vertex.node->pre_hooks()) douts = (*hook)(douts);
    for (uint32_t place = 0; place < vertex.cells; ++place) {
      const int64_t cell = own_cell(vertex, place);
      if (cell != kNoCell) cells_[cell] = std::move(douts[place]);
    }
  }

  // Returns false if a dout is one that no program takes, such as a sparse one.
  bool add_to_stretch(const Vertex& vertex) {
    c10::SmallVector<int64_t, 4> from;
    c10::SmallVector<int64_t, 4> to;
    for (const uint32_t place : vertex.record->places) {
      const int64_t cell = from.emplace_back(own_cell(vertex, place));
      if (cell != kNoCell && cells_[cell].defined() && !is_ordinary(cells_[cell])) return false;
    }
    for (const Link& next : vertex.links) to.push_back(next.cell);
    stretch_.add(*vertex.record, from, to);
    return true;
  }

  void cut(const Vertex& vertex) {
    autograd::Node& node = *vertex.node;
    // A node would ask that backward which of its gradients are wanted.
    const auto* running = autograd::get_current_graph_task_exec_info();
    TORCH_CHECK_NOT_IMPLEMENTED(!running || running->empty(), "a pullback through ", node.name(),
                                " cannot run inside torch.autograd.grad");
    if (is_pytorch_formula(node.name())) report_(node.name());
    stretch_.flush();

    const variable_list douts = take_douts(vertex);
    variable_list gradients = node(variable_list(douts));
    autograd::validate_outputs(node.next_edges(), gradients, [&](const std::string& problem) {
      return node.name() + " returned an " + problem;
    });
    for (const auto& hook : node.post_hooks()) gradients = (*hook)(gradients, douts);
    for (size_t i = 0; i < gradients.size(); ++i) {
      const int64_t cell = vertex.record ? linked_cell(vertex, i) : vertex.links[i].cell;
      if (cell != kNoCell) add_cotangent(cells_[cell], std::move(gradients[i]));
    }
  }

  // A record's links are in its rule's order, which need not be its node's.
  int64_t linked_cell(const Vertex& vertex, size_t output) const {
    const auto& inputs = vertex.record->inputs;
    const Edge& edge = vertex.node->next_edge(output);
    if (!edge.is_valid()) return kNoCell;
    const auto* found = std::ranges::find(inputs, edge);
    TORCH_CHECK_NOT_IMPLEMENTED(found != inputs.end(), "a tape cannot pass a gradient that is not ",
                                "a plain dense tensor to ", vertex.node->name());
    return vertex.links[found - inputs.begin()].cell;
  }

  void visit(const Vertex& vertex) {
    if (has_pre_hooks(*vertex.node)) run_pre_hooks(vertex);
    if (!vertex.record || !add_to_stretch(vertex)) cut(vertex);
    for (const Link& next : vertex.links) {
      if (next.vertex && --next.vertex->waiting == 0) ready_.push(next.vertex);
    }
  }

  variable_list results(const std::vector<bool>& wanted) {
    variable_list gradients(wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      const Edge& source = tape_.sources[i];
      if (!wanted[i] || !source.is_valid()) continue;
      const int64_t cell = link(source).cell;
      autograd::Node& node = *source.function;
      // Hooks run once, though a tensor may be listed twice.
      if (std::exchange(uses_[cell], Use::Ignored) == Use::Wanted && cells_[cell].defined() &&
          has_pre_hooks(node)) {
        variable_list douts(node.num_inputs());
        douts[source.input_nr] = cells_[cell];
        cells_[cell] = after_tensor_hooks(node, std::move(douts))[source.input_nr];
      }
      gradients[i] = cells_[cell];
    }
    return gradients;
  }

  const Tape& tape_;
  const Report& report_;
  std::deque<Vertex> vertices_;
  ska::flat_hash_map<const autograd::Node*, Vertex*> by_node_;
  std::priority_queue<Vertex*, std::vector<Vertex*>, RanEarlier> ready_;
  variable_list cells_;
  std::vector<Use> uses_;  // For each cell.
  Stretch stretch_;
};

}  // namespace

variable_list backward(const Tape& tape, const edge_list& roots, variable_list douts,
                       const std::vector<bool>& wanted, const Report& report) {
  return Walk(tape, report).run(roots, std::move(douts), wanted);
}

}  // namespace anf::tape
