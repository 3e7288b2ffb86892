// Calls that take the elements of each line in turn: searches, products and variances.
#include "kernels/ir/elementary.h"
#include "lower/loop/tensors.h"
#include "lower/loop/walk.h"
#include "ops/shapes.h"

namespace anf::vm::loop {
namespace {

// One line of a call's operand, with where its results go.
struct Line {
  using Step = std::function<ir::Values(ir::Value i, ir::Value x, const ir::Values& state)>;

  // Gives the state after the last element.
  ir::Values fold(const ir::Values& first, const Step& step) const {
    return frame.builder.repeat(
        frame.builder.integer(0), length(), 1, first, [&](ir::Value i, const ir::Values& state) {
          return step(i, element_at(input, stepped(frame, input, dim, start, i)), state);
        });
  }
  ir::Value length() const { return frame.value_of(input.sizes[dim]); }
  ir::Value real(double number) const { return frame.builder.constant({ir::Scalar::F64}, number); }
  ir::Value rounded(ir::Value x) const { return convert(x, scalar_of(input.dtype)); }

  Frame& frame;
  const Node* call;
  const Array& input;
  const std::vector<Array>& outputs;
  int64_t dim;
  ir::Value start;
  ir::Values results;
};

// The first NaN wins, and so does the first of equals.
template <bool kIsLargest>
void search(const Line& line) {
  const ir::Values first = {element_at(line.input, line.start), line.frame.builder.integer(0)};
  const ir::Values found = line.fold(first, [](ir::Value i, ir::Value x, const ir::Values& best) {
    const ir::Value wins = equal(best[0], best[0]) & !(kIsLargest ? x <= best[0] : best[0] <= x);
    return ir::Values{select(wins, x, best[0]), select(wins, i, best[1])};
  });
  if (line.results.size() == 2) ir::store({line.results[0]}, found[0]);
  ir::store({line.results.back()}, found[1]);
}

void multiply_all(const Line& line) {
  const auto step = [](ir::Value, ir::Value x, const ir::Values& p) {
    return ir::Values{p[0] * x};
  };
  ir::store({line.results[0]}, line.fold({line.rounded(line.real(1))}, step)[0]);
}

// As in ATen, this and a variance are kept in doubles.
void running_product(const Line& line) {
  line.fold({line.real(1)}, [&](ir::Value i, ir::Value x, const ir::Values& before) {
    const ir::Value product = before[0] * convert(x, ir::Scalar::F64);
    ir::store({stepped(line.frame, line.outputs[0], line.dim, line.results[0], i)},
              line.rounded(product));
    return ir::Values{product};
  });
}

template <bool kTakesRoot>
void spread(const Line& line) {
  const Value* correction = line.call->operand(2)->type.constant();
  if (!correction) throw NoCode("a variance whose correction varies");
  const ir::Value count = convert(line.length(), ir::Scalar::F64);
  const ir::Value freedom = count - line.real(correction->number().value_or(1));
  line.frame.builder.require(line.real(0) < freedom, ir::kGivesUp);  // Eager warns.
  const auto sum = [&](const std::function<ir::Value(ir::Value)>& term) {
    return line.fold({line.real(0)}, [&](ir::Value, ir::Value x, const ir::Values& total) {
      return ir::Values{total[0] + term(convert(x, ir::Scalar::F64))};
    })[0];
  };
  // Counted from the first element, so that equal ones give exactly 0.
  const ir::Value base = convert(element_at(line.input, line.start), ir::Scalar::F64);
  const ir::Value shift = sum([&](ir::Value x) { return x - base; }) / count;
  const ir::Value squares = sum([&](ir::Value x) {
    const ir::Value gap = x - base - shift;
    return gap * gap;
  });
  const ir::Value variance = squares / freedom;
  ir::store({line.results[0]},
            line.rounded(kTakesRoot ? ir::compute(Math::Sqrt, {variance}) : variance));
}

struct Scan {
  std::string_view name;
  void (*emit)(const Line&);
};

constexpr Scan kScans[] = {
    {"max.dim", search<true>},        {"min.dim", search<false>},
    {"argmax", search<true>},         {"argmin", search<false>},
    {"prod", multiply_all},           {"prod.dim_int", multiply_all},
    {"cumprod", running_product},     {"var.correction", spread<false>},
    {"std.correction", spread<true>},
};

// The dimension of a call's lines. It is the operand's rank if all of that is one line.
std::optional<int64_t> dim_of_lines(const Node* call, int64_t rank) {
  const int position = call->primitive()->position("dim");
  if (position < 0 || call->operand(position)->type.is(Kind::None)) return rank;
  const Type& dim = call->operand(position)->type;
  if (dim.is(Kind::Int)) return wrap_dim(dim, rank);
  return dim.elements().size() == 1 ? wrap_dim(dim.elements()[0], rank) : std::nullopt;
}

Array as_one_line(Values& values, const Array& plain) {
  const Array dense = plain.type().is_contiguous() ? plain : values.copy_of(plain);
  const TensorType line = TensorType::dense(dense.dtype, c10::kCPU, {product_of(dense.sizes)});
  return viewed(values.frame(), dense, line, 0);
}

}  // namespace

bool emit_scans(Values& values, const Node* call) {
  const auto* scan =
      std::ranges::find(kScans, std::string_view(call->primitive()->name), &Scan::name);
  const TensorType* self = scan == std::end(kScans) ? nullptr : call->operand(0)->type.tensor();
  if (!self || !self->has_sizes() || self->rank() == 0 || !is_float_or_double(self->dtype))
    return false;
  const std::optional<int64_t> given = dim_of_lines(call, self->rank());
  const bool has_one = !call->type.is(Kind::Tuple);
  const std::vector<Type> types = has_one ? std::vector{call->type} : call->type.elements();
  const int dtype = call->primitive()->position("dtype");
  if (!given || (dtype >= 0 && !call->operand(dtype)->type.is(Kind::None))) return false;

  Frame& frame = values.frame();
  const bool is_whole = *given == self->rank();
  const int64_t dim = is_whole ? 0 : *given;
  Array input = values.plain(call->operand(0));
  if (is_whole) input = as_one_line(values, input);
  frame.count_work(self->numel());
  frame.builder.require(frame.builder.integer(0) < frame.value_of(input.sizes[dim]), ir::kGivesUp);

  Item results;
  std::vector<Array> outputs;
  std::vector<Array> starts = {slice_of(frame, input, dim, 0, 1)};
  for (const Type& type : types) {
    const TensorType* result = type.tensor();
    if (!result || !result->has_sizes()) return false;
    Array out = has_one
                    ? values.output_for(call)
                    : values.scratch(TensorType::dense(result->dtype, c10::kCPU, result->sizes));
    out.present = input.present;
    results.elements.push_back({out});
    if (is_whole) out = viewed(frame, out, TensorType::dense(out.dtype, c10::kCPU, {1}), 0);
    outputs.push_back(out.rank() < input.rank() ? unsqueezed(out, dim) : out);
    starts.push_back(slice_of(frame, outputs.back(), dim, 0, 1));
  }
  each_element(frame, starts[0].sizes, starts, [&](const ir::Values& at) {
    scan->emit({frame, call, input, outputs, dim, at[0], {at.begin() + 1, at.end()}});
  });
  values.define(call, has_one ? results.elements[0] : results);
  return true;
}

}  // namespace anf::vm::loop
