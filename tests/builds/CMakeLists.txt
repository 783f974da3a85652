# These need no Python, so they can be cross-compiled or built with a sanitizer.
cmake_minimum_required(VERSION 3.21)
project(check_kernels LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
if(BUILT_KERNELS AND NOT PADDOCK_BUILT_SETS)
  add_library(kernels STATIC IMPORTED)
  set_target_properties(kernels PROPERTIES IMPORTED_LOCATION ${BUILT_KERNELS})
  target_include_directories(kernels INTERFACE ../../worker/kernels)
else()
  set(PADDOCK_UNITY ON)
  add_subdirectory(../../worker/kernels kernels)
endif()
# The linker takes from the second only what the first lacks.
link_libraries(kernels ${BUILT_KERNELS})
add_executable(check_kernels check_kernels/main.cpp check_kernels/linear.cpp
               check_kernels/attention.cpp check_kernels/latent.cpp
               check_kernels/row_operations.cpp check_kernels/teams.cpp)
set_target_properties(check_kernels PROPERTIES UNITY_BUILD ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_executable(check_step_down check_step_down.cpp)
endif()
