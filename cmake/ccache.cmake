# Compiles through ccache where it is installed. -DCMAKE_CXX_COMPILER_LAUNCHER= turns that off.
# A project that does not include this file can take it as CMAKE_PROJECT_INCLUDE.
find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND PROJECT_IS_TOP_LEVEL AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # ccache makes the paths under this folder relative, so that checkouts share their hits.
  cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH checkout)
  set(TIDEMILL_CCACHE_BASEDIR ${checkout} CACHE PATH "ccache's base_dir")
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${TIDEMILL_CCACHE_BASEDIR} ${CCACHE_PROGRAM})
endif()
