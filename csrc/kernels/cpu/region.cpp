// Runs a region: walks its tiles, on one thread or on several, and finishes its sums.
#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cpu/any_rows.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/nodes.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/tasks.h"
#include "kernels/cpu/tile_program.h"
#include "kernels/cpu/tiling.h"

namespace anf::kernels::cpu {
namespace {

constexpr int64_t kStackBytes = int64_t{32} * 1024;
constexpr int64_t kCacheBytes = int64_t{24} * 1024;  // What a tile may use of the L1 cache
constexpr size_t kMostBases = 64;                    // For a region of one tile
constexpr size_t kMostLoops = 64;                    // Each at least doubles the size of the space.

void execute(const Code& code, char* const* bases) {
  for (const Instruction& instruction : code) instruction.routine(instruction, bases);
}

void start_bases(char** bases, char* slots, const TileProgram& program) {
  bases[kSlotBase] = slots;
  bases[kConstantBase] = const_cast<char*>(program.constants.data());
}

// Most regions in loops are this small, and their time is all overhead.
class OneTileKernel final : public Kernel {
 public:
  OneTileKernel(TileProgram program, size_t operands)
      : program_(std::move(program)), operands_(operands) {}

  void run(void* const* pointers) const override {
    alignas(kCacheLine) std::array<char, kStackBytes> slots;
    std::array<char*, kMostBases> bases;
    start_bases(bases.data(), slots.data(), program_);
    std::copy_n(reinterpret_cast<char* const*>(pointers), operands_, &bases[kOperandBase]);
    execute(program_.body[0], bases.data());
  }

 private:
  TileProgram program_;
  size_t operands_;
};

class TiledKernel final : public Kernel {
 public:
  TiledKernel(const Region& region, const Tiling& tiling, TileProgram program, int64_t lanes)
      : program_(std::move(program)),
        operands_(region.inputs.size() + region.outputs.size()),
        tiles_(element_count(tiling.loops)),
        group_tiles_(element_count(std::span(tiling.loops).subspan(tiling.group_loops))) {
    for (const Dimension& dimension : tiling.loops) {
      Loop& loop = loops_.emplace_back(Loop{dimension.size, dimension.strides});
      size_t operand = 0;
      for (const Access& in : region.inputs) loop.bytes[operand++] *= element_bytes(in.element);
      for (const Output& out : region.outputs) {
        loop.bytes[operand++] *= element_bytes(out.access.element);
      }
    }
    for (const size_t operand : tiling.accumulated) add_accumulator(tiling, operand);
    if (tiling.last_size != tiling.tile[0].size) uneven_loop_ = tiling.cut;
    const int64_t vectors = tiles_ * divide_up(element_count(tiling.tile), lanes);
    useful_tasks_ = useful_tasks(estimate_cycles(region) * static_cast<double>(vectors), tiles_);
  }

  void run(void* const* pointers) const override {
    const int64_t tasks = task_count(useful_tasks_);
    if (tasks == 1) {
      run_tiles(pointers, 0, tiles_);
      return;
    }
    std::vector<std::vector<Partial>> partials(tasks);
    run_tasks(tasks, [&](int64_t task) {
      partials[task] = run_tiles(pointers, tiles_ * task / tasks, tiles_ * (task + 1) / tasks);
    });
    if (sum_count_ > 0) merge(pointers, partials);
  }

 private:
  struct Loop {
    int64_t size;
    std::vector<int64_t> bytes;  // How far each operand moves, and then each accumulator
  };

  // The sums of a task that has only some of a group's tiles.
  struct Partial {
    int64_t first_tile;  // Of the group
    std::vector<double> sums;
  };

  // A task's memory, and its position among the tiles.
  class Cursor {
   public:
    Cursor(const TiledKernel& kernel, void* const* pointers)
        : kernel_(kernel), pointers_(pointers) {
      const int64_t slot_bytes = kernel.program_.slot_bytes;
      const auto bases = std::ssize(kernel.sum_starts_) + kOperandBase + kernel.operands_;
      char* memory = workspace(slot_bytes + 8 * (kernel.sum_count_ + static_cast<int64_t>(bases)));
      sums_ = reinterpret_cast<double*>(memory + slot_bytes);
      bases_ = reinterpret_cast<char**>(sums_ + kernel.sum_count_);
      start_bases(bases_, memory, kernel.program_);
    }

    void seek(int64_t tile) {
      char** base = std::copy_n(reinterpret_cast<char* const*>(pointers_), kernel_.operands_,
                                bases_ + kOperandBase);
      for (const int64_t start : kernel_.sum_starts_) {
        *base++ = reinterpret_cast<char*>(sums_ + start);
      }
      for (size_t d = kernel_.loops_.size(); d-- > 0;) {
        index_[d] = tile % kernel_.loops_[d].size;
        tile /= kernel_.loops_[d].size;
        move(d, index_[d]);
      }
    }

    void advance() {
      for (size_t d = kernel_.loops_.size(); d-- > 0;) {
        if (++index_[d] < kernel_.loops_[d].size) {
          move(d, 1);
          return;
        }
        move(d, 1 - std::exchange(index_[d], 0));
      }
    }

    void run(const Code& code) const { execute(code, bases_); }

    void run(const std::array<Code, 2>& code) const {
      const std::optional<size_t> d = kernel_.uneven_loop_;
      run(code[d && index_[*d] == kernel_.loops_[*d].size - 1 ? 1 : 0]);
    }

    [[nodiscard]] std::span<double> sums() const { return {sums_, sums_ + kernel_.sum_count_}; }

   private:
    void move(size_t loop, int64_t rounds) {
      char** base = bases_ + kOperandBase;
      for (const int64_t bytes : kernel_.loops_[loop].bytes) *base++ += rounds * bytes;
    }

    const TiledKernel& kernel_;
    void* const* pointers_;
    double* sums_;
    char** bases_;
    std::array<int64_t, kMostLoops> index_;
  };

  void add_accumulator(const Tiling& tiling, size_t operand) {
    sum_starts_.push_back(sum_count_);
    sum_count_ += element_count(accumulator_dimensions(tiling, operand, false));
    int64_t stride = element_count(kept_by(operand, tiling.tile));
    for (size_t d = loops_.size(); d-- > 0;) {
      const bool moves = d >= tiling.group_loops && tiling.loops[d].strides[operand] != 0;
      loops_[d].bytes.push_back(moves ? stride * element_bytes(Element::F64) : 0);
      if (!moves) continue;
      const int64_t last =
          d == tiling.cut ? stride / tiling.tile[0].size * tiling.last_size : stride;
      stride = stride * (loops_[d].size - 1) + last;
    }
  }

  std::vector<Partial> run_tiles(void* const* pointers, int64_t begin, int64_t end) const {
    std::vector<Partial> partials;
    Cursor cursor(*this, pointers);
    cursor.seek(begin);
    cursor.run(program_.setup);
    for (int64_t first = begin / group_tiles_ * group_tiles_; first < end; first += group_tiles_) {
      const int64_t from = std::max(first, begin);
      const int64_t to = std::min(first + group_tiles_, end);
      const std::span<double> sums = cursor.sums();
      std::ranges::fill(sums, 0.0);
      if (from != begin) cursor.seek(from);
      for (int64_t tile = from; tile < to; ++tile) {
        cursor.run(program_.body);
        cursor.advance();
      }
      if (sums.empty()) continue;
      if (to - from < group_tiles_) {
        partials.push_back({first, {sums.begin(), sums.end()}});
      } else {
        cursor.seek(first);
        cursor.run(program_.finish);
      }
    }
    return partials;
  }

  // Adds in the order of the tasks, so that timing has no effect on the result.
  void merge(void* const* pointers, const std::vector<std::vector<Partial>>& tasks) const {
    std::vector<const Partial*> partials;
    for (const std::vector<Partial>& task : tasks) {
      for (const Partial& partial : task) partials.push_back(&partial);
    }
    Cursor cursor(*this, pointers);
    const std::span<double> sums = cursor.sums();
    for (auto next = partials.begin(); next != partials.end();) {
      const int64_t first = (*next)->first_tile;
      std::ranges::fill(sums, 0.0);
      for (; next != partials.end() && (*next)->first_tile == first; ++next) {
        std::ranges::transform(sums, (*next)->sums, sums.begin(), std::plus{});
      }
      cursor.seek(first);
      cursor.run(program_.finish);
    }
  }

  TileProgram program_;
  size_t operands_;
  int64_t tiles_, group_tiles_;
  std::vector<Loop> loops_;
  std::optional<size_t> uneven_loop_;  // Its last round has a shorter tile.
  std::vector<int64_t> sum_starts_;    // For each accumulator
  int64_t sum_count_ = 0;
  int64_t useful_tasks_ = 1;
};

// Roughly the bytes that one tile touches.
int64_t footprint(const Region& region, const Tiling& tiling, const TileProgram& program) {
  int64_t elements = 0;
  for (size_t operand = 0; operand < tiling.tile[0].strides.size(); ++operand) {
    elements += element_count(kept_by(operand, tiling.tile));
  }
  return program.slot_bytes + elements * element_bytes(region.compute);
}

}  // namespace

std::unique_ptr<const Kernel> prepare(const Region& region) {
  if (std::ranges::count(region.shape, 0) > 0) return prepare_empty(region);
  const int64_t lanes = vector_bytes(routines().isa) / element_bytes(region.compute);
  const size_t operands = region.inputs.size() + region.outputs.size();
  Tiling tiling;
  TileProgram program;
  for (const int64_t tile_bytes : {8192, 4096, 2048}) {
    tiling = tile_region(region, tile_bytes, lanes);
    program = compile_tiles(region, tiling, lanes);
    if (footprint(region, tiling, program) <= kCacheBytes) break;
  }
  if (tiling.loops.empty() && program.slot_bytes <= kStackBytes &&
      kOperandBase + operands <= kMostBases) {
    return std::make_unique<OneTileKernel>(std::move(program), operands);
  }
  return std::make_unique<TiledKernel>(region, tiling, std::move(program), lanes);
}

}  // namespace anf::kernels::cpu
