// Tests that compare programs as text. They need no tensor.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "ir/graph.h"

namespace anf::testing {

// Learns types by running operators on real tensors.
std::shared_ptr<Host> probing_host();

Graph* read(const std::string& text, Module& module);

// A program specialised for the types that its parameters declare.
struct Typed {
  explicit Typed(const std::string& text);

  Module module{probing_host()};
  Graph* graph;
};

// Equal up to renaming. Types are not compared.
void expect_ir(Graph* got, const std::string& want);

size_t count(const std::string& text, const std::string& part);

// The message of the exception that `action` must throw.
template <typename Exception>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Exception& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return "";
}

}  // namespace anf::testing
