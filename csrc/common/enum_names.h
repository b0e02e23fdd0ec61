// The strings by which op schemas select an enum value.
#pragma once

namespace focusops {

// One row of the name table that follows each enum. `parse_enum` in ops/arguments.h rejects any
// string that is not in the table, so kernels receive only listed values.
template <class Enum>
struct EnumName {
  const char* name;
  Enum value;
};

}  // namespace focusops
