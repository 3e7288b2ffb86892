// Regions. A thread has one position in the kept dimensions, and a share of that position's terms.
// Sums are taken in doubles: by each thread, then as a tree within its block, and if blocks share a
// sum, by a second launch over their parts.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>

#include <cstring>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/passes.h"
#include "kernels/cuda/writer.h"
#include "kernels/ir/steps.h"

namespace anf::kernels::cuda {
namespace {

constexpr ir::Type kDouble{ir::Scalar::F64};

int operand_count(const SymbolicRegion& region) {
  return static_cast<int>(region.inputs.size() + region.outputs.size());
}

// Its words are the region's operands, the scratch memory and the count of splits. The scratch
// memory holds doubles, as [split, output that is a sum, position].
class PassWriter {
 public:
  explicit PassWriter(const Pass& pass)
      : pass_(pass),
        region_(pass.region),
        writer_(operand_count(region_) + 2),
        b_(writer_.builder),
        positions_(writer_.value_of(product_of(pass.kept()))),
        scratch_(writer_.word(operand_count(region_), ir::Scalar::Pointer)),
        splits_(writer_.word(operand_count(region_) + 1, ir::Scalar::I64)) {}

  Writer& write_pass(bool may_split) {
    if (pass_.sums.empty()) {
      writer_.for_each(product_of(pass_.kept()),
                       [&](ir::Value position) { visit(kept_coordinates(position)); });
      return writer_;
    }
    const ir::Value splits = may_split ? splits_ : b_.integer(1);
    const ir::Value split = remainder(writer_.block(), splits);
    const Place place = place_thread(pass_.sharing, writer_.block() / splits);
    // Each split has a run of terms, of which only the last ones may be short or empty.
    const ir::Value count = writer_.value_of(product_of(pass_.summed()));
    const ir::Value threads = b_.integer(pass_.sharing.sum_threads);
    const ir::Value each = ((count - b_.integer(1)) / (splits * threads) + b_.integer(1)) * threads;
    const ir::Value begin = split * each;
    const ir::Value end = select(begin + each < count, begin + each, count);
    const ir::Values kept = kept_coordinates(place.position);
    const ir::Values sums = add_up(place, begin, end, [&](ir::Value term) {
      ir::Values at = kept;
      std::ranges::copy(writer_.coordinates(term, pass_.summed()), std::back_inserter(at));
      return visit(at);
    });
    b_.when(place.has_sums, [&] {
      const ir::Value is_whole = equal(splits, b_.integer(1));
      b_.when(is_whole, [&] { store_sums(kept, sums); });
      b_.when(!is_whole, [&] {
        for (size_t i = 0; i < sums.size(); ++i)
          ir::store({part(split, i, place.position)}, sums[i]);
      });
    });
    return writer_;
  }

  Writer& write_totals(const Sharing& sharing) {
    const Place place = place_thread(sharing, writer_.block());
    const ir::Values sums = add_up(place, b_.integer(0), splits_, [&](ir::Value split) {
      ir::Values parts;
      for (size_t i = 0; i < pass_.sums.size(); ++i)
        parts.push_back(ir::load(kDouble, {part(split, i, place.position)}));
      return parts;
    });
    b_.when(place.has_sums, [&] { store_sums(kept_coordinates(place.position), sums); });
    return writer_;
  }

 private:
  // Of a thread.
  struct Place {
    Sharing sharing;
    int64_t gap;          // Between the threads that share a position.
    ir::Value rank;       // Among those.
    ir::Value position;   // It may lie past the end.
    ir::Value is_inside;  // It doesn't.
    ir::Value has_sums;   // It ends up with those of all the block's threads for its position.
  };

  Place place_thread(const Sharing& sharing, ir::Value group) {
    const ir::Value thread = writer_.thread();
    const ir::Value threads = b_.integer(sharing.sum_threads);
    const ir::Value across = b_.integer(sharing.sums_per_block());
    const bool adjacent = sharing.terms_are_adjacent;
    const ir::Value rank = adjacent ? remainder(thread, threads) : thread / across;
    const ir::Value position =
        group * across + (adjacent ? thread / threads : remainder(thread, across));
    const ir::Value is_inside = position < positions_;
    return {sharing,   adjacent ? 1 : sharing.sums_per_block(), rank, position,
            is_inside, is_inside & equal(rank, b_.integer(0))};
  }

  ir::Values kept_coordinates(ir::Value position) {
    return writer_.coordinates(position, pass_.kept());
  }

  ir::Value part(ir::Value split, size_t sum, ir::Value position) {
    const ir::Value row =
        split * b_.integer(std::ssize(pass_.sums)) + b_.integer(static_cast<int64_t>(sum));
    return ir::offset(scratch_, (row * positions_ + position) * b_.integer(sizeof(double)));
  }

  // A thread that lies past the end has no terms, but still comes to every barrier.
  ir::Values add_up(const Place& place, ir::Value begin, ir::Value end,
                    const std::function<ir::Values(ir::Value)>& terms_at) {
    ir::Values sums(pass_.sums.size(), b_.constant(kDouble, 0));
    sums = b_.repeat(begin + place.rank, select(place.is_inside, end, begin),
                     place.sharing.sum_threads, sums, [&](ir::Value term, ir::Values partial) {
                       for (size_t i = 0; const ir::Value& value : terms_at(term)) {
                         partial[i] = partial[i] + convert(value, ir::Scalar::F64);
                         ++i;
                       }
                       return partial;
                     });
    if (place.sharing.sum_threads == 1) return sums;
    constexpr size_t kAtOnce = 8;  // A block may have only 48 KB.
    const auto rows = static_cast<int64_t>(std::min(sums.size(), kAtOnce));
    const ir::Value shared = b_.add(ir::Op::Shared, {ir::Scalar::Pointer}, {}, rows * kRowBytes);
    for (size_t first = 0; first < sums.size(); first += kAtOnce)
      add_across(place, shared,
                 std::span(sums).subspan(first, std::min(kAtOnce, sums.size() - first)));
    return sums;
  }

  // A thread writes only its own cell of each row. In each round, the cells that are read belong to
  // threads that rest, and a barrier stands on both sides of every round.
  void add_across(const Place& place, ir::Value shared, std::span<ir::Value> sums) {
    const ir::Value own = ir::offset(shared, writer_.thread() * b_.integer(sizeof(double)));
    const auto cell = [&](size_t row, int64_t ranks_on) {
      const int64_t along = ranks_on * place.gap * int64_t{sizeof(double)};
      return ir::Access{ir::offset(own, static_cast<int64_t>(row) * kRowBytes + along)};
    };
    for (size_t i = 0; i < sums.size(); ++i) ir::store(cell(i, 0), sums[i]);
    b_.add_effect(ir::Op::Barrier, {});
    for (int64_t half = place.sharing.sum_threads / 2; half > 0; half /= 2) {
      b_.when(place.rank < b_.integer(half), [&] {
        for (size_t i = 0; i < sums.size(); ++i)
          ir::store(cell(i, 0), ir::load(kDouble, cell(i, 0)) + ir::load(kDouble, cell(i, half)));
      });
      b_.add_effect(ir::Op::Barrier, {});
    }
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = ir::load(kDouble, cell(i, 0));
  }

  // Stores what isn't summed, and gives the terms of the rest.
  ir::Values visit(const ir::Values& at) {
    std::vector<int> wanted;
    for (const auto* outputs : {&pass_.sums, &pass_.stores}) {
      for (const size_t i : *outputs) wanted.push_back(region_.outputs[i].step);
    }
    const ir::Values steps =
        ir::compute_steps(b_, region_.steps, wanted, {scalar_of(region_.compute)},
                          [&](int input) { return read(input, at); });
    for (const size_t i : pass_.stores) store(i, at, steps[region_.outputs[i].step]);
    ir::Values terms;
    for (const size_t i : pass_.sums) terms.push_back(steps[region_.outputs[i].step]);
    return terms;
  }

  ir::Access element(int operand, const AccessOf<Size>& access, const ir::Values& at) {
    return {writer_.address(writer_.word(operand, ir::Scalar::Pointer), scalar_of(access.element),
                            at, access.strides)};
  }

  ir::Value read(int input, const ir::Values& at) {
    const AccessOf<Size>& access = region_.inputs[input];
    const ir::Type type{scalar_of(access.element)};
    const ir::Value value = access.is_on_host ? writer_.word(input, type.scalar)
                                              : ir::load(type, element(input, access, at));
    return type.is_half() ? convert(value, ir::Scalar::F32) : value;
  }

  void store(size_t index, const ir::Values& at, ir::Value value) {
    const OutputOf<Size>& output = region_.outputs[index];
    const ir::Type type{scalar_of(output.access.element)};
    if (output.scale != 1)
      value = convert(value, ir::Scalar::F64) * b_.constant(kDouble, output.scale);
    if (type.is_half()) value = convert(value, ir::Scalar::F32);
    ir::store(element(static_cast<int>(region_.inputs.size() + index), output.access, at),
              convert(value, type.scalar));
  }

  void store_sums(const ir::Values& kept, const ir::Values& sums) {
    for (size_t i = 0; i < sums.size(); ++i) store(pass_.sums[i], kept, sums[i]);
  }

  static constexpr int64_t kRowBytes = kBlockThreads * sizeof(double);

  const Pass& pass_;
  const SymbolicRegion& region_;
  Writer writer_;
  ir::Builder& b_;
  ir::Value positions_, scratch_, splits_;
};

struct PreparedPass {
  Size positions, terms;
  int64_t sums;  // Outputs.
  Sharing sharing, sharing_of_totals;
  Routine routine, totals;  // The second is empty if it is never split.
};

PreparedPass prepare_pass(const Pass& pass, c10::Device device, Module& module) {
  const Size positions = product_of(pass.kept());
  const Size terms = product_of(pass.summed());
  PreparedPass prepared{positions, terms, std::ssize(pass.sums), pass.sharing,
                        Sharing::choose(positions, kBlockThreads, false)};
  // A sum is likeliest to be split where there is only one.
  const bool may_split =
      !terms.constant() || pass.sharing.splits(positions.constant().value_or(1), terms.hint()) > 1;
  prepared.routine = std::move(PassWriter(pass).write_pass(may_split)).finish(module, device);
  if (may_split) {
    prepared.totals =
        std::move(PassWriter(pass).write_totals(prepared.sharing_of_totals)).finish(module, device);
  }
  return prepared;
}

class RegionKernel final : public Kernel {
 public:
  RegionKernel(const std::vector<PreparedPass>& passes, Ints value_bytes, SymbolValues values)
      : value_bytes_(std::move(value_bytes)) {
    for (const PreparedPass& pass : passes) {
      const int64_t positions = pass.positions.at(values);
      const int64_t splits = pass.sharing.splits(positions, pass.terms.at(values));
      const int64_t blocks = blocks_for(positions, pass.sharing.sums_per_block()) * splits;
      launches_.push_back({pass.routine.at(values), blocks, splits});
      if (splits == 1) continue;
      launches_.push_back({pass.totals.at(values),
                           blocks_for(positions, pass.sharing_of_totals.sums_per_block()), splits});
      // Launches run in order, so all passes use the same memory.
      scratch_doubles_ = std::max(scratch_doubles_, splits * pass.sums * positions);
    }
  }

  void run(void* const* pointers) const override {
    Words words(value_bytes_.size() + 2, 0);
    for (size_t i = 0; i < value_bytes_.size(); ++i) {
      if (value_bytes_[i] == 0) words[i] = reinterpret_cast<intptr_t>(pointers[i]);
      if (value_bytes_[i] > 0) std::memcpy(&words[i], pointers[i], value_bytes_[i]);
    }
    // The allocator orders reuse by stream, so this may be freed while the kernels still run.
    at::Tensor scratch;
    if (scratch_doubles_ > 0) {
      const c10::Device device = launches_[0].routine.entry->device();
      scratch = at::empty_strided({scratch_doubles_}, {1}, at::device(device).dtype(at::kDouble));
      words[value_bytes_.size()] = reinterpret_cast<intptr_t>(scratch.mutable_data_ptr());
    }
    for (const Launch& launch : launches_) {
      words.back() = launch.splits;
      launch.routine.launch(launch.blocks, words);
    }
  }

 private:
  struct Launch {
    Routine::Bound routine;
    int64_t blocks, splits;
  };

  Ints value_bytes_;  // Of each operand that is passed by value, and otherwise 0.
  std::vector<Launch> launches_;
  int64_t scratch_doubles_ = 0;
};

}  // namespace

KernelMaker prepare(const SymbolicRegion& region, c10::Device device, Module& module) {
  std::vector<PreparedPass> passes;
  for (const Pass& pass : plan_passes(region)) passes.push_back(prepare_pass(pass, device, module));
  Ints value_bytes;
  for (const AccessOf<Size>& input : region.inputs)
    value_bytes.push_back(input.is_on_host ? bytes_of(scalar_of(input.element)) : 0);
  value_bytes.resize(operand_count(region));
  return [passes = std::move(passes), value_bytes](SymbolValues values) {
    return std::make_shared<const RegionKernel>(passes, value_bytes, values);
  };
}

}  // namespace anf::kernels::cuda
