cmake_minimum_required(VERSION 3.18...4.1)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "")
endif()
project(stateops LANGUAGES CXX)

# The library needs only jaxlib's FFI headers, and links to neither jaxlib nor Python.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib
  OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${jaxlib}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "${Python_EXECUTABLE} has no jaxlib. Install it, or set Python_EXECUTABLE.")
endif()
find_package(Threads REQUIRED)

add_library(stateops MODULE attention.cc ragged_copy.cc)
target_compile_features(stateops PRIVATE cxx_std_17)
target_include_directories(stateops SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(stateops PRIVATE Threads::Threads)
if(NOT MSVC)
  target_compile_options(stateops PRIVATE -Wall -Wextra)
endif()
# One file name on every system, for the loader.
set_target_properties(stateops PROPERTIES
  PREFIX lib SUFFIX .so CXX_VISIBILITY_PRESET hidden WINDOWS_EXPORT_ALL_SYMBOLS ON)
install(TARGETS stateops LIBRARY DESTINATION stateops/_native)
