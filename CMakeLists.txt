cmake_minimum_required(VERSION 3.21)
project(paddock LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
add_subdirectory(worker/kernels)

if(SKBUILD)
  file(GLOB_RECURSE protos CONFIGURE_DEPENDS proto/*.proto)
  set(stubs ${CMAKE_BINARY_DIR}/stubs)
  add_custom_command(
    OUTPUT ${stubs}/inference_pb2.py
    COMMAND Python::Interpreter ${CMAKE_SOURCE_DIR}/proto/generate_stubs.py ${stubs}
    DEPENDS ${protos} proto/generate_stubs.py pyproject.toml)
  add_custom_target(stubs ALL DEPENDS ${stubs}/inference_pb2.py)
  install(DIRECTORY ${stubs}/ DESTINATION paddock/proto)
endif()
