#include "python/reader.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>
#include <utility>

#include "autograd/versions.h"
#include "python/convert.h"

namespace anf::python {
namespace {

enum class Action : uint8_t {
  // Each of these fills the next slot.
  Object,
  Item,
  Attribute,
  Inherited,
  Call,
  // Each of these checks a slot.
  Is,
  Equals,
  Type,
  Length,
  Keys,
  Same,
  Other,
  Integers,
  Tensor,
  // These check several.
  Sizes,
  Distinct,
};

constexpr std::array<std::string_view, 16> kActions = {
    "object", "item", "attribute", "inherited", "call",     "is",     "equals", "type",
    "length", "keys", "same",      "other",     "integers", "tensor", "sizes",  "distinct"};

// Whether jit.trace, export or make_fx is recording. As is_traced in _compat/modes.py.
bool is_traced() {
  using c10::impl::TorchDispatchModeTLS;
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return included.has(c10::DispatchKey::Tracer) || included.has(c10::DispatchKey::PreDispatch) ||
         (included.has(c10::DispatchKey::Python) &&
          TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY).has_value());
}

// The settings that decide which operators a torch function calls.
int64_t modes() {
  int64_t word = static_cast<int64_t>(c10::get_default_dtype_as_scalartype());
  for (const auto device : {at::kCPU, at::kCUDA}) {
    const bool is_on = at::autocast::is_autocast_enabled(device);
    word =
        word * 256 + (is_on ? static_cast<int64_t>(at::autocast::get_autocast_dtype(device)) : 0);
  }
  const at::Context& context = at::globalContext();
  for (const bool flag : {c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled(),
                          at::impl::PythonTorchFunctionTLS::stack_len() > 0,
                          context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP()}) {
    word = word * 2 + (flag ? 1 : 0);
  }
  return word;
}

// 1, 1.0 and True differ, and so do 0.0 and -0.0. NaN equals itself.
bool are_alike(py::handle a, py::handle b) {
  if (a.is(b)) return true;
  if (Py_TYPE(a.ptr()) != Py_TYPE(b.ptr())) return false;
  if (!PyFloat_Check(a.ptr())) return a.equal(b);
  return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a.ptr())) ==
         std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b.ptr()));
}

constexpr Py_ssize_t kUnsought = -2, kNowhere = -1;

// A dict's entry, or null. `position` is where the key lay the first time. Looking there touches a
// third of the memory that a lookup does, and most of a reader's time goes on missing the cache.
PyObject* entry_of(PyObject* table, PyObject* key, Py_ssize_t& position) {
  PyObject* found = nullptr;
  PyObject* value = nullptr;
  Py_ssize_t next = position;
  if (next >= 0 && PyDict_Next(table, &next, &found, &value) && found == key) return value;
  if (position == kUnsought) {
    position = kNowhere;
    next = 0;
    for (Py_ssize_t at = 0; position < 0 && PyDict_Next(table, &next, &found, nullptr); at = next) {
      if (found == key) position = at;
    }
  }
  return PyDict_GetItem(table, key);
}

bool has_keys(py::handle table, const py::tuple& wanted) {
  if (PyODict_Check(table.ptr())) {  // It keeps an order of its own.
    const py::tuple keys(py::reinterpret_borrow<py::object>(table));
    return std::equal(keys.begin(), keys.end(), wanted.begin(), wanted.end(), are_alike);
  }
  if (PyDict_GET_SIZE(table.ptr()) != std::ssize(wanted)) return false;
  Py_ssize_t position = 0;
  return std::all_of(wanted.begin(), wanted.end(), [&](py::handle expected) {
    PyObject* key = nullptr;
    return PyDict_Next(table.ptr(), &position, &key, nullptr) &&
           are_alike(py::reinterpret_borrow<py::object>(key), expected);
  });
}

bool holds_only_ints(py::handle sequence) {
  const auto items =
      py::reinterpret_steal<py::object>(PySequence_Fast(sequence.ptr(), "expected a sequence"));
  if (!items) throw py::error_already_set();
  return std::ranges::all_of(
      std::span(PySequence_Fast_ITEMS(items.ptr()), PySequence_Fast_GET_SIZE(items.ptr())),
      [](PyObject* x) { return PyLong_CheckExact(x); });
}

struct TensorCheck {
  DType dtype;
  Device device;
  c10::SmallVector<int64_t, 4> sizes;  // Each that is -1 is left to the check of sizes.
  std::optional<c10::SmallVector<int64_t, 4>> strides;
  bool is_contiguous = false;
  bool requires_grad = false;
  bool is_leaf = false;
  bool is_conj = false;
  bool is_neg = false;

  static TensorCheck of(py::handle spec) {
    const auto [given, is_contiguous, requires_grad, is_leaf, is_conj, is_neg] =
        spec.cast<std::tuple<py::object, bool, bool, bool, bool, bool>>();
    const TensorType type = *to_type(given).tensor();
    const auto numbers = [](const Shape& shape) {
      c10::SmallVector<int64_t, 4> found;
      for (const Size& size : shape) found.push_back(size.constant().value_or(-1));
      return found;
    };
    const bool has_strides = type.strides && !given[py::int_(3)].is_none();
    return {type.dtype,
            type.device,
            numbers(type.sizes),
            has_strides ? std::optional(numbers(*type.strides)) : std::nullopt,
            is_contiguous,
            requires_grad,
            is_leaf,
            is_conj,
            is_neg};
  }

  bool accepts(const at::Tensor& x) const {
    if (x.layout() != at::kStrided || x.is_nested()) return false;
    const auto suits = [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; };
    return std::ranges::equal(sizes, x.sizes(), suits) &&
           (!strides || std::ranges::equal(*strides, x.strides(), suits)) &&
           x.scalar_type() == dtype && x.device() == device &&
           (!is_contiguous || x.is_contiguous()) && x.requires_grad() == requires_grad &&
           (!requires_grad || x.is_leaf() == is_leaf) && x.is_conj() == is_conj &&
           x.is_neg() == is_neg;
  }
};

// Where an object, or one of its sizes or strides, is found.
struct Place {
  size_t slot;
  int64_t dim = 0;
  bool is_stride = false;
};

// The attributes that are read of every function that a program calls.
enum class Field : uint8_t { Code, Closure, Globals, Contents, Other };
constexpr std::array<std::string_view, 4> kFields = {"__code__", "__closure__", "__globals__",
                                                     "cell_contents"};

// Null if it must be looked up as any other is.
PyObject* field_of(PyObject* owner, Field field) {
  if (field == Field::Contents) return PyCell_Check(owner) ? PyCell_GET(owner) : nullptr;
  if (field == Field::Other || !PyFunction_Check(owner)) return nullptr;
  if (field == Field::Code) return PyFunction_GET_CODE(owner);
  return field == Field::Closure ? PyFunction_GET_CLOSURE(owner) : PyFunction_GET_GLOBALS(owner);
}

// It is kept small, since a step with an optimiser has a thousand.
struct Check {
  Action action;
  Field field = Field::Other;  // Of an attribute.
  // Of a fetch whose next step compares it with an object that is held already.
  bool is_compared = false;
  size_t slot;
  py::object key;
  size_t number = 0;  // A length, another slot, or a position among the reader's tensors or places.
  mutable Py_ssize_t position = kUnsought;  // See entry_of. The GIL guards it.
};

class Reader {
 public:
  Reader(const py::list& steps, const py::list& wanted, py::object missing)
      : missing_(std::move(missing)), modes_(modes()) {
    for (const py::handle spec : steps) {
      const auto [name, slot, key] = spec.cast<std::tuple<std::string, size_t, py::object>>();
      const auto action = static_cast<Action>(std::ranges::find(kActions, name) - kActions.begin());
      if (!steps_.empty() && steps_.back().action <= Action::Call && slot + 1 == slots_) {
        steps_.back().is_compared = action == Action::Is || action == Action::Same;
      }
      Check& step = steps_.emplace_back(Check{.action = action, .slot = slot, .key = key});
      slots_ += action <= Action::Call ? 1 : 0;
      if (action == Action::Attribute) {
        const auto* field = std::ranges::find(kFields, key.cast<std::string>());
        step.field = static_cast<Field>(field - kFields.begin());
      } else if (action == Action::Length || action == Action::Same || action == Action::Other) {
        step.number = key.cast<size_t>();
      } else if (action == Action::Tensor) {
        step.number = tensors_.size();
        tensors_.push_back(TensorCheck::of(key));
      } else if (action == Action::Sizes) {
        step.key = key[py::int_(0)];  // A predicate, which takes the places' values.
        step.number = places_.size();
        std::vector<Place>& places = places_.emplace_back();
        for (const py::handle place : key[py::int_(1)]) {
          const auto [tensor, dim, is_stride] = place.cast<std::tuple<size_t, int64_t, bool>>();
          places.push_back({tensor, dim, is_stride});
        }
      } else if (action == Action::Distinct) {
        step.number = places_.size();
        std::vector<Place>& places = places_.emplace_back();
        for (const py::handle other : key) places.push_back({other.cast<size_t>()});
      }
    }
    for (const py::handle slot : wanted) wanted_.push_back(slot.cast<size_t>());
  }

  // The slots that are fetched before the check that `read` failed at.
  py::object slots_before(py::handle root, size_t position) const {
    py::list slots;
    slots.append(root);
    Held held;
    for (const Check& step : std::span(steps_).first(std::min(position, steps_.size()))) {
      if (step.action <= Action::Call) slots.append(fetch(step, slots[step.slot].ptr(), held));
    }
    return slots;
  }

  // The wanted slots or, if a check fails, its position. The modes are at position -1.
  py::object read(py::handle root) const {
    if (modes() != modes_ || is_traced()) return py::int_(-1);
    c10::SmallVector<py::handle, 512> slots;
    slots.reserve(slots_);
    slots.push_back(root);
    Held held;
    for (const Check& step : steps_) {
      if (step.action <= Action::Call) {
        slots.push_back(fetch(step, slots[step.slot].ptr(), held));
      } else if (!holds(step, slots[step.slot], slots)) {
        return py::int_(&step - steps_.data());
      }
    }
    py::tuple values(wanted_.size());
    for (size_t i = 0; i < wanted_.size(); ++i) {
      PyTuple_SET_ITEM(values.ptr(), i, slots[wanted_[i]].inc_ref().ptr());
    }
    return values;
  }

  int visit_objects(visitproc visit, void* arg) const {
    for (const Check& step : steps_) Py_VISIT(step.key.ptr());
    return 0;
  }

 private:
  // What has been fetched. A later step may run code that drops every other reference to it.
  using Held = c10::SmallVector<py::object, 256>;

  [[gnu::always_inline]] py::handle fetch(const Check& step, PyObject* from, Held& held) const {
    PyObject* key = step.key.ptr();
    const auto borrowed = [&](PyObject* found) __attribute__((always_inline)) -> py::handle {
      if (!found) return missing_;
      if (!step.is_compared) held.push_back(py::reinterpret_borrow<py::object>(found));
      return found;
    };
    switch (step.action) {
      case Action::Object:
        return key;
      case Action::Item: {
        if (PyDict_Check(from)) return borrowed(entry_of(from, key, step.position));
        const Py_ssize_t index = PyLong_AsSsize_t(key);
        const bool is_there = (PyList_Check(from) || PyTuple_Check(from)) && index < Py_SIZE(from);
        return borrowed(is_there ? PySequence_Fast_GET_ITEM(from, index) : nullptr);
      }
      case Action::Attribute: {
        if (PyObject* field = field_of(from, step.field)) return borrowed(field);
        // The user's own __getattr__ is compiled, so it must not run here.
        PyObject* found = PyObject_GenericGetAttr(from, key);
        if (!found) PyErr_Clear();
        return found ? held.emplace_back(py::reinterpret_steal<py::object>(found)) : missing_;
      }
      case Action::Inherited:
        return borrowed(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(from), key));
      default: {
        PyObject* result = PyObject_CallOneArg(key, from);
        if (!result) throw py::error_already_set();
        return held.emplace_back(py::reinterpret_steal<py::object>(result));
      }
    }
  }

  [[gnu::always_inline]] bool holds(const Check& step, py::handle value,
                                    c10::ArrayRef<py::handle> slots) const {
    switch (step.action) {
      case Action::Is:
        return value.is(step.key);
      case Action::Equals:
        return are_alike(value, step.key);
      case Action::Type:
        return py::type::handle_of(value).is(step.key);
      case Action::Length:
        if (PyTuple_CheckExact(value.ptr()))
          return std::cmp_equal(Py_SIZE(value.ptr()), step.number);
        return py::len(value) == step.number;
      case Action::Keys:
        return has_keys(value, py::reinterpret_borrow<py::tuple>(step.key));
      case Action::Same:
      case Action::Other:
        return value.is(slots[step.number]) == (step.action == Action::Same);
      case Action::Integers:
        return holds_only_ints(value);
      case Action::Sizes: {
        const std::vector<Place>& places = places_[step.number];
        py::tuple numbers(places.size());
        for (size_t i = 0; i < places.size(); ++i) {
          const auto [slot, dim, is_stride] = places[i];
          const at::Tensor& tensor = THPVariable_Unpack(slots[slot].ptr());
          numbers[i] = py::int_(is_stride ? tensor.stride(dim) : tensor.size(dim));
        }
        const auto holds =
            py::reinterpret_steal<py::object>(PyObject_CallObject(step.key.ptr(), numbers.ptr()));
        if (!holds) throw py::error_already_set();
        return holds.cast<bool>();
      }
      case Action::Distinct: {
        c10::SmallVector<PyObject*, 64> objects;
        for (const Place& place : places_[step.number]) objects.push_back(slots[place.slot].ptr());
        std::ranges::sort(objects);
        return std::ranges::adjacent_find(objects) == objects.end();
      }
      default:
        return THPVariable_CheckExact(value.ptr()) &&
               tensors_[step.number].accepts(THPVariable_Unpack(value.ptr()));
    }
  }

  py::object missing_;
  int64_t modes_;
  size_t slots_ = 1;
  std::vector<Check> steps_;
  std::vector<TensorCheck> tensors_;
  std::vector<std::vector<Place>> places_;
  std::vector<size_t> wanted_;
};

}  // namespace

void bind_reader(py::module_& module) {
  // A module may hold a compiled function whose checks hold the module.
  const py::custom_type_setup collected([](PyHeapTypeObject* heap_type) {
    heap_type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    heap_type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
      Py_VISIT(Py_TYPE(self));
      if (!py::detail::is_holder_constructed(self)) return 0;
      return py::cast<const Reader&>(py::handle(self)).visit_objects(visit, arg);
    };
  });
  py::class_<Reader>(module, "Reader", collected)
      .def(py::init<const py::list&, const py::list&, py::object>())
      .def("slots_before", &Reader::slots_before)
      .def("read", &Reader::read);
}

}  // namespace anf::python
