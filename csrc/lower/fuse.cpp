// An edge either can lie inside a region or is a barrier. Calls are given times that rise across
// every barrier, and only calls with equal times are joined, so no region can depend on itself.
#include "lower/fuse.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "lower/devices.h"
#include "lower/kernel_call.h"
#include "ops/control.h"

namespace anf::vm {
namespace {

// A region holds all of its inputs at once, so a long sum is cut into several.
constexpr size_t kMaxInputs = 20;
constexpr size_t kMaxMembers = 160;

// Each `bind` goes straight after the call that it reads. Whatever else reads that call has the
// symbol in its operand's type, and a pass may have put it first: a copy made before a write, say.
Nodes with_early_binds(const Nodes& calls) {
  const auto follows_call = [](const Node* call) {
    return call->calls(Op::Bind) && call->operand(0)->is_call() &&
           call->operand(0)->graph == call->graph;
  };
  std::unordered_map<const Node*, Nodes> binds;
  for (Node* call : calls) {
    if (follows_call(call)) binds[call->operand(0)].push_back(call);
  }
  Nodes ordered;
  for (Node* call : calls) {
    if (follows_call(call)) continue;
    ordered.push_back(call);
    if (const auto found = binds.find(call); found != binds.end())
      ordered.insert(ordered.end(), found->second.begin(), found->second.end());
  }
  return ordered;
}

class Fuser {
 public:
  Fuser(const Graph* graph, const Manager& manager)
      : manager_(manager),
        fuses_on_cpu_(runs_generated_code(graph)),
        calls_(with_early_binds(manager.calls(graph))),
        inputs_(calls_.size()),
        spaces_(calls_.size()),
        products_(calls_.size()),
        leaders_(calls_.size()) {
    std::iota(leaders_.begin(), leaders_.end(), 0);
    for (size_t i = 0; i < calls_.size(); ++i) {
      positions_[calls_[i]] = i;
      for (Node* input : calls_[i]->inputs) {
        const Graph* closure = input->as_graph();
        for (const Node* needed :
             closure ? NodeSpan(manager.free_variables(closure)) : NodeSpan(&input, 1)) {
          if (const auto found = positions_.find(needed); found != positions_.end())
            inputs_[i].push_back(found->second);
        }
      }
      await_binds(i);
    }
  }

  std::vector<Unit> run(const Locations* locations) {
    if (locations) {
      find_spaces(*locations);
      join_neighbours(join_siblings(join_late()), *locations);
    }
    return schedule(make_units(locations != nullptr));
  }

 private:
  // A use of a symbol is no edge of the graph, but must still follow its `bind`.
  void await_binds(size_t i) {
    const Node* call = calls_[i];
    if (call->calls(Op::Bind)) binds_.push_back(i);
    if (binds_.empty() || call->calls(Op::Bind)) return;
    std::vector<Symbol> used;
    call->type.list_symbols(used);
    for (const Node* operand : call->operands()) operand->type.list_symbols(used);
    const bool runs_graphs = !call->primitive() || is_control(call);
    for (const size_t bind : binds_) {
      if (runs_graphs ||
          std::ranges::count(used, *calls_[bind]->operand(1)->type.size().symbol()) > 0) {
        inputs_[i].push_back(bind);
      }
    }
  }

  void find_spaces(const Locations& locations) {
    for (size_t i = 0; i < calls_.size(); ++i) {
      std::optional<Space>& space = spaces_[i];
      products_[i] = product_in(calls_[i]);
      if (!locations.is_view(calls_[i]) && !products_[i]) space = region_space(calls_[i]);
      if (space && space->device.is_cpu() && !fuses_on_cpu_) space.reset();
      if (!space) continue;
      // Readers take a fill as a constant, so it joins nothing and is usually dropped.
      if (calls_[i]->calls("full")) space->is_elementwise = false;
      for (size_t input : inputs_[i]) {
        if (!space->compute && spaces_[input]) space->compute = spaces_[input]->compute;
      }
      if (!space->compute) space->compute = kernels::Element::F32;
    }
  }

  // A term of this sum that is a matrix product, and can take the other as its addend. Or null.
  const Node* product_in(const Node* sum) const {
    for (const size_t side : {1, 0}) {
      if (!can_add_in_product(sum, side)) continue;
      const auto product = positions_.find(sum->operand(side));
      if (product == positions_.end() || manager_.uses(product->first).size() != 1) continue;
      // A product that waited would keep its operands alive, and a region can add for nothing.
      const auto addend = positions_.find(sum->operand(1 - side));
      if (addend == positions_.end()) return product->first;
      if (addend->second < product->second && !spaces_[addend->second]) return product->first;
      if (side == 1 && sum->calls(Op::Accumulate)) return product->first;
    }
    return nullptr;
  }

  bool can_join(size_t input, size_t user) const {
    const std::optional<Space>& from = spaces_[input];
    const std::optional<Space>& to = spaces_[user];
    return from && to && from->is_elementwise && from->compute == to->compute &&
           from->shape == to->shape && from->device == to->device;
  }

  size_t leader(size_t i) {
    while (leaders_[i] != i) i = leaders_[i] = leaders_[leaders_[i]];
    return i;
  }

  // Runs each call as late as it can, which joins it to its first user. Returns the depths.
  std::vector<int> join_late() {
    std::vector<int> depths(calls_.size());
    for (size_t user = calls_.size(); user-- > 0;) {
      for (size_t input : inputs_[user]) {
        depths[input] = std::max(depths[input], depths[user] + (can_join(input, user) ? 0 : 1));
      }
    }
    for (size_t user = 0; user < calls_.size(); ++user) {
      for (size_t input : inputs_[user]) {
        if (depths[input] == depths[user]) leaders_[leader(input)] = leader(user);
      }
    }
    return depths;
  }

  // Runs each group as early as it can, which joins side results, such as a bias's gradient, to
  // the region that they read. Returns the times.
  std::vector<int> join_siblings(const std::vector<int>& depths) {
    std::vector<std::vector<size_t>> groups(calls_.size());
    for (size_t i = 0; i < calls_.size(); ++i) groups[leader(i)].push_back(i);
    std::erase_if(groups, [](const auto& group) { return group.empty(); });
    std::ranges::stable_sort(groups, std::greater(),
                             [&](const auto& group) { return depths[group[0]]; });

    std::vector<int> times(calls_.size(), -1);
    for (const std::vector<size_t>& group : groups) {
      int time = 0;
      for (size_t user : group) {
        for (size_t input : inputs_[user])
          time = std::max(time, times[input] + (can_join(input, user) ? 0 : 1));
      }
      for (size_t user : group) {
        for (size_t input : inputs_[user]) {
          if (times[input] == time) leaders_[leader(input)] = leader(user);
        }
      }
      for (size_t member : group) times[member] = time;
    }
    return times;
  }

  // Small regions that read the same memory share the cost of starting, and of gathering it. On a
  // device a launch costs so much that they need have no memory in common.
  void join_neighbours(const std::vector<int>& times, const Locations& locations) {
    constexpr int64_t kMostElements = 1024, kMostOnDevice = 65'536;
    std::map<std::tuple<int, uint64_t, kernels::Element, std::string>, size_t> readers;
    for (size_t i = 0; i < calls_.size(); ++i) {
      const std::optional<Space>& space = spaces_[i];
      if (!space) continue;
      const bool is_on_cpu = space->device.is_cpu();
      if (product_of(space->shape).hint() > (is_on_cpu ? kMostElements : kMostOnDevice)) continue;
      const std::string shape =
          comma_separated(space->shape, std::mem_fn(&Size::str)) + "@" + space->device.str();
      for (Node* operand : calls_[i]->operands()) {
        const Node* base = locations.of(operand).base;
        if (!base->type.tensor() || base->calls("full")) continue;
        const uint64_t memory = is_on_cpu ? base->id : 0;
        const auto first =
            readers.try_emplace({times[i], memory, space->compute.value(), shape}, i).first;
        leaders_[leader(i)] = leader(first->second);
      }
    }
  }

  // A call with several results has a kernel only if each is read once, by a known index.
  bool runs_library_kernel(const Node* call) const {
    if (!has_library_kernel(call)) return false;
    if (!call->type.is(Kind::Tuple)) return true;
    std::unordered_set<int64_t> indices;
    return std::ranges::all_of(manager_.uses(call), [&](const Use& use) {
      const Node* read = use.user;
      return read && read->calls(Op::GetItem) && read->graph == call->graph &&
             is_addressable(read->type) && read->operand(1)->type.integer() >= 0 &&
             indices.insert(read->operand(1)->type.integer().value()).second;
    });
  }

  std::vector<Unit> make_units(bool fuses) {
    std::vector<Unit> units;
    std::vector<size_t> open(calls_.size(), SIZE_MAX);  // The unit that each group is filling.
    std::vector<NodeSet> read;                          // By each unit, from outside it.
    unit_of_.resize(calls_.size());
    for (size_t i = 0; i < calls_.size(); ++i) {
      Node* call = calls_[i];
      size_t& unit = open[leader(i)];
      if (call->calls(Op::GetItem) && positions_.contains(call->operand(0))) {
        const size_t source = unit_of_[positions_[call->operand(0)]];
        if (units[source].sort == Unit::Sort::Own) unit = source;
      }
      if (products_[i]) unit = unit_of_[positions_[products_[i]]];
      if (unit == SIZE_MAX || read[unit].size() >= kMaxInputs ||
          units[unit].members.size() >= kMaxMembers) {
        unit = units.size();
        read.emplace_back();
        Unit& added = units.emplace_back();
        if (const auto& space = spaces_[i]) {
          added = {Unit::Sort::Region, {}, space->compute.value()};
        } else if (fuses && runs_library_kernel(call)) {
          added.sort = Unit::Sort::Own;
        } else if (fuses && is_concat(call)) {
          added.sort = Unit::Sort::Concat;
        }
      }
      units[unit].members.push_back(call);
      unit_of_[i] = unit;
      if (!spaces_[i]) continue;
      for (const Node* operand : call->operands()) {
        const auto found = positions_.find(operand);
        const bool is_member = found != positions_.end() && unit_of_[found->second] == unit;
        if (!operand->is_constant() && !is_member) read[unit].insert(operand);
      }
    }
    return units;
  }

  // A unit runs where its last member stood, or sooner if something needs it.
  std::vector<Unit> schedule(std::vector<Unit> units) {
    std::vector<Unit> ordered;
    std::vector<bool> is_open(units.size());
    std::vector<bool> is_done(units.size());
    std::vector<size_t> stack;
    for (size_t i = 0; i < calls_.size(); ++i) {
      if (!is_done[unit_of_[i]] && units[unit_of_[i]].members.back() == calls_[i])
        stack.push_back(unit_of_[i]);
      while (!stack.empty()) {
        const size_t unit = stack.back();
        if (is_open[unit]) {
          stack.pop_back();
          if (!is_done[unit]) ordered.push_back(std::move(units[unit]));
          is_done[unit] = true;
          continue;
        }
        is_open[unit] = true;
        for (const Node* member : units[unit].members) {
          for (size_t input : inputs_[positions_[member]]) {
            if (!is_open[unit_of_[input]]) stack.push_back(unit_of_[input]);
          }
        }
      }
    }
    return ordered;
  }

  const Manager& manager_;
  const bool fuses_on_cpu_;
  const Nodes calls_;
  std::unordered_map<const Node*, size_t> positions_;
  std::vector<std::vector<size_t>> inputs_;
  std::vector<std::optional<Space>> spaces_;
  std::vector<const Node*> products_;  // That each call is run with, if it is a sum.
  std::vector<size_t> binds_;
  std::vector<size_t> leaders_;
  std::vector<size_t> unit_of_;
};

}  // namespace

std::vector<Unit> fuse(const Graph* graph, const Manager& manager, const Locations* locations) {
  return Fuser(graph, manager).run(locations);
}

}  // namespace anf::vm
