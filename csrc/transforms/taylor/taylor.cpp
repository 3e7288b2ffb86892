#include "transforms/taylor/taylor.h"

#include <limits>

#include "ir/clone.h"
#include "ops/control.h"
#include "ops/marks.h"
#include "opt/passes.h"
#include "transforms/taylor/partials.h"
#include "transforms/taylor/samples.h"
#include "transforms/taylor/unroll.h"
#include "transforms/taylor/work.h"

namespace anf::taylor {
namespace {

// Taylor mode must save this much, since the counts are rough.
constexpr double kMostShareOfWork = 0.9;

bool is_grad(const Node* call) { return call->calls(Op::Grad); }

// A transform's source is an alias, so a gradient for the program's own parameters is the user's.
bool may_be_rewritten(const Node* call) {
  if (!is_grad(call)) return false;
  const Node* sources = call->operand(1);
  return !sources->calls(Op::Tuple) ||
         !std::ranges::all_of(sources->operands(), &Node::is_parameter);
}

int count_calls(Graph* root, bool (*is_counted)(const Node*)) {
  const Manager manager(root);
  int count = 0;
  for (const Graph* graph : manager.graphs()) {
    count += static_cast<int>(std::ranges::count_if(manager.calls(graph), is_counted));
  }
  return count;
}

// Row-wise requests that share sources, or whose sums depend on each other's sources.
struct Group {
  Nodes sources;
  std::vector<const Request*> requests;  // In order.
};

std::vector<Group> groups_of(Rows& rows) {
  std::vector<Group> groups;
  const auto is_related = [&](const Request& request, const Nodes& sources) {
    return std::ranges::any_of(sources, [&](Node* source) {
      const auto depends = [&](const Scaled& term) {
        return rows.dependence(term.node, source) != Dependence::None;
      };
      return sizes_of(source)[0] == sizes_of(request.sources[0])[0] &&
             (std::ranges::count(request.sources, source) > 0 ||
              std::ranges::any_of(request.summed, depends));
    });
  };
  for (const Request& request : rows.requests()) {
    if (request.obstacle) continue;
    Group joined{request.sources, {&request}};
    std::erase_if(groups, [&](const Group& group) {
      const auto needs_ours = [&](const Request* x) { return is_related(*x, request.sources); };
      if (!is_related(request, group.sources) && std::ranges::none_of(group.requests, needs_ours)) {
        return false;
      }
      std::ranges::copy(group.sources, std::back_inserter(joined.sources));
      std::ranges::copy(group.requests, std::back_inserter(joined.requests));
      return true;
    });
    std::ranges::sort(joined.sources, {}, &Node::id);
    joined.sources.erase(std::ranges::unique(joined.sources).begin(), joined.sources.end());
    std::ranges::sort(joined.requests, {}, [](const Request* x) { return x->call->origin.order; });
    groups.push_back(std::move(joined));
  }
  return groups;
}

// A group in Taylor mode. Nothing reads it until it is adopted.
struct Expansion {
  std::vector<std::pair<Node*, Node*>> replacements;
  Nodes witnesses;
  double work = 0;
};

class Chooser {
 public:
  explicit Chooser(Graph* root)
      : root_(root), manager_(root), algebra_(root), rows_(algebra_, manager_) {
    for (const Node* call : manager_.calls(root)) {
      const auto follows = [&](const Node* x) { return is_grad(x) || after_grad_.contains(x); };
      if (std::ranges::any_of(call->operands(), follows)) after_grad_.insert(call);
    }
  }

  std::vector<Choice> run() {
    std::vector<Choice> choices;
    for (const Request& request : rows_.requests()) {
      if (!request.obstacle || !after_grad_.contains(request.call)) continue;
      const Primitive* blamed = request.obstacle->primitive();
      choices.push_back({request.call->origin, false,
                         request.obstacle == request.call || !blamed
                             ? "not a gradient for rows of floats on the CPU"
                             : "rows are not proved independent at " + blamed->label});
    }
    for (const Group& group : groups_of(rows_)) {
      const Node* last = group.requests.back()->call;
      Choice choice = {last->origin};
      try {
        choice = choose(group);
      } catch (const Error& gap) {
        choice.reason = gap.reason;
      }
      if (choice.is_taylor || after_grad_.contains(last)) choices.push_back(std::move(choice));
    }
    return choices;
  }

  bool wants_exact_sizes() const {
    const auto has_varying_width = [](const Node* node) {
      const TensorType* type = node->type.tensor();
      return type && type->rank() > 1 && type->sizes[0].constant() && type->numel().is_symbolic();
    };
    return std::ranges::any_of(rows_.requests(), [&](const Request& request) {
      return request.obstacle && (has_varying_width(request.obstacle) ||
                                  std::ranges::any_of(request.sources, has_varying_width));
    });
  }

 private:
  Choice choose(const Group& group) {
    const Origin& origin = group.requests.back()->call->origin;
    for (Node* source : group.sources) {
      for (Node* other : group.sources) {
        if (source == other || rows_.dependence(source, other) == Dependence::None) continue;
        return {origin, false, "one source is computed from another"};
      }
    }
    if (!can_run_again(group)) return {origin, false, "the program could not be run again"};

    const double reverse = reverse_work(rows_, group.requests);
    double limit = policy == Policy::Always ? std::numeric_limits<double>::infinity()
                                            : kMostShareOfWork * reverse;
    const Coordinates coordinates(group.sources);
    Columns columns(algebra_, rows_, coordinates, manager_.calls(root_));
    std::optional<Expansion> best;
    for (const bool stacks : {true, false}) {
      try {
        best = expand(columns, coordinates, stacks, limit);
        limit = kMostShareOfWork * best->work;
      } catch (const TooMuchWork&) {
        continue;
      }
    }
    if (!best || best->replacements.empty()) return {origin, false, "it is less work"};
    adopt(*best, origin);
    const auto percent = std::lround(100 * best->work / std::max(reverse, 1.0));
    return {origin, true, std::to_string(percent) + "% of the work of reverse mode"};
  }

  // The check comes at the last request. Until then nothing may act on a derivative, and nothing
  // may happen that a second run would repeat. That run is given the results of the root's draws.
  bool can_run_again(const Group& group) const {
    const auto is_unrepeatable = [](const Node* call) {
      const Primitive* primitive = call->primitive();
      return call->calls(Op::Callback) || is_mark(call) ||
             (call->calls(Op::Aten) && primitive->has_effect && !primitive->happens_once());
    };
    const auto draws = [](const Node* call) {
      return call->primitive() && call->primitive()->happens_once();
    };
    return std::ranges::none_of(manager_.calls(root_), [&](const Node* call) {
      if (find_inside(call, draws)) return true;
      if (call->origin.order > group.requests.back()->call->origin.order) return false;
      const bool acts = is_control(call) || call->calls(Op::Exit) || draws(call);
      return is_unrepeatable(call) || find_inside(call, is_unrepeatable) ||
             (acts && after_grad_.contains(call) &&
              call->origin.order > group.requests.front()->call->origin.order);
    });
  }

  // Walks back from the output, so that it builds only what is read. A source is never replaced,
  // since its own gradient would then find no path to it.
  Expansion expand(Columns& columns, const Coordinates& coordinates, bool stacks, double limit) {
    Partials partials(algebra_, rows_, columns, coordinates, stacks, limit);
    Expansion expansion;
    NodeSet seen;
    for (Nodes todo = {root_->output}; !todo.empty();) {
      Node* node = todo.back()->current();
      todo.pop_back();
      if (!seen.insert(node).second) continue;
      if (const Graph* body = node->as_graph(); body && manager_.contains(body)) {
        std::ranges::copy(manager_.free_variables(body), std::back_inserter(todo));
      } else if (node->is_call() && !rows_.is_source(node) &&
                 columns.has_forms(node, Columns::Use::Value)) {
        const size_t witnessed = partials.witnesses().size();
        todo.push_back(expansion.replacements.emplace_back(node, partials.value_of(node)).second);
        todo.insert(todo.end(), partials.witnesses().begin() + static_cast<ptrdiff_t>(witnessed),
                    partials.witnesses().end());
      } else {
        std::ranges::copy(node->inputs, std::back_inserter(todo));
      }
    }
    expansion.witnesses = partials.witnesses();
    expansion.work = partials.work();
    return expansion;
  }

  void adopt(const Expansion& expansion, const Origin& origin) {
    for (const auto& [node, replacement] : expansion.replacements) node->replacement = replacement;
    const Builder builder(root_, {origin.file, origin.line, Role::Forward, 0, origin.order});
    // A sum is finite only if all its terms are, and only a finite number cancels itself.
    Expr total(builder, builder.constant(0));
    for (Node* witness : expansion.witnesses) {
      const Expr part(builder, Builder(root_, witness->origin).call("sum", {witness}));
      total = total.is_tensor() ? total + part : part;
    }
    if (!total.is_tensor()) return;
    const Expr is_finite = eq((total - total).call("_local_scalar_dense"), 0);
    Node* check = is_finite.call("exit", {kNotFinite, List()}).node();

    const Builder last(root_, {.order = INT64_MAX});
    Node* output = root_->output->current();
    const bool has_token = output->calls(Op::After);
    Node* token = has_token ? output->operand(1) : last.constant(Token{});
    root_->output = last.call(
        Op::After, {has_token ? output->operand(0) : output, last.call(Op::After, {token, check})});
  }

  Graph* root_;
  Manager manager_;
  Algebra algebra_;
  Rows rows_;
  NodeSet after_grad_;  // The calls that are computed from some gradient.
};

}  // namespace

Outcome choose_modes(Graph* root) {
  if (policy == Policy::Never || !is_optimizing) return {root};
  // One derivative alone is best taken as it was asked for.
  const int derivatives =
      count_calls(root, [](const Node* call) { return is_grad(call) || call->calls(Op::Jvp); });
  if (derivatives < (policy == Policy::Always ? 1 : 2)) return {root};
  const bool has_transforms = count_calls(root, is_mark) > 0;
  // Loops and transforms stay as they were if Taylor mode is not taken.
  Graph* copy = clone(root, *root->module);
  if (!has_transforms) {
    // Pinned trips would hide a sum's terms, so makers are pinned only if their loops stay.
    unroll_gradient_loops(copy);
    if (pin_makers(copy)) {
      pin_makers(copy = clone(root, *root->module));
      unroll_gradient_loops(copy);
    }
  } else {
    pin_makers(copy);
    if (!rewrite_sample_hessians(copy)) return {root};
  }
  Chooser chooser(copy);
  std::vector<Choice> choices = chooser.run();
  const bool is_taken = std::ranges::any_of(choices, &Choice::is_taylor);
  // A jvp must not end up as a gradient in reverse mode, where a user's rule would act otherwise.
  if (has_transforms && (!is_taken || count_calls(copy, may_be_rewritten) > 0)) return {root};
  if (!is_taken) return {root, std::move(choices), chooser.wants_exact_sizes()};
  if (is_verifying) verify_after("Taylor mode", copy);
  return {copy, std::move(choices)};
}

}  // namespace anf::taylor
