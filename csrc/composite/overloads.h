// The choice among overloads, for any lattice of types: the IR's, or Python's classes.
#pragma once

#include <algorithm>

#include "ir/graph.h"

namespace anf {

// `Lattice` has a `Class`, and the functions `within(narrow, wide)` on signatures and
// `name(class)`.
template <typename Lattice, typename Body>
class Overloads {
 public:
  using Signature = std::vector<typename Lattice::Class>;

  explicit Overloads(std::string name) : name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  void add(Signature signature, Body body) {
    all_.push_back({std::move(signature), std::move(body)});
  }

  // The most specific overload that matches. None, or no single best one, is a TypeError.
  const Body& choose(const Signature& given, const Origin& origin = {}) const {
    std::vector<const Overload*> matches;
    for (const Overload& overload : all_) {
      if (overload.signature.size() <= given.size() && Lattice::within(given, overload.signature)) {
        matches.push_back(&overload);
      }
    }
    // Of equal signatures, the latest replaces the others.
    for (auto best = matches.rbegin(); best != matches.rend(); ++best) {
      const auto beaten = [&](const Overload* other) {
        return Lattice::within((*best)->signature, other->signature);
      };
      if (std::ranges::all_of(matches, beaten)) return (*best)->body;
    }
    const auto text = [](const Signature& signature) {
      return tuple_text(signature, Lattice::name);
    };
    const std::string problem = matches.empty() ? " has no overload for " : " is ambiguous for ";
    throw TypeError(name_ + problem + text(given) + ". It has " +
                        comma_separated(all_, [&](const Overload& x) { return text(x.signature); }),
                    origin);
  }

 private:
  struct Overload {
    Signature signature;
    Body body;
  };

  std::string name_;
  std::vector<Overload> all_;
};

}  // namespace anf
