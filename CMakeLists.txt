cmake_minimum_required(VERSION 3.25)
project(tidemill VERSION 0.1.0 LANGUAGES C CXX)

option(TIDEMILL_PYTHON "Build the Python extension" OFF)
option(TIDEMILL_TESTS "Build the C++ tests" OFF)
set(TIDEMILL_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(TIDEMILL_SANITIZE)
  add_compile_options(-fsanitize=${TIDEMILL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TIDEMILL_SANITIZE})
endif()

include(cmake/ccache.cmake)
include(cmake/dependencies.cmake)
include(cmake/precompiled.cmake)

# Checks the annotations of src/base/mutex.h. It comes after the dependencies, whose locks are their own affair.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Werror=thread-safety>")

add_library(tidemill STATIC)
add_library(tidemill::tidemill ALIAS tidemill)
target_compile_features(tidemill PUBLIC cxx_std_20)
target_compile_options(tidemill PRIVATE -Wall -Wextra)
tidemill_precompile(tidemill)
target_include_directories(tidemill PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
# An installed copy finds these anew, in cmake/tidemill-config.cmake.in.
target_link_libraries(tidemill PRIVATE "$<BUILD_INTERFACE:${TIDEMILL_DEPENDENCIES}>")

# For the bindings, tests and benchmarks, which also see the private headers.
add_library(tidemill_internal INTERFACE)
target_include_directories(tidemill_internal INTERFACE src)
target_link_libraries(tidemill_internal INTERFACE tidemill ${TIDEMILL_DEPENDENCIES})

foreach(layer base device codec store snapshot rewrite mirror archive offload engine)
  add_subdirectory(src/${layer})
endforeach()

include(cmake/install.cmake)

if(TIDEMILL_PYTHON)
  add_subdirectory(bindings)
endif()
if(TIDEMILL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
