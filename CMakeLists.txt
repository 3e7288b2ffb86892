# scripts/build.py runs this, for setup.py and for the Makefile. The default target is the extension.
cmake_minimum_required(VERSION 4.0)
project(torch_anf CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of a file's time goes to torch's headers, and a unity build pays that once for many files.
option(CMAKE_UNITY_BUILD "Compile the files of each folder together" ON)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  unset(CMAKE_CXX_COMPILER_LAUNCHER CACHE)
endif()
# ccache stores nothing that was compiled with a precompiled header, and editors can't read one.
if(CMAKE_UNITY_BUILD AND NOT CMAKE_CXX_COMPILER_LAUNCHER MATCHES ccache)
  set(PRECOMPILE_HEADERS ON)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/torch.cmake)
include(cmake/objects.cmake)

anf_add_core(core)
anf_add_objects(bindings csrc/python LEVEL HOT)
anf_add_extension(extension "${PROJECT_SOURCE_DIR}/torch_anf" bindings ${core})
set_target_properties(extension PROPERTIES EXCLUDE_FROM_ALL OFF)

include(cmake/checks.cmake)
