// Writes the trips of one loop, outermost or inner: how its carries pass from each to the next, and
// how its lists are read and grown.
#pragma once

#include "lower/loop/fields.h"
#include "lower/loop/values.h"

namespace anf::vm::loop {

// Whether a parameter of a loop's body is a carry that its trips change.
bool changes(Graph* body, size_t parameter);
// As such a number or tensor is kept between trips.
Type carried_type(Graph* body, size_t carry);

// What one parameter is when a trip starts. Carries lie in cells, which become registers.
struct Slot {
  // With new cells, which the caller fills.
  static Slot for_carry(Frame& frame, const Type& type);
  // Where a carry is now.
  Place place() const;

  Item given;  // If no trip changes it.
  Type type;
  std::optional<ir::Value> cell;  // Of a number, of a small tensor, or of a larger one's address.
  std::optional<ir::Value> present;
  std::optional<ir::Value> spare;  // Of the address for a larger tensor's next value.
  bool uses_spare = true;
  // Of a list that gains records. `cell` counts all that its columns have.
  const Fields* grown = nullptr;
  bool grows_on_every_trip = true;  // And by one record.
  ir::Value first;                  // The record that the list starts at.
};

// Runs trips while the first carry is true. `before_trip` gives whether another may follow this.
void emit_trips(Frame& frame, const Manager& manager, Graph* body, std::vector<Slot>& slots,
                const std::function<ir::Value()>& before_trip);

}  // namespace anf::vm::loop
