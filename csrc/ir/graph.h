// Graphs in A-normal form, and the module that owns them.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <deque>
#include <span>
#include <stdexcept>
#include <unordered_map>

#include "ir/primitive.h"
#include "ir/type.h"

namespace anf {

class Host;
class Module;

enum class Role : uint8_t { Forward, Backward };

// Where a node came from. Every transform hands it on to the nodes that it generates.
struct Origin {
  const std::string* file = nullptr;  // Interned.
  int line = 0;
  Role role = Role::Forward;
  // Not 0 in a region that the user would rather compute again than save. Each has its own number.
  int recompute = 0;
  // Its place in the order that eager would run in. Schedules follow this, which gives them
  // eager's peak memory.
  int64_t order = 0;

  static const std::string* intern(const std::string& file);
  std::string str() const;  // "file:line", or nothing.
};

// A fault in the program being compiled. Its message ends with the user's file and line.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& reason, const Origin& origin = {});

  std::string reason;
  Origin origin;
};

class TypeError : public Error {
  using Error::Error;
};

// A correct program that can't be compiled. The caller may run it through PyTorch instead.
class Unsupported : public Error {
  using Error::Error;
};

struct Node {
  enum class Tag : uint8_t { Parameter, Constant, Call };

  Tag tag = Tag::Constant;
  // The user can tell this tensor from an equal one, so it is neither merged nor rewritten.
  bool pinned = false;
  uint64_t id = 0;            // Grows with each node created.
  Graph* graph = nullptr;     // Whose call computes it. Constants have none.
  std::vector<Node*> inputs;  // Of a call: the callee, then the operands.
  Value value;                // Of a constant.
  Type type;
  Type declared;  // What to assume where inference can't tell.
  std::string name;
  Origin origin;
  // Set to replace this node everywhere. Its users follow the link when they are next walked.
  Node* replacement = nullptr;

  bool is_parameter() const { return tag == Tag::Parameter; }
  bool is_constant() const { return tag == Tag::Constant; }
  bool is_call() const { return tag == Tag::Call; }

  Node* callee() const { return inputs[0]; }
  std::span<Node* const> operands() const { return std::span(inputs).subspan(1); }
  Node* operand(size_t i) const { return inputs[i + 1]->current(); }

  // The primitive that this node calls, if it calls one.
  const Primitive* primitive() const {
    const auto* held = is_call() ? callee()->value.as<const Primitive*>() : nullptr;
    return held ? *held : nullptr;
  }
  bool calls(Op op) const { return primitive() && primitive()->op == op; }
  bool calls(std::string_view name) const { return primitive() && primitive()->name == name; }
  bool calls(Family family) const { return primitive() && primitive()->traits.family == family; }
  // The graph that this constant names, if it names one.
  Graph* as_graph() const { return value.is<Graph*>() ? *value.as<Graph*>() : nullptr; }

  // What stands for this node now.
  Node* current() {
    Node* node = this;
    while (node->replacement) node = node->replacement;
    return node;
  }
};

using Nodes = std::vector<Node*>;
using NodeSpan = std::span<Node* const>;
using NodeMap = std::unordered_map<const Node*, Node*>;

// Every pass fills one, so it makes no allocation for each entry.
struct NodeSet : ska::flat_hash_set<const Node*> {
  using flat_hash_set::flat_hash_set;
  bool contains(const Node* node) const { return count(node) > 0; }
};

// A function. It is a closure if it uses nodes of another graph.
struct Graph {
  Module* module = nullptr;
  std::string name;
  Nodes parameters;
  Node* output = nullptr;

  Node* add_parameter(std::string name, Type type = {});
  // A call as it is given. ops/builder.h also infers and folds.
  Node* add_call(Nodes inputs, const Origin& origin = {});
};

// Owns graphs and nodes, which are freed together. A graph may read the nodes of another module
// as free variables, and never changes them.
class Module {
 public:
  explicit Module(std::shared_ptr<Host> host = nullptr);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module();

  Graph* add_graph(std::string name);
  Node* constant(const Value& value);
  // A placeholder for a node that doesn't exist yet. Fill it by setting its replacement.
  Node* add_hole(Type type = {});

  size_t node_count() const { return nodes_.size(); }
  const std::shared_ptr<Host>& host() const { return host_; }

 private:
  friend struct Graph;
  Node* add_node(Node::Tag tag);

  std::shared_ptr<Host> host_;
  std::deque<Graph> graphs_;
  std::deque<Node> nodes_;
  std::unordered_map<Value, Node*, Hash> constants_;
};

}  // namespace anf
