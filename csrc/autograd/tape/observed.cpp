#include "autograd/tape/observed.h"

#include <bit>
#include <cmath>

namespace anf::tape {
namespace {

using c10::TypeKind;

// In a key, each value is one of these and then its contents.
enum Tag : int64_t {
  kNone,
  kZero,
  kBool,
  kInt,
  kFloat,
  kComplex,
  kText,
  kDType,
  kDevice,
  kList,
  kNumber,
  kTensor,
};

TypeKind element_kind(const c10::Type* type) {
  while (type->kind() == TypeKind::OptionalType || type->kind() == TypeKind::ListType) {
    type = type->containedTypes()[0].get();
  }
  return type->kind();
}

// Exponents, signs and halves are written in programs, and let formulas fold. A learning rate or a
// time is seldom one of them.
bool is_simple(double number) {
  return std::abs(number) <= 4 && 2 * number == std::floor(2 * number);
}

int64_t bits(double number) { return std::bit_cast<int64_t>(number); }

class Reader {
 public:
  Reader(const Builder& builder, const Key& key, std::vector<bool>& requires_grad)
      : builder_(builder), next_(key.words.begin() + 1), requires_grad_(requires_grad) {}

  Nodes list() {
    Nodes elements(word());
    for (Node*& element : elements) element = node();
    return elements;
  }

 private:
  int64_t word() { return *next_++; }
  double real() { return std::bit_cast<double>(word()); }

  Ints words(int64_t count) {
    next_ += count;
    return {next_ - count, next_};
  }

  Device device() {
    const auto type = static_cast<c10::DeviceType>(word());
    return {type, static_cast<c10::DeviceIndex>(word())};
  }

  Node* leaf(Type type, bool requires_grad) {
    requires_grad_.push_back(requires_grad);
    return builder_.graph->add_parameter("saved", std::move(type));
  }

  Node* node() {
    const int64_t tag = word();
    if (tag == kList) return builder_.tuple(list());
    if (tag == kNumber) return leaf(static_cast<Kind>(word()), false);
    if (tag != kTensor) return builder_.constant(constant(tag));
    const bool requires_grad = word() != 0;
    const int64_t rank = word();
    return leaf(TensorType{static_cast<DType>(word()), device(), shape_of(words(rank)),
                           shape_of(words(rank))},
                requires_grad);
  }

  Value constant(int64_t tag) {
    switch (tag) {
      case kZero:
        return Zero{};
      case kBool:
        return word() != 0;
      case kInt:
        return word();
      case kFloat:
        return real();
      case kComplex:
        return std::complex<double>{real(), real()};
      case kText: {
        const Ints letters = words(word());
        return std::string(letters.begin(), letters.end());
      }
      case kDType:
        return static_cast<DType>(word());
      case kDevice:
        return device();
      default:
        return None{};
    }
  }

  const Builder& builder_;
  const int64_t* next_;
  std::vector<bool>& requires_grad_;
};

}  // namespace

Observed::Observed(const Primitive& primitive, bool fixes_numbers)
    : primitive(primitive), fixes_numbers_(fixes_numbers) {
  key.add(reinterpret_cast<intptr_t>(&primitive));
}

bool Observed::add_arguments(const c10::FunctionSchema& schema, Arguments arguments) {
  key.add(std::ssize(arguments));
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!add(arguments[i], element_kind(schema.arguments()[i].real_type().get()), false))
      return false;
  }
  argument_leaves = leaves.size();
  return true;
}

bool Observed::add_results(Arguments results) {
  key.add(std::ssize(results));
  return std::ranges::all_of(
      results, [&](const IValue& result) { return add(result, TypeKind::AnyType, true); });
}

void Observed::add_written(const at::Tensor& self) {
  key.add(1);
  add_tensor(self, self.is_floating_point() || self.is_complex());
}

bool Observed::add(const IValue& value, TypeKind declared, bool is_result) {
  if (value.isNone() || vm::is_zero(value)) {
    key.add(is_result ? kZero : kNone);
  } else if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!is_ordinary(tensor) || tensor._fw_grad(0).defined()) return false;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      add_number(tensor.item(), true);
    } else {
      add_tensor(tensor, tensor.requires_grad());
    }
  } else if (declared == TypeKind::ScalarTypeType) {
    key.add({kDType, value.toInt()});
  } else if (value.isInt() || value.isDouble() || value.isBool() || value.isComplexDouble()) {
    add_number(value, declared == TypeKind::NumberType);
  } else if (value.isList()) {
    key.add({kList, std::ssize(value.toListRef())});
    return std::ranges::all_of(value.toListRef(),
                               [&](const IValue& item) { return add(item, declared, is_result); });
  } else if (value.isString()) {
    key.add({kText, std::ssize(value.toStringRef())});
    for (const char letter : value.toStringRef()) key.add(letter);
  } else if (value.isDevice()) {
    key.add({kDevice, static_cast<int64_t>(value.toDevice().type()), value.toDevice().index()});
  } else {
    return false;
  }
  return true;
}

void Observed::add_number(const IValue& number, bool may_vary) {
  if (number.isBool()) return key.add({kBool, number.toBool()});
  if (number.isComplexDouble()) {
    const c10::complex<double> z = number.toComplexDouble();
    return key.add({kComplex, bits(z.real()), bits(z.imag())});
  }
  if (may_vary && !fixes_numbers_ && !is_simple(number.toScalar().toDouble())) {
    leaves.push_back(number);
    return key.add({kNumber, static_cast<int64_t>(number.isInt() ? Kind::Int : Kind::Float)});
  }
  number.isInt() ? key.add({kInt, number.toInt()}) : key.add({kFloat, bits(number.toDouble())});
}

void Observed::add_tensor(const at::Tensor& tensor, bool requires_grad) {
  leaves.emplace_back(tensor);
  key.add({kTensor, requires_grad, tensor.dim(), static_cast<int64_t>(tensor.scalar_type()),
           static_cast<int64_t>(tensor.device().type()), tensor.device().index()});
  key.add(tensor.sizes());
  key.add(tensor.strides());
}

Outline::Outline(const Builder& builder, const Observed& call) {
  Reader reader(builder, call.key, requires_grad);
  arguments = reader.list();
  Nodes results = reader.list();
  out = results.size() == 1 ? results[0] : builder.tuple(std::move(results));
}

}  // namespace anf::tape
