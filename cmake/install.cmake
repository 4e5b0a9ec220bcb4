# `cmake --install` gives the static library, its public headers and `find_package(tidemill)`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tidemill)

install(TARGETS tidemill EXPORT tidemill COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tidemill TYPE INCLUDE COMPONENT cpp)
install(EXPORT tidemill NAMESPACE tidemill:: FILE tidemill-targets.cmake DESTINATION ${config_folder}
        COMPONENT cpp)

# A library that was fetched is not on the user's system, so it is installed beside ours.
set(TIDEMILL_BUNDLED_DIR ${CMAKE_INSTALL_LIBDIR}/tidemill)
function(tidemill_bundle target name)
  install(FILES $<TARGET_FILE:${target}> DESTINATION ${TIDEMILL_BUNDLED_DIR} RENAME ${name} COMPONENT cpp)
  set(TIDEMILL_BUNDLED ${TIDEMILL_BUNDLED} ${name} PARENT_SCOPE)
endfunction()
if(NOT hwy_FOUND)
  tidemill_bundle(hwy libhwy.a)
endif()
if(TARGET libzstd_static)
  tidemill_bundle(libzstd_static libzstd.a)
endif()

configure_package_config_file(cmake/tidemill-config.cmake.in tidemill-config.cmake
                              INSTALL_DESTINATION ${config_folder} PATH_VARS TIDEMILL_BUNDLED_DIR)
write_basic_package_version_file(tidemill-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tidemill-config.cmake ${PROJECT_BINARY_DIR}/tidemill-config-version.cmake
        DESTINATION ${config_folder} COMPONENT cpp)
