// What a register or a list holds. It becomes an IValue only on its way to ATen or the caller.
#pragma once

#include <span>

#include "runtime/memory.h"
#include "runtime/values.h"

namespace anf::vm {

struct Columns;
struct Holder;

// The elements of a tensor on the CPU, in whichever form a register has them.
struct Elements {
  std::byte* data;
  DType dtype;
  c10::IntArrayRef sizes, strides;
};

class Register {
 public:
  enum class Tag : uint8_t {
    None,
    Zero,
    Bool,
    Int,
    Double,
    Borrowed,    // Stands for another register, which outlives it. Only kernels are given one.
    Block,       // A tensor's elements, somewhere in a Block.
    TensorView,  // The same, in the memory of a tensor. It lasts for one run, and no list holds it.
    Tensor,      // It has a layout once that has been checked, for the rest of the run.
    Holder,
    Tuple,
    Boxed,  // Any other IValue.
  };

  Register() = default;
  explicit Register(IValue value);
  explicit Register(at::Tensor tensor);
  explicit Register(c10::intrusive_ptr<Holder> holder);
  static Register zero() { return {Tag::Zero, {}}; }
  static Register boolean(bool value) { return {Tag::Bool, {.integer = value}}; }
  static Register integer(int64_t value) { return {Tag::Int, {.integer = value}}; }
  static Register real(double value) { return {Tag::Double, {.real = value}}; }
  // Uninitialised, in a block if the layout allows one.
  static Register empty(const Layout& layout) {
    return layout.fits_block ? in_block(layout, Block::make(layout.bytes, layout.varies))
                             : empty_tensor(layout);
  }
  static Register empty_tensor(const Layout& layout);
  static Register in_block(const Layout& layout, Block* block) {
    return {Tag::Block, {.block = block}, &layout, block->data()};
  }

  // The interpreter is too large for the compiler to inline these unasked.
  [[gnu::always_inline]] Register(const Register& other)
      : Register(other.tag_, other.payload_, other.layout_, other.data_) {
    if (tag_ == Tag::Block) {
      payload_.block->retain();
    } else if (tag_ > Tag::Block) {
      c10::raw::intrusive_ptr::incref(payload_.target);
    }
  }
  Register(Register&& other) noexcept
      : Register(other.tag_, other.payload_, other.layout_, other.data_) {
    other.forget();
  }
  [[gnu::always_inline]] Register& operator=(const Register& other) {
    return *this = Register(other);
  }
  [[gnu::always_inline]] Register& operator=(Register&& other) noexcept {
    const Register old(tag_, payload_, nullptr, nullptr);
    tag_ = other.tag_;
    layout_ = other.layout_;
    payload_ = other.payload_;
    data_ = other.data_;
    other.forget();
    return *this;
  }
  [[gnu::always_inline]] ~Register() { release(); }

  [[gnu::always_inline]] void clear() {
    release();
    forget();
  }
  [[gnu::always_inline]] void clear(SpareBlocks& spares) {
    if (tag_ != Tag::Block) return clear();
    if (payload_.block->drop()) spares.keep(payload_.block);
    forget();
  }
  // For a list of residuals, whose blocks and lists may have left the cache since they were
  // written.
  void prefetch() const {
    if (is(Tag::Block)) {
      __builtin_prefetch(payload_.block);
      __builtin_prefetch(data_);
    } else if (is(Tag::Holder)) {
      const auto* lines = reinterpret_cast<const Block*>(payload_.target);
      for (int i = -1; i < 4; ++i) __builtin_prefetch(lines + i);
    }
  }

  Tag tag() const { return tag_; }
  bool is(Tag tag) const { return tag_ == tag; }
  bool is_zero() const { return is(Tag::Zero); }
  bool is_tensor() const { return tag_ >= Tag::Block && tag_ <= Tag::Tensor; }
  bool is_true() const {
    return is(Tag::Bool) || is(Tag::Int) ? payload_.integer != 0 : is_nonzero();
  }
  int64_t to_int() const { return is(Tag::Int) || is(Tag::Bool) ? payload_.integer : bad_int(); }
  double to_double() const;  // Of any real number.
  Holder* holder() const;    // Or null.
  // Of a tuple.
  c10::ArrayRef<IValue> items() const;

  // A block's elements are copied into a tensor.
  IValue value() const& { return Register(*this).value(); }
  IValue value() &&;
  // Blocks that share memory become tensors that do.
  static Register tuple(std::span<Register> regs);

  // The rest is for tensors.
  c10::IntArrayRef sizes() const;
  const Layout* layout() const { return layout_; }
  std::byte* data() const { return data_; }  // If it has a layout.
  // Unless it is on a device, or doesn't mean what it holds.
  std::optional<Elements> elements() const;
  // Whether it is dense and nothing else can see it. If so, its memory is made ready for writing.
  bool prepare_to_write();

  // Gives it this layout, by a copy if it must.
  void conform(const Layout& layout);
  // Its own memory from `data` on. It must have a layout, or elements.
  Register view(const Layout& layout, std::byte* data) && {
    if (is(Tag::Tensor)) tag_ = Tag::TensorView;
    layout_ = &layout;
    data_ = data;
    return std::move(*this);
  }
  // Takes the memory of `dying` for a kernel to overwrite, unless something else can see it.
  bool take_over(Register& dying, const Layout& layout, bool needs_tensor);
  // Its one element as a number, or None if that is left to ATen.
  Register item() const;
  // A copy that spares a block's count of references, which is atomic.
  Register borrow() const {
    return is(Tag::Block) ? Register(Tag::Borrowed, {.lender = this}, layout_, data_) : *this;
  }
  void own() {
    if (is(Tag::Borrowed)) *this = *payload_.lender;
  }
  // Drops what may stop being true when the user's code runs.
  void forget_layout() {
    if (is(Tag::TensorView)) become_tensor();
    if (is(Tag::Tensor)) layout_ = nullptr;
  }

 private:
  union Payload {
    int64_t integer;
    double real;
    Block* block;
    c10::intrusive_ptr_target* target;
    const Register* lender;
  };
  class Borrowed;

  Register(Tag tag, Payload payload, const Layout* layout = nullptr, std::byte* data = nullptr)
      : tag_(tag), layout_(layout), payload_(payload), data_(data) {}

  void become_tensor();
  bool is_nonzero() const;
  [[noreturn]] int64_t bad_int() const;
  [[gnu::always_inline]] void release() noexcept {
    if (tag_ >= Tag::Block) release(tag_, payload_);
  }
  static void release(Tag tag, Payload payload) noexcept;
  void forget() {
    tag_ = Tag::None;
    layout_ = nullptr;
  }
  template <typename T, typename... Null>
  c10::intrusive_ptr<T, Null...> take();

  Tag tag_ = Tag::None;
  const Layout* layout_ = nullptr;
  Payload payload_{};
  std::byte* data_ = nullptr;
};

// A list, a closure or an env. A chain of these may be as long as a loop was,
// so freeing one frees the rest in a loop, rather than by recursion.
struct Holder : torch::CustomClassHolder {
  using Values =
      c10::SmallVector<Register, 8>;  // Each call of a recursion has a short list of residuals.

  ~Holder() override;

  // A recursion makes one for each call, which is too many for the allocator's quick paths.
  static void* operator new(size_t bytes) {
    return Block::make(static_cast<int64_t>(bytes))->data();
  }
  static void operator delete(void* memory) { (static_cast<Block*>(memory) - 1)->free(); }

  // These fill in `values` first, if the list is in columns.
  std::span<const Register> entries() {
    if (columns) list_columns();
    return {values.data(), values.size()};
  }
  Values& entries_to_change() {
    if (columns) list_columns();
    columns = nullptr;
    return values;
  }

  std::shared_ptr<const Columns> columns;
  Values values;

 private:
  void list_columns();
};

inline Holder* Register::holder() const {
  return is(Tag::Holder) ? static_cast<Holder*>(payload_.target) : nullptr;
}

// None, for the empty list.
inline std::span<const Register> entries_of(const Register& list) {
  return list.holder() ? list.holder()->entries() : std::span<const Register>();
}

int64_t length_of(const Register& list);

}  // namespace anf::vm
