// vmap, as a rewriting of the program.
//
// A front end records the mapped function once, for one sample, between two marks:
//
//   x = sample_of(xs, n, level)        xs: f32[n, 3], x: f32[3]
//   y = tanh(mv(w, x))            =>   ys = tanh(mm(xs, t(w)))
//   ys = batch_of(y, n, level)
//
// Each vmap has a level of its own. The calls that depend on its samples are replaced by calls on
// whole batches, and the rest stay. `after(x, sample)` makes x count as such a call, which is how
// a draw asks for other numbers in each sample. The output is ordinary IR, to which K, jvp and vmap
// itself apply.
#pragma once

#include "ir/graph.h"

namespace anf {

// Expands each vmap whose samples reach no other request. Returns whether there was any.
bool expand_vmaps(Graph* root);

}  // namespace anf
