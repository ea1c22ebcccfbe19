cmake_minimum_required(VERSION 3.18)
project(run_package CXX)

# The folder of libtorch, or of the torch that pip installed: it has include/ and lib/.
set(TORCH_ROOT "" CACHE PATH "The folder of libtorch")

# Not find_package(Torch), which wants the CUDA toolkit whenever torch is a CUDA build.
find_library(TORCH_CPU torch_cpu PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_C10 c10 PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_ALL torch PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)

add_executable(run_package main.cpp)
target_compile_features(run_package PRIVATE cxx_std_20)
target_include_directories(run_package SYSTEM PRIVATE "${TORCH_ROOT}/include")
# A package's own code needs libtorch, which also registers each device's runner, so the linker
# must keep it although this program calls nothing in it.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(run_package PRIVATE "LINKER:--no-as-needed")
endif()
target_link_libraries(run_package PRIVATE "${TORCH_ALL}" "${TORCH_CPU}" "${TORCH_C10}")
