#include "ir/clone.h"
#include "opt/passes.h"

namespace anf {

Graph* specialize(Graph* source, std::span<const Type> arguments, Module& into) {
  if (arguments.size() != source->parameters.size()) {
    throw TypeError(source->name + " takes " + std::to_string(source->parameters.size()) +
                    " arguments, but was given " + std::to_string(arguments.size()));
  }
  Graph* root = clone(source, into);
  for (size_t i = 0; i < arguments.size(); ++i) root->parameters[i]->type = arguments[i];
  infer_types(root);
  return root;
}

}  // namespace anf
