#include "kernels/cpu/region.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>

#include "kernels/cpu/routines.h"
#include "kernels/cpu/tasks.h"
#include "kernels/cpu/walk.h"
#include "kernels/ir/schedule.h"

namespace anf::kernels::cpu {
namespace {

constexpr int kShareNumber = 1 << 20;  // No program has so many symbols.

int width_of_vectors() { return static_cast<int>(vector_bytes(routines().isa)); }

ir::Scalar scalar_of(Element element) {
  if (element == Element::Bool) return ir::Scalar::Bool;
  return element == Element::F32 ? ir::Scalar::F32 : ir::Scalar::F64;
}

// Without its pointers.
ir::Nest nest_of(const SymbolicRegion& region) {
  const auto stream = [](const AccessOf<Size>& access) {
    return ir::Nest::Stream{{}, scalar_of(access.element), access.strides};
  };
  ir::Nest nest{region.shape, scalar_of(region.compute), region.steps};
  for (const auto& x : region.inputs) nest.inputs.push_back({{stream(x)}, scalar_of(x.element)});
  for (const auto& x : region.outputs)
    nest.outputs.push_back({x.step, stream(x.access), Math::Add, x.scale});
  return nest;
}

// The strides of an output's elements if they lay side by side, in the same order. Returns their
// count.
Size pack(const Shape& shape, Shape& strides) {
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t d) { return strides[d].hint(); });
  Size count = 1;
  for (const size_t d : order) {
    if (strides[d] != 0) strides[d] = std::exchange(count, count * shape[d]);
  }
  return count;
}

// What a region's kernels have in common, whatever its symbols are.
struct RegionPlan {
  struct Stored {
    Element element;
    Size count;
    bool has_totals;               // Each task adds up its part in doubles, which lie side by side.
    Shape sizes, strides, packed;  // Only if the output's own elements don't.
  };

  const Procedure* procedure = nullptr;
  Shape sizes;      // That the procedure reads.
  Size elements;    // Of the space.
  Size rows = 1;    // Of the dimension that tasks share, if any.
  Shape row_bytes;  // For each operand.
  std::vector<Stored> outputs;
  double cycles_per_element = 0;
};

class DirectKernel final : public Kernel {
 public:
  explicit DirectKernel(const Procedure& procedure) : procedure_(procedure) {}
  void run(void* const* pointers) const override { procedure_(pointers); }

 private:
  const Procedure& procedure_;
};

class RegionKernel final : public Kernel {
 public:
  RegionKernel(std::shared_ptr<const RegionPlan> shared, SymbolValues values)
      : plan_(std::move(shared)),
        rows_(plan_->rows.at(values)),
        elements_(plan_->elements.at(values)) {
    const RegionPlan& plan = *plan_;
    for (const Size& size : plan.sizes) sizes_.push_back(size.at(values));
    for (const RegionPlan::Stored& output : plan.outputs) {
      counts_.push_back(output.has_totals || elements_ == 0 ? output.count.at(values) : 0);
      if (counts_.back() > 0 && !output.sizes.empty()) {
        walks_.try_emplace(counts_.size() - 1, anf::evaluate(output.sizes, values),
                           anf::evaluate(output.strides, values),
                           anf::evaluate(output.packed, values));
      }
      totals_ += round_up(counts_.back(), kCacheLine / sizeof(double));
    }
    useful_tasks_ = useful_tasks(plan.cycles_per_element * static_cast<double>(elements_), rows_);
    if (useful_tasks_ == 1) return;
    for (const Size& bytes : plan.row_bytes) row_bytes_.push_back(bytes.at(values));
  }

  void run(void* const* pointers) const override {
    void* const* outputs = pointers + plan_->row_bytes.size() - counts_.size();
    if (elements_ == 0) return clear(outputs);
    const int64_t tasks = task_count(useful_tasks_);
    double* totals = nullptr;
    if (totals_ > 0) totals = reinterpret_cast<double*>(workspace(8 * tasks * totals_));
    if (tasks == 1) {
      run_share(pointers, 0, rows_, totals);
    } else {
      // Whole vectors and cache lines, where there are rows enough.
      const int64_t unit = rows_ >= 16 * kCacheLine * tasks ? kCacheLine : 1;
      const auto edge = [&](int64_t task) {
        return std::min(rows_, round_up(rows_ * task / tasks, unit));
      };
      run_tasks(tasks, [&](int64_t task) {
        run_share(pointers, edge(task), edge(task + 1), totals + task * totals_);
      });
    }
    if (totals) finish(outputs, totals, tasks);
  }

 private:
  void store(size_t output, void* to, const double* totals) const {
    const int64_t count = counts_[output];
    const Element element = plan_->outputs[output].element;
    const auto walk = walks_.find(output);
    std::vector<double> packed(walk == walks_.end() ? 0 : count);
    void* const first = packed.empty() ? to : packed.data();
    if (element == Element::F32) std::copy_n(totals, count, static_cast<float*>(first));
    if (element == Element::F64) std::copy_n(totals, count, static_cast<double*>(first));
    if (!packed.empty()) walk->second.copy(to, first, element_bytes(element));
  }

  void clear(void* const* outputs) const {
    for (size_t i = 0; i < counts_.size(); ++i) {
      if (counts_[i] > 0) store(i, outputs[i], std::vector<double>(counts_[i]).data());
    }
  }

  void run_share(void* const* pointers, int64_t begin, int64_t end, double* totals) const {
    const size_t operands = plan_->row_bytes.size();
    c10::SmallVector<void*, 48> words(pointers, pointers + operands);
    for (size_t i = 0; begin > 0 && i < operands; ++i)
      words[i] = static_cast<char*>(words[i]) + begin * row_bytes_[i];
    if (totals) std::fill_n(totals, totals_, 0.0);
    for (size_t i = 0; totals && i < counts_.size(); ++i) {
      if (counts_[i] == 0) continue;
      const size_t operand = operands - counts_.size() + i;
      const int64_t moved = begin > 0 ? begin * row_bytes_[operand] : 0;
      words[operand] = totals + moved / element_bytes(plan_->outputs[i].element);
      totals += round_up(counts_[i], kCacheLine / sizeof(double));
    }
    words.push_back(std::bit_cast<void*>(end - begin));
    for (const int64_t size : sizes_) words.push_back(std::bit_cast<void*>(size));
    (*plan_->procedure)(words.data());
  }

  // Adds in the order of the tasks, so that timing has no effect on the result.
  void finish(void* const* outputs, double* totals, int64_t tasks) const {
    for (int64_t task = 1; task < tasks; ++task)
      std::transform(totals, totals + totals_, totals + task * totals_, totals, std::plus());
    for (size_t i = 0; i < counts_.size(); ++i) {
      store(i, outputs[i], totals);
      totals += round_up(counts_[i], kCacheLine / sizeof(double));
    }
  }

  std::shared_ptr<const RegionPlan> plan_;
  int64_t rows_, elements_;
  c10::SmallVector<int64_t, 4> sizes_, counts_, row_bytes_;
  std::map<size_t, Walk> walks_;  // To the outputs that have gaps.
  int64_t totals_ = 0;            // Of each task.
  int64_t useful_tasks_ = 1;
};

// The outermost of those that are long enough to share out evenly, or else the longest.
size_t dimension_to_share(SymbolicRegion& region) {
  constexpr int64_t kLongEnough = 64;
  const auto merit = [&](size_t d) {
    int64_t reach = 0;
    for (const Shape* strides : strides_in(region)) reach += (*strides)[d].hint();
    return std::pair(std::min(region.shape[d].hint(), kLongEnough), reach);
  };
  size_t best = 0;
  for (size_t d = 1; d < region.shape.size(); ++d) best = merit(d) > merit(best) ? d : best;
  return best;
}

class OwningKernel final : public Kernel {
 public:
  explicit OwningKernel(const Region& region)
      : kernel_(prepare(as_symbolic(region), procedures_)({})) {}
  void run(void* const* pointers) const override { kernel_->run(pointers); }

 private:
  Procedures procedures_;
  std::shared_ptr<const Kernel> kernel_;
};

}  // namespace

Size share_of_rows(int64_t likely) {
  return Size(Symbol{kShareNumber, Symbol::Range::AtLeastZero, likely});
}

double estimate_cycles(const SymbolicRegion& region) {
  const ir::Nest nest = nest_of(region);
  return ir::Schedule(nest, width_of_vectors()).cycles();
}

ir::Function write_function(const SymbolicRegion& region, const std::vector<bool>& totals,
                            Shape& sizes) {
  ir::Builder builder;
  const auto word = [&](size_t index, ir::Scalar scalar) {
    return ir::load({scalar}, {ir::offset(builder.arguments(), static_cast<int64_t>(8 * index))});
  };
  ir::Nest nest = nest_of(region);
  size_t operands = 0;
  for (ir::Nest::Input& input : nest.inputs) {
    ir::Nest::Stream& stream = input.pieces[0];
    stream.data = word(operands++, ir::Scalar::Pointer);
    if (stream.strides != Shape(stream.strides.size())) continue;
    // LLVM can't know that no store changes it, and would read it again on every trip.
    input = {.number = ir::load({stream.element}, {stream.data})};
  }
  for (size_t i = 0; i < nest.outputs.size(); ++i) {
    ir::Nest::Output& output = nest.outputs[i];
    output.to.data = word(operands++, ir::Scalar::Pointer);
    output.accumulates = totals[i];
    if (totals[i]) output.to.element = ir::Scalar::F64;
  }
  const auto given = [&](const Size& size) {
    if (const auto known = size.constant()) return builder.integer(*known);
    auto found = std::ranges::find(sizes, size);
    if (found == sizes.end()) found = sizes.insert(found, size);
    return word(operands + 1 + (found - sizes.begin()), ir::Scalar::I64);
  };
  const auto value_of = [&](const Size& size) {
    std::vector<Symbol> symbols;
    size.list_symbols(symbols);
    const auto share = std::ranges::find(symbols, kShareNumber, &Symbol::number);
    if (share == symbols.end()) return given(size);
    return word(operands, ir::Scalar::I64) * given(divide_exactly(size, Size(*share)).value());
  };
  ir::emit({builder, width_of_vectors(), value_of}, nest);
  return std::move(builder).finish();
}

KernelMaker prepare(SymbolicRegion region, Procedures& procedures) {
  for (size_t d = region.shape.size(); d-- > 0;) merge_with_next(region, d);
  const auto plan = std::make_shared<RegionPlan>();
  plan->elements = product_of(region.shape);
  const double cycles = estimate_cycles(region);
  plan->cycles_per_element =
      cycles / static_cast<double>(std::max<int64_t>(plan->elements.hint(), 1));
  const bool is_shared =
      !region.shape.empty() && (has_symbols(region) || useful_tasks(cycles, 2) > 1);
  const size_t shared = dimension_to_share(region);
  const Shape whole = region.shape;
  if (is_shared) {
    plan->rows = whole[shared];
    region.shape[shared] = share_of_rows(plan->rows.hint());
  }
  const auto row_bytes = [&](const AccessOf<Size>& access) {
    return is_shared ? access.strides[shared] * element_bytes(access.element) : 0;
  };
  for (const auto& input : region.inputs) plan->row_bytes.push_back(row_bytes(input));

  const ir::Nest nest = nest_of(region);
  const ir::Schedule schedule(nest, width_of_vectors());
  std::vector<bool> totals;
  for (size_t i = 0; i < region.outputs.size(); ++i) {
    AccessOf<Size>& access = region.outputs[i].access;
    totals.push_back(schedule.visits(i) != 1 || (is_shared && access.strides[shared] == 0));
    Shape packed = access.strides;
    RegionPlan::Stored& stored = plan->outputs.emplace_back(
        RegionPlan::Stored{access.element, pack(whole, packed), totals.back()});
    for (size_t d = 0; packed != access.strides && d < packed.size(); ++d) {
      stored.sizes.push_back(packed[d] == 0 ? 1 : whole[d]);
    }
    if (!stored.sizes.empty())
      std::tie(stored.strides, stored.packed) = std::pair(access.strides, packed);
    if (totals.back()) access.strides = packed;
    plan->row_bytes.push_back(row_bytes(access));
  }
  plan->procedure = &procedures.add(write_function(region, totals, plan->sizes), cycles);
  if (!is_shared && plan->elements != 0 && std::ranges::count(totals, true) == 0) {
    return [plan](SymbolValues) { return std::make_shared<const DirectKernel>(*plan->procedure); };
  }
  return [plan](SymbolValues values) { return std::make_shared<const RegionKernel>(plan, values); };
}

std::unique_ptr<const Kernel> prepare(const Region& region) {
  return std::make_unique<OwningKernel>(region);
}

}  // namespace anf::kernels::cpu
