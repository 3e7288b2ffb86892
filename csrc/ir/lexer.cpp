#include "ir/lexer.h"

#include <c10/util/Exception.h>

#include <cctype>
#include <cerrno>
#include <charconv>
#include <clocale>
#include <cmath>
#include <cstdlib>
#ifdef __APPLE__
#include <xlocale.h>
#endif

namespace anf {
namespace {

// As std::from_chars, which Apple's standard library has only for ints.
std::from_chars_result read_real(std::string_view text, double& value) {
  static auto* const kPlainLocale = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string word(text.substr(0, text.find_first_not_of("0123456789+-.eEinfa")));
  char* end = nullptr;
  errno = 0;
  value = strtod_l(word.c_str(), &end, kPlainLocale);
  const bool is_lost = errno == ERANGE && (value == 0 || std::isinf(value));
  const bool fails = end == word.c_str() || is_lost;
  return {text.substr(end - word.c_str()).data(),  // NOLINT(*-stringview-data-usage)
          fails ? std::errc::invalid_argument : std::errc()};
}

bool is_name_character(char c) {
  const auto byte = static_cast<unsigned char>(c);
  return byte >= 128 || std::isalnum(byte) || c == '_' || c == '.';
}

// "::" belongs to a name, as in mylib::op. One colon starts a type.
size_t name_length(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    if (text.substr(length).starts_with("::")) {
      length += 2;
    } else if (is_name_character(text[length])) {
      ++length;
    } else {
      break;
    }
  }
  return length;
}

}  // namespace

Lexer::Lexer(std::string_view text) : rest_(text) {
  if (rest_.starts_with("\xEF\xBB\xBF")) rest_.remove_prefix(3);
  advance();
}

Lexer::Word Lexer::take() {
  Word word = word_;
  advance();
  return word;
}

bool Lexer::accept(std::string_view text) {
  if (word_.sort == Sort::Literal || word_.text != text) return false;
  advance();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) fail("'" + std::string(text) + "'");
}

std::string Lexer::name() {
  if (word_.sort != Sort::Name) fail("a name");
  return std::string(take().text);
}

Origin Lexer::origin() const { return {.file = Origin::intern("<ir>"), .line = word_.line}; }

void Lexer::fail(const std::string& expected) const {
  const std::string found = word_.text.empty() ? "the end" : "'" + std::string(word_.text) + "'";
  throw Error("expected " + expected + ", but found " + found, origin());
}

void Lexer::skip_blanks() {
  bool in_comment = false;
  for (; !rest_.empty(); rest_.remove_prefix(1)) {
    const char c = rest_[0];
    if (c == '\n') ++word_.line;
    in_comment = c == '#' || (in_comment && c != '\n');
    if (!in_comment && !std::isspace(static_cast<unsigned char>(c))) return;
  }
}

void Lexer::advance() {
  skip_blanks();
  word_.sort = Sort::Literal;
  word_.text = rest_.substr(0, name_length(rest_));
  if (rest_.empty()) {
    word_.sort = Sort::End;
  } else if (rest_[0] == '"') {
    read_string();
  } else if (rest_[0] == '@') {
    read_device();
  } else if ((rest_[0] == '-' && !rest_.starts_with("- ")) ||
             std::isdigit(static_cast<unsigned char>(rest_[0])) || word_.text == "inf" ||
             word_.text == "nan") {
    read_number();
  } else if (word_.text.empty()) {
    word_.sort = Sort::Symbol;
    word_.text = rest_.substr(0, 1);
  } else {
    word_.sort = Sort::Name;
  }
  rest_.remove_prefix(word_.text.size());
}

void Lexer::read_string() {
  std::string value;
  size_t end = 1;
  for (; end < rest_.size() && rest_[end] != '"'; ++end) {
    if (rest_[end] == '\\' && end + 1 < rest_.size()) ++end;
    value += rest_[end];
  }
  if (end == rest_.size()) throw Error("a string has no closing quote", origin());
  word_.text = rest_.substr(0, end + 1);
  word_.value = std::move(value);
}

void Lexer::read_number() {
  double real = 0;
  int64_t integer = 0;
  const char* start = rest_.data();
  const auto as_real = read_real(rest_, real);
  const auto as_integer = std::from_chars(start, start + rest_.size(), integer);
  const bool is_integer = as_integer.ptr == as_real.ptr;
  if ((is_integer ? as_integer.ec : as_real.ec) != std::errc()) {
    throw Error("a number is malformed or out of range", origin());
  }
  word_.text = rest_.substr(0, as_real.ptr - start);
  word_.value = is_integer ? Value(integer) : Value(real);
}

void Lexer::read_device() {
  size_t end = 1;
  while (end < rest_.size() && (is_name_character(rest_[end]) || rest_[end] == ':')) ++end;
  word_.text = rest_.substr(0, end);
  try {
    word_.value = Device(std::string(word_.text.substr(1)));
  } catch (const c10::Error&) {
    fail("a device");
  }
}

}  // namespace anf
