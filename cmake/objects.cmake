# How the folders of csrc are compiled.

add_compile_definitions(AT_PER_OPERATOR_HEADERS) # Or torch's headers declare every operator.
add_compile_options(-pipe -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC 12 raises these inside torch's headers, the standard library and its own intrinsics.
  add_compile_options(-Wno-stringop-overflow -Wno-maybe-uninitialized)
endif()

# Each file in csrc/kernels/cpu/isa is built once for each of these. The baseline comes first, since
# the linker keeps the first copy of an inline function, which must run on every machine.
set(INSTRUCTION_SETS DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  list(APPEND INSTRUCTION_SETS AVX2 AVX512)
endif()
set(AVX2_OPTIONS -mavx2 -mfma -mf16c)
set(AVX512_OPTIONS -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c -Wno-uninitialized)

# Files whose private names are common words, which the rest of their folder means otherwise.
set_source_files_properties(csrc/ops/elementwise.cpp csrc/ops/number.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Each folder is compiled at one of these levels. A folder leaves out those inside it that are
# listed too. Without NDEBUG, pybind11 and c10 check each change to a count of references.
# A step passes through these.
set(HOT_FOLDERS runtime lower autograd kernels pipeline ops)
set(HOT_OPTIONS -O2 -DNDEBUG)
# These run while a program is compiled.
set(WARM_FOLDERS ir opt transforms lower/loop lower/rows kernels/ir transforms/taylor)
set(WARM_OPTIONS -O1 -DNDEBUG)
# These are long lists of formulas, which do little but call the builder.
set(COLD_FOLDERS transforms/rules transforms/vmap transforms/jvp composite)
set(COLD_OPTIONS -Og -DNDEBUG)

# Each level has its own precompiled header, since a header suits only the options that made it.
set(COLD_HEADERS <algorithm> <chrono> <complex> <deque> <functional> <map> <mutex> <numeric>
                 <ranges> <set> <span> <unordered_set> <variant> <c10/core/Device.h>
                 <c10/core/ScalarType.h> <c10/util/flat_hash_map.h>)
set(WARM_HEADERS ${COLD_HEADERS})
set(HOT_HEADERS ${COLD_HEADERS} <ATen/core/Tensor.h> <ATen/core/ivalue.h>)
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
foreach(level IN ITEMS HOT WARM COLD)
  add_library(headers_${level} OBJECT EXCLUDE_FROM_ALL "${PROJECT_BINARY_DIR}/empty.cpp")
  target_precompile_headers(headers_${level} PRIVATE ${${level}_HEADERS})
  target_compile_options(headers_${level} PRIVATE ${${level}_OPTIONS})
  target_link_libraries(headers_${level} PRIVATE torch)
endforeach()

# An object library of the files in a folder and below it, BATCH of them to a translation unit. It
# is compiled at a LEVEL, or with OPTIONS of its own.
function(anf_add_objects name folder)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "BATCH;EXCLUDE;LEVEL" OPTIONS)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${folder}/*.cpp")
  if(given_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "${given_EXCLUDE}")
  endif()
  if(NOT given_BATCH)
    set(given_BATCH 0) # All of them.
  endif()
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD_BATCH_SIZE "${given_BATCH}")
  target_include_directories(${name} PUBLIC "${PROJECT_SOURCE_DIR}/csrc")
  target_compile_options(${name} PRIVATE ${given_OPTIONS} ${${given_LEVEL}_OPTIONS})
  target_link_libraries(${name} PUBLIC torch)
  if(given_LEVEL AND PRECOMPILE_HEADERS)
    target_precompile_headers(${name} REUSE_FROM headers_${given_LEVEL})
  endif()
endfunction()

# Sets `core` to the object libraries of everything but the bindings. Any further arguments are
# options for a sanitizer, which then take the place of optimisation.
function(anf_add_core core)
  set(sanitizer ${ARGN})
  set(targets)
  # The hot ones are linked first, since the linker keeps the first copy of an inline function.
  foreach(level IN ITEMS HOT WARM COLD)
    foreach(folder IN LISTS ${level}_FOLDERS)
      set(inside ${HOT_FOLDERS} ${WARM_FOLDERS} ${COLD_FOLDERS})
      list(FILTER inside INCLUDE REGEX "^${folder}/")
      list(APPEND inside kernels/cpu/isa)
      list(JOIN inside | inside)
      if(sanitizer)
        set(how OPTIONS -O0 ${sanitizer})
      else()
        set(how LEVEL ${level})
      endif()
      string(MAKE_C_IDENTIFIER ${core}_${folder} target)
      anf_add_objects(${target} csrc/${folder} EXCLUDE "csrc/(${inside})/" ${how})
      list(APPEND targets ${target})
    endforeach()
  endforeach()

  foreach(isa IN LISTS INSTRUCTION_SETS)
    # No contraction: a recomputed value must have the bits that it had before. Arithmetic on the
    # bits of a float wraps in the lanes whose results are thrown away.
    set(options -fno-math-errno -ffp-contract=off -fwrapv ${${isa}_OPTIONS})
    list(APPEND options -DCPU_CAPABILITY=${isa} -DCPU_CAPABILITY_${isa})
    set(target core_${isa})
    if(NOT sanitizer)
      # On x86-64 only processors from before AVX2 run the baseline.
      set(level -O3)
      if(isa STREQUAL DEFAULT AND AVX2 IN_LIST INSTRUCTION_SETS)
        set(level -O1)
      endif()
      anf_add_objects(${target} csrc/kernels/cpu/isa OPTIONS ${level} -DNDEBUG ${options})
    elseif(isa STREQUAL DEFAULT) # Sanitized runs choose this one. The others only have to link.
      set(target ${core}_${isa})
      anf_add_objects(${target} csrc/kernels/cpu/isa OPTIONS -O1 ${options} ${sanitizer})
    endif()
    list(APPEND targets ${target})
  endforeach()
  set(${core} ${targets} PARENT_SCOPE)
endfunction()

# The module _C, in the folder `package`, from the object libraries in the further arguments.
function(anf_add_extension name package)
  python_add_library(${name} MODULE WITH_SOABI EXCLUDE_FROM_ALL)
  target_link_libraries(${name} PRIVATE ${ARGN} torch_python)
  # Importing torch loads its libraries, wherever they are on that machine.
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY "${package}"
                                           SKIP_BUILD_RPATH ON LINKER_LANGUAGE CXX)
  # torch_anf/_built.py reads this before it loads the extension.
  file(WRITE "${PROJECT_BINARY_DIR}/built_against.txt" "${TORCH_VERSION}\n")
  add_custom_command(TARGET ${name} POST_BUILD VERBATIM
                     COMMAND "${CMAKE_COMMAND}" -E copy built_against.txt "${package}")
endfunction()
