set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(PADDOCK_BUILT_SETS "" CACHE STRING "For tests: sets that are linked from another build")
option(PADDOCK_UNITY "For tests: compile the standard library's headers once" OFF)
find_package(Threads REQUIRED)

# Left to itself, the compiler would fuse multiplies and adds differently in each tile shape.
set(common_options -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra -Wno-psabi)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(.)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS probes/*.cpp runners/*.cpp runtime/*.cpp self_check/*.cpp
     weights/*.cpp)
add_library(kernels STATIC ${sources})
set_target_properties(kernels PROPERTIES UNITY_BUILD ${PADDOCK_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(kernels INTERFACE .)
target_link_libraries(kernels PUBLIC Threads::Threads)
target_compile_options(kernels PRIVATE ${common_options})

# Compiles isa/SOURCE.cpp with flags that no other file gets.
function(add_instruction_set name source)
  if(name IN_LIST PADDOCK_BUILT_SETS)
    return()
  endif()
  add_library(${name} OBJECT isa/${source}.cpp)
  target_compile_options(${name} PRIVATE ${common_options} ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set(avx2 -mavx2 -mfma -mf16c)
  # The warnings are false alarms inside GCC's own intrinsics.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> -Wno-uninitialized)
  set(avx2_vnni ${avx2} -mavxvnni)
  set(avx512_vnni ${avx512} -mavx512vnni)
  set(avx512_bf16 ${avx512} -mavx512bf16)
  set(amx ${avx512} -mamx-tile -mamx-bf16)
  foreach(isa avx2 avx512 avx2_vnni avx512_vnni avx512_bf16 amx)
    add_instruction_set(${isa} x86/${isa} ${${isa}})
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  # GCC's first scheduling pass hoists a whole group's loads, and the sums spill.
  set(tiles $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_instruction_set(neon arm/neon -march=armv8.2-a+dotprod ${tiles})
  foreach(bits 128 256 512)
    set(fixed -msve-vector-bits=${bits} ${tiles})
    add_instruction_set(sve${bits} arm/sve -march=armv8.2-a+sve ${fixed})
    add_instruction_set(sve_matrix${bits} arm/sve_matrix -march=armv8.2-a+sve+bf16+i8mm ${fixed})
  endforeach()
endif()

if(Python_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_package(nanobind CONFIG REQUIRED)
  # Symbols stay, so that profiles name the kernels.
  nanobind_add_module(_kernels NOSTRIP NB_SUPPRESS_WARNINGS bindings/module.cpp bindings/program.cpp)
  target_link_libraries(_kernels PRIVATE kernels)
  nanobind_add_stub(_kernels_stub MODULE _kernels OUTPUT _kernels.pyi
                    PYTHON_PATH $<TARGET_FILE_DIR:_kernels> DEPENDS _kernels)
  install(TARGETS _kernels LIBRARY DESTINATION paddock/worker)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_kernels.pyi DESTINATION paddock/worker)
endif()
