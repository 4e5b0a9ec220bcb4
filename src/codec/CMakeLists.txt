target_sources(tidemill PRIVATE
  ans_decoder.cpp ans_encoder.cpp blob.cpp compress.cpp decoder.cpp device_blob.cpp device_codec.cpp
  difference_choice.cpp difference_decoder.cpp difference_encoder.cpp difference_model.cpp
  difference_scalar.cpp difference_simd.cpp plain_floor.cpp
  elements.cpp encoder.cpp envelope.cpp options.cpp scalar_kernels.cpp simd_kernels.cpp tiling.cpp
  batch/batch.cpp batch/checksums.cpp batch/cpu_backend.cpp batch/cuda_backend.cpp batch/nvcomp.cpp
  batch/self_check.cpp batch/timing.cpp)

# The kernels are not compiled here: `make ptx` generates their PTX, and the GPU's driver compiles that.
set(ptx ${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels.ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ptx})
file(READ ${ptx} ptx_text)
file(CONFIGURE OUTPUT kernels_ptx.cpp @ONLY CONTENT [[
namespace tidemill::codec {
extern const char kKernelsPtx[] = R"ptx(@ptx_text@)ptx";
}
]])
target_sources(tidemill PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/kernels_ptx.cpp)
