// The values of one body while its code is written: where each lies, when it is computed, and when
// its memory may be used again.
//
// An element-wise call is not computed at once. It joins the open nest of its shape, and that is
// emitted only when something outside it needs a result. So a chain of any length is one pass,
// which stores just what is read later.
#pragma once

#include <list>
#include <map>

#include "ir/manager.h"
#include "lower/loop/nest.h"

namespace anf::vm::loop {

// A stretch of a list's columns.
struct Records {
  const std::vector<NativeLoop::Field>* fields;
  ir::Value first, count;
  bool grows = false;  // By records of one entry, on some trips and not on others.
};

// What a node's value is. A token, a constant option or a zero has none of these.
struct Item {
  std::optional<Array> array;
  std::optional<ir::Value> number;  // For a branch's residuals, which body ran.
  std::vector<Item> elements;       // Of a tuple; or each body's residuals, as a tuple.
  std::optional<Records> records;   // Of a loop's list.
};

// Memory that a value must end up in: a carry's, a list's entry, or a result of a branch.
struct Place {
  Type type;  // A tensor's is dense.
  ir::Value data;
  std::optional<ir::Value> present;  // Points to a Bool.
  int buffer = -1;
  std::vector<std::vector<Place>> cases;    // As in NativeLoop::Field.
  const NativeLoop::Field* list = nullptr;  // If it is for an inner loop's list.
};

// Reads what is there.
Item item_at(const Place& place);

// To a body, the memory of the code around it is not its own.
void disown(Item& item);
void disown(Place& place);

class Values {
 public:
  Values(Frame& frame, const Manager& manager, const Graph* body);

  Frame& frame() const { return frame_; }
  const std::vector<const Node*>& calls() const { return calls_; }  // In the order to write them.
  void go_to(const Node* call) { position_ = positions_.at(call); }
  // Emits whatever has been put off.
  void finish();

  void define(const Node* node, Item item);
  void define(const Node* node, Array array) { define(node, Item{std::move(array)}); }
  bool is_defined(const Node* node) const {
    return items_.contains(node) || nests_of_.contains(node);
  }

  // These have it computed, if it is still in an open nest.
  Item item(const Node* node);
  Array array(const Node* node);
  Array plain(const Node* node);
  Array copy_of(const Array& array);
  ir::Value number(const Node* node);
  Presence presence(const Node* node);

  // Adds a call to the open nest of this shape. `formula` gives its step from those of its
  // operands.
  using StepOf = std::function<int(const Node* operand)>;
  using Formula = std::function<int(Nest& nest, const StepOf& step_of)>;
  struct Reduction {
    std::vector<bool> dims;
    Math math = Math::Add;
    double scale = 1;
  };
  void add_to_nest(const Node* call, const Shape& shape, ir::Scalar compute, Presence present,
                   const Formula& formula, std::optional<Reduction> reduction = {});

  // The node will be computed straight into that place, if it can be.
  void prefer(const Node* node, const Place& place);
  const Place* home_of(const Node* node) const;
  void deliver(const Node* node, const Place& place);
  // The same for a preferred place, but an open nest stays open.
  void deliver_by_end(const Node* node, const Place& place);

  // Memory that is the body's own. A carry's is written in place, but holds no other value.
  int add_buffer(const Place& carry, bool is_spare);
  bool is_used(int buffer) const { return buffers_[buffer].is_used; }
  Array scratch(const TensorType& type);
  Array output_for(const Node* node);
  // Whether the node's memory may be overwritten now, for `user`'s result.
  bool can_overwrite(const Node* node, const Node* user);

 private:
  static constexpr int kEnd = INT32_MAX;

  struct Buffer {
    enum Role : uint8_t {
      kScratch,
      kCarry,
      kSpare
    };  // Any value may take scratch once it is dead.

    ir::Value data;
    Size bytes = 0;
    Role role = kScratch;
    bool is_used = false;
    int last_use = -1;
    std::vector<const Node*> viewers;
  };

  struct Member {
    const Node* node;
    int step;
    Presence present;
    std::optional<Reduction> reduction;
  };

  struct OpenNest {
    Nest nest;
    std::vector<Member> members;
    std::map<const Node*, int> steps;  // Of the members that aren't reductions, and of inputs.
  };

  int last_use(const Node* node, const Node* ignored = nullptr) const;
  OpenNest& open_nest(const Shape& shape, ir::Scalar compute);
  bool turn_to_planes(Nest& nest);
  void emit_nest(OpenNest& open);
  void emit_nests();
  bool is_held_by_a_nest(int buffer, const OpenNest* ignored = nullptr) const;
  std::optional<Array> dying_input(const OpenNest& open, const Member& member);
  bool copy_in_open_nest(const Node* node, const Place& place);
  Array claim(const Place& place);
  void deliver(const Item& item, const Place& place);

  Frame& frame_;
  const Manager& manager_;
  std::vector<const Node*> calls_;
  std::unordered_map<const Node*, int> positions_;
  int position_ = 0;
  std::unordered_map<const Node*, Item> items_;
  std::unordered_map<const Node*, std::vector<Place>> homes_;
  std::multimap<const Node*, ir::Id> delivered_;  // The places, by their pointers.
  std::list<OpenNest> nests_;
  std::unordered_map<const Node*, OpenNest*> nests_of_;
  std::vector<Buffer> buffers_;
};

}  // namespace anf::vm::loop
