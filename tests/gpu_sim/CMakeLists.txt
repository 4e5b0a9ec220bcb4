# The simulated GPU's libcuda.so.1. It is a project of its own, since nothing that tidemill ships may link it.
cmake_minimum_required(VERSION 3.25)
project(gpu_sim LANGUAGES CXX)

set(GPU_SIM_PTX ${PROJECT_SOURCE_DIR}/../../src/codec/cuda/kernels.ptx CACHE FILEPATH "The kernels to translate")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/python/cuda_headers.py
  OUTPUT_VARIABLE cuda_headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" cuda_headers "${cuda_headers}")

file(GLOB translator CONFIGURE_DEPENDS python/ptx_to_cpp/*.py)
set(kernels ${PROJECT_BINARY_DIR}/kernels.cpp)
add_custom_command(
  OUTPUT ${kernels}
  COMMAND ${Python_EXECUTABLE} -m ptx_to_cpp ${GPU_SIM_PTX} ${kernels}
  DEPENDS ${GPU_SIM_PTX} ${translator}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/python)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "-w;-fno-strict-aliasing;-mpopcnt")
set_source_files_properties(kernel/scheduler.cpp PROPERTIES COMPILE_OPTIONS -O2)
# Compiled as one file, they parse CUDA's and the standard library's headers once.
set(host_sources
  api/call.cpp api/controls.cpp api/driver.cpp api/runtime.cpp
  machine/contexts.cpp machine/machine.cpp machine/memory.cpp machine/modules.cpp machine/settings.cpp
  machine/streams.cpp machine/work.cpp)
set_source_files_properties(${host_sources} PROPERTIES UNITY_GROUP host)

add_library(cuda SHARED ${kernels} ${host_sources} kernel/fiber.cpp kernel/scheduler.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1 UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(cuda PRIVATE .)
target_include_directories(cuda SYSTEM PRIVATE ${cuda_headers})
# Switching fibers would break a shadow stack.
target_compile_options(cuda PRIVATE -O1 -Wall -Wextra -fcf-protection=none -fno-semantic-interposition)
target_link_options(cuda PRIVATE LINKER:-Bsymbolic-functions LINKER:--no-undefined)

add_library(nvcomp SHARED api/nvcomp.cpp)
set_target_properties(nvcomp PROPERTIES SOVERSION 6)
target_include_directories(nvcomp SYSTEM PRIVATE ${cuda_headers})
target_compile_options(nvcomp PRIVATE -Wall -Wextra)
target_link_libraries(nvcomp PRIVATE cuda zstd)
