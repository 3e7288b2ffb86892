# The target `torch`, for the release that this Python has. Torch's own CMake package is not used,
# since with a CUDA wheel it demands a CUDA toolkit.
set(question [[
import torch
from torch.utils.cpp_extension import include_paths, library_paths

# All the builds of a release, such as +cpu, have one C++ interface.
print(torch.__version__.partition("+")[0], torch.version.__file__, sep="\n")
print(";".join(include_paths()), ";".join(library_paths()), sep="\n")
]])
# pip hides the user's packages from a build by environment variables, which -E ignores.
foreach(flag IN ITEMS "" -E)
  execute_process(COMMAND "${Python_EXECUTABLE}" ${flag} -W ignore -c "${question}"
                  OUTPUT_VARIABLE facts ERROR_VARIABLE problem RESULT_VARIABLE failed)
  if(NOT failed)
    break()
  endif()
endforeach()
if(failed OR NOT facts MATCHES "([^\n]*)\n([^\n]*)\n([^\n]*)\n([^\n]*)\n$")
  message(FATAL_ERROR " torch_anf builds against the torch that you have: install torch first, and"
                      " pass --no-build-isolation if the installer hides it.\n${problem}")
endif()
set(TORCH_VERSION "${CMAKE_MATCH_1}")
set(TORCH_VERSION_FILE "${CMAKE_MATCH_2}")
set(TORCH_INCLUDES "${CMAKE_MATCH_3}")
set(TORCH_LIBRARIES "${CMAKE_MATCH_4}")
include("${CMAKE_CURRENT_LIST_DIR}/torch_range.cmake")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_VERSION_FILE}")

add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE ${TORCH_INCLUDES} ${Python_INCLUDE_DIRS})
target_link_directories(torch INTERFACE ${TORCH_LIBRARIES})
target_link_libraries(torch INTERFACE torch_cpu c10)

# Without OpenMP, at::parallel_for runs on one thread.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_FOUND)
  # Not the imported target, whose library CMake would see clash with the copy beside torch's.
  separate_arguments(openmp NATIVE_COMMAND "${OpenMP_CXX_FLAGS}")
  target_compile_options(torch INTERFACE ${openmp})
  target_include_directories(torch SYSTEM INTERFACE ${OpenMP_CXX_INCLUDE_DIRS})
  if(CMAKE_CXX_COMPILER_ID STREQUAL AppleClang) # Its driver links no OpenMP library by itself.
    target_link_libraries(torch INTERFACE omp)
  else()
    target_link_options(torch INTERFACE ${openmp})
  endif()
else()
  target_compile_options(torch INTERFACE -fopenmp-simd) # This needs no library.
  message(WARNING "This compiler has no OpenMP, so torch_anf's kernels will use one thread")
endif()
