# These need no Python, so they can be cross-compiled or built with a sanitizer.
cmake_minimum_required(VERSION 3.21)
project(check_kernels LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
add_subdirectory(../../worker/kernels kernels)
foreach(program check_kernels check_step_down)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE kernels)
endforeach()
