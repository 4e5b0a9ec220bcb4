# Each library is the system's copy where there is one, and otherwise a pinned release.
# Sets TIDEMILL_DEPENDENCIES to the targets that the core links.
include(FetchContent)
find_package(Threads REQUIRED)

function(tidemill_fetch name repository tag)
  FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                       GIT_SHALLOW ON SYSTEM ${ARGN})
  FetchContent_MakeAvailable(${name})
  set(${name}_SOURCE_DIR ${${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

find_package(hwy 1.0.3 CONFIG QUIET)
if(NOT hwy_FOUND)
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  tidemill_fetch(highway google/highway 1.0.3)
  add_library(hwy::hwy ALIAS hwy)
endif()

find_path(ZSTD_INCLUDE_DIR zstd.h)
find_library(ZSTD_LIBRARY zstd)
if(NOT ZSTD_INCLUDE_DIR OR NOT ZSTD_LIBRARY)
  foreach(part PROGRAMS SHARED TESTS)
    set(ZSTD_BUILD_${part} OFF CACHE BOOL "")
  endforeach()
  tidemill_fetch(zstd facebook/zstd v1.5.7 SOURCE_SUBDIR build/cmake)
  set(ZSTD_INCLUDE_DIR ${zstd_SOURCE_DIR}/lib)
  set(ZSTD_LIBRARY libzstd_static)
endif()

# The rest are used as headers alone. SOURCE_SUBDIR names no folder, which keeps their own builds out.
macro(tidemill_headers name header repository tag folder)
  find_path(${name}_INCLUDE_DIR ${header})
  if(NOT ${name}_INCLUDE_DIR)
    tidemill_fetch(${name} ${repository} ${tag} SOURCE_SUBDIR headers-only)
    set(${name}_INCLUDE_DIR ${${name}_SOURCE_DIR}/${folder})
  endif()
endmacro()
tidemill_headers(xxhash xxhash.h Cyan4973/xxHash v0.8.3 .)
tidemill_headers(fmt fmt/format.h fmtlib/fmt 9.1.0 include)
tidemill_headers(json nlohmann/json.hpp nlohmann/json v3.11.3 single_include)

add_library(tidemill_headers INTERFACE)
target_include_directories(tidemill_headers SYSTEM INTERFACE
  ${ZSTD_INCLUDE_DIR} ${xxhash_INCLUDE_DIR} ${fmt_INCLUDE_DIR} ${json_INCLUDE_DIR})
target_compile_definitions(tidemill_headers INTERFACE FMT_HEADER_ONLY XXH_INLINE_ALL)

set(TIDEMILL_DEPENDENCIES
  tidemill_headers hwy::hwy ${ZSTD_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
