#include "text.h"

#include "ir/parse.h"
#include "ir/print.h"
#include "ir/verify.h"
#include "ops/infer.h"
#include "opt/passes.h"

namespace anf::testing {
namespace {

// Every pass that a test runs is then checked.
const bool kIsVerifying = is_verifying = true;

std::optional<Value> resolve(const std::string& name) {
  const Primitive* primitive = find_primitive(name);
  return primitive ? std::optional<Value>(primitive) : std::nullopt;
}

}  // namespace

Graph* read(const std::string& text, Module& module) { return parse(text, module, resolve); }

Typed::Typed(const std::string& text) : graph(read(text, module)) {
  graph = specialize(graph, types_of(graph->parameters), module);
}

void expect_ir(Graph* got, const std::string& want) {
  verify(got);
  Module module;
  const PrintOptions bare{.anonymous = true, .parameter_types = false};
  EXPECT_EQ(print(got, bare), print(read(want, module), bare));
}

size_t count(const std::string& text, const std::string& part) {
  size_t found = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++found;
  return found;
}

}  // namespace anf::testing
