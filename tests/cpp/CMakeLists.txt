find_package(GTest CONFIG QUIET)
if(NOT GTest_FOUND)
  set(INSTALL_GTEST OFF CACHE BOOL "")
  tidemill_fetch(googletest google/googletest v1.15.2)
endif()

# Found by name, so that no test can be left out of the build.
file(GLOB_RECURSE tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(tidemill_tests ${tests})
target_include_directories(tidemill_tests PRIVATE .)
target_compile_options(tidemill_tests PRIVATE -O1 -Wall -Wextra)
tidemill_precompile(tidemill_tests gtest/gtest.h)
target_link_libraries(tidemill_tests PRIVATE tidemill_internal GTest::gtest_main)
# They compile CUDA source, whose loops carry pragmas for nvcc.
set_source_files_properties(codec/device_codec_test.cpp codec/cuda/stream_encoder_test.cpp
                            PROPERTIES COMPILE_OPTIONS -Wno-unknown-pragmas)
add_test(NAME tidemill_tests COMMAND tidemill_tests)

if(TIDEMILL_SANITIZE MATCHES fuzzer)
  file(GLOB_RECURSE fuzzers CONFIGURE_DEPENDS *_fuzz.cpp)
  foreach(source ${fuzzers})
    cmake_path(GET source STEM name)
    add_executable(${name} ${source})
    target_include_directories(${name} PRIVATE .)
    target_link_libraries(${name} PRIVATE tidemill_internal)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  endforeach()
endif()
