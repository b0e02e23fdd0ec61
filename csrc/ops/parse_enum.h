// Converts the string arguments of op schemas to enum values.
#pragma once

#include <string>

#include "common/enum_names.h"
#include "common/errors.h"

namespace focusops::ops {

// Returns the value that `table` has for `name`, or throws an error that names `argument`.
template <class Enum, size_t kCount>
Enum parse_enum(const char* argument, const std::string& name,
                const EnumName<Enum> (&table)[kCount]) {
  for (const EnumName<Enum>& entry : table)
    if (name == entry.name) return entry.value;
  std::string choices;
  for (const EnumName<Enum>& entry : table)
    choices += (choices.empty() ? "" : ", ") + std::string(entry.name);
  throw_invalid_argument(argument, " must be one of ", choices, ", got '", name, "'");
}

}  // namespace focusops::ops
