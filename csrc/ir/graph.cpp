#include "ir/graph.h"

#include <atomic>
#include <mutex>
#include <unordered_set>

namespace anf {

const std::string* Origin::intern(const std::string& file) {
  static std::mutex mutex;
  static auto* files = new std::unordered_set<std::string>();  // Outlives every static module.
  const std::scoped_lock lock(mutex);
  return &*files->insert(file).first;
}

std::string Origin::str() const { return file ? *file + ":" + std::to_string(line) : ""; }

Error::Error(const std::string& reason, const Origin& origin)
    : std::runtime_error(origin.file ? reason + " (at " + origin.str() + ")" : reason),
      reason(reason),
      origin(origin) {}

Node* Graph::add_parameter(std::string name, Type type) {
  Node* node = module->add_node(Node::Tag::Parameter);
  node->graph = this;
  node->name = std::move(name);
  node->type = std::move(type);
  parameters.push_back(node);
  return node;
}

Node* Graph::add_call(Nodes inputs, const Origin& origin) {
  Node* node = module->add_node(Node::Tag::Call);
  node->graph = this;
  node->inputs = std::move(inputs);
  node->origin = origin;
  return node;
}

Module::Module(std::shared_ptr<Host> host) : host_(std::move(host)) {}
Module::~Module() = default;

Graph* Module::add_graph(std::string name) {
  return &graphs_.emplace_back(Graph{.module = this, .name = std::move(name)});
}

Node* Module::constant(const Value& value) {
  Node*& node = constants_[value];
  if (!node) {
    node = add_node(Node::Tag::Constant);
    node->value = value;
    node->type = Type::of(value);
  }
  return node;
}

Node* Module::add_hole(Type type) {
  Node* node = add_node(Node::Tag::Parameter);
  node->type = std::move(type);
  return node;
}

Node* Module::add_node(Node::Tag tag) {
  static std::atomic<uint64_t> next_id = 0;
  Node& node = nodes_.emplace_back();
  node.tag = tag;
  node.id = next_id.fetch_add(1, std::memory_order_relaxed);
  return &node;
}

}  // namespace anf
