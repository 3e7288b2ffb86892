// libFuzzer's target: any text is refused with an Error, or prints as a text that parses back.
#include <cstdio>
#include <cstdlib>

#include "ir/parse.h"
#include "ir/print.h"
#include "ops/primitives.h"

namespace anf {
namespace {

std::optional<Value> primitive_named(const std::string& name) {
  const Primitive* found = find_primitive(name);
  return found ? std::optional<Value>(found) : std::nullopt;
}

void check(std::string_view text) {
  Module module;
  Graph* graph = nullptr;
  try {
    graph = parse(text, module, primitive_named);
  } catch (const Error&) {
    return;
  }
  const std::string printed = print(graph, {.call_types = true, .origins = true});
  try {
    parse(printed, module, primitive_named);
  } catch (const Error& error) {
    // Closures nest in print, and tuples are written in place, which may pass the parser's limit.
    if (error.reason.starts_with("the text nests deeper")) return;
    std::fprintf(stderr, "%s\nin what was printed:\n%s", error.what(), printed.c_str());
    std::abort();
  }
}

}  // namespace
}  // namespace anf

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  anf::check({reinterpret_cast<const char*>(data), size});
  return 0;
}
