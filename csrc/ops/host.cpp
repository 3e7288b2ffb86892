#include "ops/host.h"

namespace anf {

Type Host::infer(const Primitive& primitive, std::span<const Type> operands) {
  constexpr size_t kMaxAnswers = 4096;
  std::vector<Type> question(operands.begin(), operands.end());
  question.push_back(Type::of(&primitive));
  const Type key = Type::tuple(std::move(question));
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = answers_.find(key); found != answers_.end()) return found->second;
  }
  Type answer = ask(primitive, operands);
  const std::scoped_lock lock(mutex_);
  if (answers_.size() >= kMaxAnswers) answers_.clear();
  answers_.emplace(key, answer);
  return answer;
}

}  // namespace anf
