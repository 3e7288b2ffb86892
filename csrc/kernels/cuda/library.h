// NVIDIA's libraries are loaded at run time, so one build serves machines with and without them.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace anf::kernels::cuda {

// A library is missing, or has refused. The work can still be done by ATen.
class Unavailable : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Gives the function of a name, or null.
using Library = std::function<void*(const char*)>;

// The first of these files that loads. It stays loaded for as long as the process lives.
Library open_library(const std::vector<std::string>& candidates);

template <class Function>
void find(const Library& library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(library(name));
  if (function == nullptr) throw Unavailable(std::string("CUDA's libraries have no ") + name);
}

}  // namespace anf::kernels::cuda
