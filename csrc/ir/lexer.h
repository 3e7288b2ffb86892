// Splits the IR's text into words.
#pragma once

#include "ir/graph.h"

namespace anf {

class Lexer {
 public:
  enum class Sort : uint8_t { End, Name, Literal, Symbol };

  struct Word {
    Sort sort = Sort::End;
    std::string_view text;
    Value value;  // Of a literal: a number, a string or a device.
    int line = 1;
  };

  explicit Lexer(std::string_view text);

  const Word& peek() const { return word_; }
  Word take();
  // Takes the next word if it is this name or symbol.
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string name();

  Origin origin() const;
  [[noreturn]] void fail(const std::string& expected) const;

 private:
  void advance();
  void skip_blanks();
  void read_string();
  void read_number();
  void read_device();

  std::string_view rest_;
  Word word_;
};

}  // namespace anf
