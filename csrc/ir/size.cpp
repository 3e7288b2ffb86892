#include "ir/size.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>

namespace anf {

// A factor that polynomial arithmetic can't take apart.
struct Atom {
  enum class Kind : uint8_t { Symbol, Quotient, Minimum, Maximum };

  Kind kind;
  Symbol symbol;
  Size left, right;
  std::optional<int64_t> least;
  std::string text;
};

using Factors = std::vector<const Atom*>;

// By text, so that what is printed doesn't depend on what was interned first.
static bool comes_before(const Atom* a, const Atom* b) {
  return std::tie(a->text, a) < std::tie(b->text, b);
}

struct FactorOrder {
  bool operator()(const Factors& a, const Factors& b) const {
    return std::ranges::lexicographical_compare(a, b, comes_before);
  }
};

namespace {

constexpr size_t kMostTerms = 32, kMostFactors = 8, kLongestText = 400;

int64_t floor_quotient(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

// One copy of each value, which lasts as long as the process. The tables grow with compilations.
template <typename T, typename Key, typename Make>
const T* interned(const Key& key, Make make) {
  static std::mutex mutex;
  static auto& table = *new std::map<Key, T>();
  const std::scoped_lock lock(mutex);
  const auto found = table.find(key);
  return &(found != table.end() ? found : table.emplace(key, make()).first)->second;
}

}  // namespace

struct Size::Terms {
  using List = std::vector<std::pair<Factors, int64_t>>;
  List list;  // Each product of atoms, with its coefficient.
};

// A size opened up for arithmetic. The constant is the coefficient of no factors.
class Polynomial {
 public:
  Polynomial() = default;
  explicit Polynomial(const Size& size) : is_valid_(!size.is_unknown()) {
    add({}, size.constant_);
    if (size.terms_) terms.insert(size.terms_->list.begin(), size.terms_->list.end());
  }
  explicit Polynomial(const Atom* atom) { add({atom}, 1); }

  void add(const Factors& factors, int64_t coefficient) {
    int64_t& sum = terms[factors];
    is_valid_ &= !__builtin_add_overflow(sum, coefficient, &sum) && factors.size() <= kMostFactors;
    if (sum == 0) terms.erase(factors);
  }

  Polynomial& operator+=(const Polynomial& other) {
    is_valid_ &= other.is_valid_;
    for (const auto& [factors, coefficient] : other.terms) add(factors, coefficient);
    return *this;
  }

  Polynomial operator*(const Polynomial& other) const {
    Polynomial product;
    product.is_valid_ = is_valid_ && other.is_valid_;
    for (const auto& [mine, a] : terms) {
      for (const auto& [theirs, b] : other.terms) {
        Factors both;
        std::ranges::merge(mine, theirs, std::back_inserter(both), comes_before);
        int64_t coefficient = 0;
        product.is_valid_ &= !__builtin_mul_overflow(a, b, &coefficient);
        product.add(both, coefficient);
      }
    }
    return product;
  }

  // Each atom is its least value plus something that isn't negative. If no term then has a negative
  // coefficient, the constant is a lower bound.
  std::optional<int64_t> least() const {
    Polynomial shifted;
    for (const auto& [factors, coefficient] : terms) {
      Polynomial term{Size(coefficient)};
      for (const Atom* atom : factors) {
        if (!atom->least) return std::nullopt;
        term = term * (Polynomial(atom) += Polynomial(Size(*atom->least)));
      }
      shifted += term;
    }
    const auto is_negative = [](const auto& term) {
      return !term.first.empty() && term.second < 0;
    };
    if (!is_valid_ || !shifted.is_valid_ || std::ranges::any_of(shifted.terms, is_negative)) {
      return std::nullopt;
    }
    return shifted.terms[{}];
  }

  Size size() const {
    if (!is_valid_ || terms.size() > kMostTerms) return kUnknown;
    const bool has_constant = terms.contains({});  // It comes first.
    Size result(has_constant ? terms.begin()->second : 0);
    const Size::Terms::List list(std::next(terms.begin(), has_constant ? 1 : 0), terms.end());
    if (!list.empty())
      result.terms_ = interned<Size::Terms>(list, [&] { return Size::Terms{list}; });
    return result;
  }

  static Size combine(Atom::Kind kind, const Size& a, const Size& b, std::optional<int64_t> least) {
    const char* name = kind == Atom::Kind::Quotient  ? "div("
                       : kind == Atom::Kind::Minimum ? "min("
                                                     : "max(";
    const std::string text = name + a.str() + ", " + b.str() + ")";
    if (a.is_unknown() || b.is_unknown() || text.size() > kLongestText) return kUnknown;
    const auto key = std::tuple(kind, a.constant_, a.terms_, b.constant_, b.terms_);
    return Polynomial(interned<Atom>(key, [&] { return Atom{kind, {}, a, b, least, text}; }))
        .size();
  }

  // The value of a size, given the value of each symbol.
  template <typename Read>
  static int64_t compute(const Size& size, const Read& read) {
    int64_t sum = size.constant_;
    if (!size.terms_) return sum;
    bool overflows = false;
    for (const auto& [factors, coefficient] : size.terms_->list) {
      int64_t term = coefficient;
      for (const Atom* atom : factors) {
        overflows |= __builtin_mul_overflow(term, compute(*atom, read), &term);
      }
      overflows |= __builtin_add_overflow(sum, term, &sum);
    }
    if (overflows) throw std::overflow_error("an int outgrew 64 bits");
    return sum;
  }

  std::map<Factors, int64_t, FactorOrder> terms;

 private:
  template <typename Read>
  static int64_t compute(const Atom& atom, const Read& read) {
    if (atom.kind == Atom::Kind::Symbol) return read(atom.symbol);
    const int64_t a = compute(atom.left, read);
    const int64_t b = compute(atom.right, read);
    if (atom.kind == Atom::Kind::Quotient) return floor_quotient(a, b);
    return atom.kind == Atom::Kind::Minimum ? std::min(a, b) : std::max(a, b);
  }

  bool is_valid_ = true;
};

Size::Size(const Symbol& symbol) {
  const Atom* atom = interned<Atom>(symbol, [&] {
    std::optional<int64_t> least;
    if (symbol.range != Symbol::Range::AnyInt) {
      least = symbol.range == Symbol::Range::AtLeastTwo ? 2 : 0;
    }
    const char letter = "sui"[static_cast<int>(symbol.range)];
    return Atom{Atom::Kind::Symbol, symbol, {}, {}, least, letter + std::to_string(symbol.number)};
  });
  *this = Polynomial(atom).size();
}

std::optional<int64_t> Size::constant() const {
  return terms_ || is_unknown() ? std::nullopt : std::optional(constant_);
}

const Symbol* Size::symbol() const {
  if (!terms_ || constant_ != 0 || terms_->list.size() != 1) return nullptr;
  const auto& [factors, coefficient] = terms_->list[0];
  const bool is_bare =
      coefficient == 1 && factors.size() == 1 && factors[0]->kind == Atom::Kind::Symbol;
  return is_bare ? &factors[0]->symbol : nullptr;
}

int64_t Size::evaluate(SymbolValues values) const {
  return Polynomial::compute(*this, [&](const Symbol& symbol) {
    const auto number = static_cast<size_t>(symbol.number);
    if (number >= values.size() || values[number] == kUnbound) {
      throw std::logic_error("the size " + str() + " is read before its symbols are bound");
    }
    return values[number];
  });
}

int64_t Size::hint() const {
  if (is_unknown()) return Symbol::kUsualValue;
  return Polynomial::compute(*this, [](const Symbol& x) { return std::max<int64_t>(x.hint, 2); });
}

bool Size::is_at_least(const Size& other) const {
  if (is_unknown() || other.is_unknown()) return false;
  if (terms_ == other.terms_) return constant_ >= other.constant_;
  return Polynomial(*this - other).least().value_or(-1) >= 0;
}

void Size::list_symbols(std::vector<Symbol>& symbols) const {
  if (!terms_) return;
  for (const auto& [factors, coefficient] : terms_->list) {
    for (const Atom* atom : factors) {
      atom->left.list_symbols(symbols);
      atom->right.list_symbols(symbols);
      if (atom->kind == Atom::Kind::Symbol && std::ranges::count(symbols, atom->symbol) == 0) {
        symbols.push_back(atom->symbol);
      }
    }
  }
}

size_t Size::hash() const { return constant_ + 31 * std::hash<const Terms*>()(terms_); }

std::string Size::str() const {
  if (!terms_) return is_unknown() ? "?" : std::to_string(constant_);
  std::string text;
  const auto add = [&](int64_t coefficient, const Factors& factors) {
    std::string term = std::to_string(coefficient);
    if (!text.empty()) text += coefficient < 0 ? " - " : " + ";
    if (!text.empty() && coefficient < 0) term.erase(0, 1);
    if (term == "1" && !factors.empty()) term.clear();
    for (const Atom* atom : factors) term += (term.empty() ? "" : "*") + atom->text;
    text += term;
  };
  for (const auto& [factors, coefficient] : terms_->list) add(coefficient, factors);
  if (constant_ != 0) add(constant_, {});
  return text;
}

Size operator+(const Size& a, const Size& b) {
  if (const auto x = a.constant(), y = b.constant(); x && y) {
    int64_t sum = 0;
    return __builtin_add_overflow(*x, *y, &sum) ? kUnknown : sum;
  }
  return (Polynomial(a) += Polynomial(b)).size();
}

Size operator-(const Size& a, const Size& b) { return a + b * -1; }

Size operator*(const Size& a, const Size& b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  if (const auto x = a.constant(), y = b.constant(); x && y) {
    int64_t product = 0;
    return __builtin_mul_overflow(*x, *y, &product) ? kUnknown : product;
  }
  return (Polynomial(a) * Polynomial(b)).size();
}

Size minimum(const Size& a, const Size& b) {
  if (a.is_at_least(b)) return b;
  if (b.is_at_least(a)) return a;
  if (a.str() < b.str()) return minimum(b, a);
  // An empty optional is the lesser, and here stands for no bound.
  const auto least = std::min(Polynomial(a).least(), Polynomial(b).least());
  return Polynomial::combine(Atom::Kind::Minimum, a, b, least);
}

Size maximum(const Size& a, const Size& b) {
  if (a.is_at_least(b)) return a;
  if (b.is_at_least(a)) return b;
  if (a.str() < b.str()) return maximum(b, a);
  const auto least = std::max(Polynomial(a).least(), Polynomial(b).least());
  return Polynomial::combine(Atom::Kind::Maximum, a, b, least);
}

Size floor_divide(const Size& a, const Size& b) {
  if (a.is_unknown() || !b.is_at_least(1)) return kUnknown;
  const std::optional<int64_t> by = b.constant();
  if (const auto whole = by ? divide_exactly(a - Polynomial(a).terms[{}], b) : std::nullopt) {
    return *whole + floor_quotient(Polynomial(a).terms[{}], *by);
  }
  if (const auto exact = divide_exactly(a, b)) return *exact;
  std::optional<int64_t> least = Polynomial(a).least();
  if (least) least = by ? floor_quotient(*least, *by) : std::min<int64_t>(*least, 0);
  return Polynomial::combine(Atom::Kind::Quotient, a, b, least);
}

// Divides by the divisor's term of highest degree, and takes the product away, as on paper.
std::optional<Size> divide_exactly(const Size& a, const Size& b) {
  if (a.is_unknown() || b.is_unknown() || b == 0) return std::nullopt;
  if (const auto x = a.constant(), y = b.constant(); x && y) {
    return *x % *y == 0 ? std::optional<Size>(*x / *y) : std::nullopt;
  }
  const auto leading = [](const Size& size) {
    const Polynomial whole(size);
    return *std::ranges::max_element(whole.terms, {}, [](auto& term) { return term.first.size(); });
  };
  const auto [factors, coefficient] = leading(b);
  Size quotient = 0;
  Size rest = a;
  for (size_t turn = 0; rest != 0; ++turn) {
    if (rest.is_unknown() || turn > kMostTerms) return std::nullopt;
    const auto [more, multiple] = leading(rest);
    if (multiple == INT64_MIN || multiple % coefficient != 0 ||
        !std::ranges::includes(more, factors, comes_before)) {
      return std::nullopt;
    }
    Factors left;
    std::ranges::set_difference(more, factors, std::back_inserter(left), comes_before);
    Polynomial term;
    term.add(left, multiple / coefficient);
    quotient = quotient + term.size();
    rest = rest - term.size() * b;
  }
  return quotient;
}

Size product_of(std::span<const Size> sizes) {
  Size product = 1;
  for (const Size& size : sizes) product = product * size;
  return product;
}

Ints evaluate(std::span<const Size> sizes, SymbolValues values) {
  Ints numbers;
  numbers.reserve(sizes.size());
  for (const Size& size : sizes) numbers.push_back(size.at(values));
  return numbers;
}

}  // namespace anf
