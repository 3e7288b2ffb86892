// How a call of graphs that draws random numbers is run a second time, with the same numbers.
//
//   kept = keep_draws(true) ... call ... keep_draws(false)
//   repeat_draws(kept) ... copy of the call ... repeat_draws(none)
#pragma once

#include "ops/builder.h"

namespace anf {

// Whether its bodies draw, or call an operator for its effect. What they only repeat doesn't count.
bool has_draws(const Node* call);

// The call's token, among its inputs. Throws Unsupported if it has none.
Node*& token_of(Node* call);

// The position of the token among the call's results.
size_t token_result(const Node* call);

struct KeptDraws {
  Node* list;
  Node* token;  // Takes the place of the call's own.
};

KeptDraws keep_draws(Node* call);

struct RepeatedDraws {
  Node* start;  // The call that reads `list`.
  Node* token;  // Something must depend on this.
};

// Has the call's draws give what `list` says. It then runs after `token`, in place of its own.
RepeatedDraws repeat_draws(Node* call, Node* list, Node* token);

}  // namespace anf
