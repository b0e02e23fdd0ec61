# Defines the object library `source_manifest`, which embeds the SHA-256 of each native source in a
# binary. tests/support/source_manifest.py reads it, so that the tests cannot run a stale build.
set(patterns cmake/*.cmake csrc/*.h csrc/*.cpp csrc/*.cu csrc/*.cuh)
if(FOCUSOPS_EMULATOR)
  list(APPEND patterns tests/emulator/*.h tests/emulator/*.cpp tests/emulator/*.txt)
endif()
file(GLOB_RECURSE native_sources RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS ${patterns})
list(APPEND native_sources CMakeLists.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${native_sources})

set(manifest_path ${PROJECT_BINARY_DIR}/source_manifest.cpp)
if(EXISTS ${manifest_path})
  file(READ ${manifest_path} previous_manifest)
endif()
foreach(source ${native_sources})
  set(source_path ${PROJECT_SOURCE_DIR}/${source})
  file(SHA256 ${source_path} digest)
  string(APPEND manifest_entries "${digest} ${source}\n")
  # Ninja compares timestamps, so it would not recompile a file that an older version replaced.
  string(FIND "${previous_manifest}" "${digest} ${source}\n" position)
  if(previous_manifest AND position EQUAL -1)
    file(TOUCH_NOCREATE ${source_path})
  endif()
endforeach()

file(CONFIGURE OUTPUT ${manifest_path} @ONLY CONTENT [[
extern "C" __attribute__((visibility("default"))) const char focusops_source_manifest[] =
    R"(focusops source manifest
@manifest_entries@)";
]])
add_library(source_manifest OBJECT ${manifest_path})
