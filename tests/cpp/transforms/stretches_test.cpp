// Loops that backward runs again: checkpoints, and the pass that splits a loop into them.
#include "transforms/k/stretches.h"

#include "../support.h"
#include "opt/passes.h"
#include "transforms/k/expand.h"

namespace anf::testing {
namespace {

TEST(Checkpoint, ForwardSavesNothingAndBackwardRunsTheLoopAgain) {
  const Typed typed(R"(fn f(c: bool, x: f64[2], d: f64[2]) {
    recompute r = loop(body, c, x)
    y = getitem(r, 1)
    return (y, getitem(grad((y,), (x,), (d,)), 0)) }
    fn body(go, y) { return (false, sin(y)) })");
  differentiate(typed.graph);
  expect_ir(typed.graph, R"(fn f(c, x, d) {
    recompute r = loop(body, c, x)
    y = getitem(r, 1)
    recompute dx = invoke(redo, c, x, d)
    return (y, getitem(dx, 0)) }
    fn body(go, y) { return (false, sin(y)) }
    fn redo(c, x, d) {
      saved = getitem(loop(K_body, c, x, zero), 2)
      size = list_size(saved)
      return (getitem(loop(back_body, num.lt(0, size), size, d, saved), 2),) }
    fn K_body(go, y, saved) { return (false, sin(y), list_add(saved, list_size(saved), y)) }
    fn back_body(go, end, d, saved) {
      start = num.sub(end, 1)
      dy = mul(d, cos(getitem(list_get(saved, start, 1), 0)))
      return (num.lt(0, start), start, dy) })");
}

TEST(Stretches, ALoopBecomesAFirstStretchAndALoopOfCheckpoints) {
  const Typed typed(R"(fn f(x: f64[2], n: int) { return getitem(loop(body, true, 0, x, n), 2) }
    fn body(go, i, y, n) { j = num.add(i, 1) return (num.lt(j, n), j, sin(y)) })");
  EXPECT_TRUE(Stretches(typed.graph, 8000).split_loops(typed.graph));
  optimize(typed.graph);
  expect_ir(typed.graph, R"(fn f(x, n) {
    r = loop(first, true, 0, x, 0, true, n, 1000)
    return getitem(loop(stretch, getitem(r, 4), getitem(r, 1), getitem(r, 2), 0, n), 2) }
    fn stretch(go, i, y, kept, n) {
      recompute r = loop(later, go, i, y, 0, go, n, num.max(3000, kept))
      j = getitem(r, 1)
      z = getitem(r, 2)
      return (getitem(r, 4), j, z, num.add(kept, 208)) }
    fn first(go, i, y, bytes, more, n, limit) {
      j = num.add(i, 1) goes_on = num.lt(j, n) z = sin(y) total = num.add(bytes, 80)
      return (num.and(goes_on, num.lt(total, 1000)), j, z, total, goes_on) }
    fn later(go, i, y, bytes, more, n, limit) {
      j = num.add(i, 1) goes_on = num.lt(j, n) z = sin(y) total = num.add(bytes, 80)
      return (num.and(goes_on, num.lt(total, limit)), j, z, total, goes_on) })");
}

TEST(Stretches, ALoopThatNoGradientPassesStaysWhole) {
  const Typed typed(R"(fn f(n: int) { return getitem(loop(body, true, 0, n), 1) }
    fn body(go, i, n) { j = num.add(i, 1) return (num.lt(j, n), j) })");
  EXPECT_FALSE(Stretches(typed.graph, 8000).split_loops(typed.graph));
}

}  // namespace
}  // namespace anf::testing
