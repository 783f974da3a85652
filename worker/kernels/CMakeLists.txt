set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(PADDOCK_AVX512_MODEL "" CACHE PATH "For tests: a folder whose immintrin.h models AVX-512")

execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(kernels OBJECT
  arena.cpp dispatch.cpp matrix.cpp program.cpp sampler.cpp thread_pool.cpp isa/portable.cpp)
set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(kernels PUBLIC .)
target_link_libraries(kernels PUBLIC Threads::Threads)
# Left to itself, the compiler would fuse multiplies and adds differently in each tile shape.
target_compile_options(kernels PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  target_sources(kernels PRIVATE isa/avx2.cpp isa/avx512.cpp isa/avx512_bf16.cpp)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_bf16 ${avx512} -mavx512bf16)
  if(PADDOCK_AVX512_MODEL)
    set(avx512 -I${PADDOCK_AVX512_MODEL} -O1)
    set(avx512_bf16 ${avx512})
    target_compile_definitions(kernels PRIVATE PADDOCK_AVX512_MODEL)
  endif()
  foreach(isa avx2 avx512 avx512_bf16)
    set_source_files_properties(isa/${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}}")
  endforeach()
endif()

nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS bindings.cpp)
target_link_libraries(_kernels PRIVATE kernels)
install(TARGETS _kernels LIBRARY DESTINATION paddock/worker)
