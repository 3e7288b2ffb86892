#include "ops/schema.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "ops/traits.h"

namespace anf {
namespace {

constexpr std::string_view kAten = "aten::";

std::optional<c10::OperatorHandle> find_operator(const std::string& name) {
  const std::string full = name.find("::") == std::string::npos ? std::string(kAten) + name : name;
  const size_t dot = full.find('.');
  const std::string overload = dot == std::string::npos ? "" : full.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchema({full.substr(0, dot), overload});
}

std::string short_name(const c10::OperatorName& name) {
  const std::string base = name.name.substr(name.name.starts_with(kAten) ? kAten.size() : 0);
  return name.overload_name.empty() ? base : base + "." + name.overload_name;
}

c10::TypePtr element_type(c10::TypePtr type) {
  while (type->kind() == c10::TypeKind::OptionalType || type->kind() == c10::TypeKind::ListType) {
    type = type->containedType(0);
  }
  return type;
}

std::optional<Value> default_value(const c10::Argument& argument) {
  if (!argument.default_value()) return std::nullopt;
  const c10::IValue& value = argument.default_value().value();
  if (value.isNone()) return None{};
  if (value.isBool()) return value.toBool();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (value.isIntList()) return value.toIntVector();
  if (!value.isInt()) return std::nullopt;
  if (element_type(argument.real_type())->kind() == c10::TypeKind::ScalarTypeType) {
    return value.toScalarType();
  }
  return value.toInt();
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

int count_fresh(const c10::FunctionSchema& schema) {
  return static_cast<int>(std::ranges::count_if(schema.returns(), std::not_fn(is_written)));
}

bool is_twin(const c10::FunctionSchema& writer, const c10::FunctionSchema& other) {
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  const auto results = count_fresh(writer) + std::ranges::count_if(writer.arguments(), is_written);
  return !other.is_mutable() && !other.hasAnyAliasInfo() &&
         std::ssize(other.returns()) == results &&
         std::ranges::equal(writer.arguments(), other.arguments(), same);
}

}  // namespace

std::optional<Primitive> read_schema(const std::string& name) {
  const auto handle = find_operator(name);
  if (!handle) return std::nullopt;
  const c10::FunctionSchema& schema = handle->schema();
  Primitive primitive{.name = short_name(schema.operator_name())};
  primitive.label = primitive.name;
  if (schema.overload_name() == "Tensor" && !find_operator(schema.name())) {
    primitive.label = short_name({schema.name(), ""});
  }
  for (const c10::Argument& argument : schema.arguments()) {
    const bool is_tensor = element_type(argument.type())->kind() == c10::TypeKind::TensorType;
    primitive.arguments.push_back(
        {argument.name(), default_value(argument), is_tensor, is_written(argument)});
  }
  primitive.results = static_cast<int>(schema.returns().size());
  primitive.writes = schema.is_mutable();
  // Attention's backward kernels have the tag, but only repeat the draws of a seed that they're
  // given. So has the CPU's forward, which refuses dropout.
  primitive.is_random = handle->hasTag(at::Tag::nondeterministic_seeded) &&
                        !primitive.name.ends_with("attention_backward") &&
                        !primitive.name.ends_with("attention_for_cpu");
  primitive.has_effect = primitive.writes || primitive.is_random || primitive.results == 0;
  // _unsafe_view hides from autograd that it is a view, but its memory is shared all the same.
  primitive.is_view =
      !primitive.writes && (schema.hasAnyAliasInfo() || primitive.name == "_unsafe_view");
  primitive.traits =
      traits_of(primitive.name, handle->hasTag(at::Tag::pointwise) && !primitive.has_effect &&
                                    !primitive.is_view && primitive.results == 1);
  return primitive;
}

std::optional<std::string> functional_twin(const std::string& name) {
  const c10::OperatorHandle handle = operator_handle(name);
  std::string base = handle.schema().name();
  if (base.ends_with('_')) {
    // Which element gets which draw depends on the layout, and a twin chooses its own.
    if (handle.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
    base.pop_back();
  } else {
    base += "_functional";
  }
  for (const c10::OperatorName& other : c10::Dispatcher::singleton().getAllOpNames()) {
    if (other.name != base) continue;
    const auto twin = c10::Dispatcher::singleton().findSchema(other);
    if (twin && is_twin(handle.schema(), twin->schema())) return short_name(other);
  }
  return std::nullopt;
}

int fresh_results(const std::string& name) { return count_fresh(operator_handle(name).schema()); }

c10::OperatorHandle operator_handle(const std::string& name) {
  const auto handle = find_operator(name);
  TORCH_CHECK(handle, "the operator ", name, " is no longer registered");
  return *handle;
}

}  // namespace anf
