# How the folders of csrc are compiled.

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

# An object library of the files in a folder and below it, BATCH of them to a translation unit.
function(anf_add_objects name folder)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "BATCH;EXCLUDE" OPTIONS)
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
  target_compile_options(${name} PRIVATE ${given_OPTIONS})
  target_link_libraries(${name} PUBLIC torch)
endfunction()

# Sets `core` to the object libraries of everything but the bindings. Any further arguments are
# options for a sanitizer, which then take the place of optimisation.
function(anf_add_core core)
  set(sanitizer ${ARGN})
  set(targets)
  foreach(folder IN ITEMS runtime lower autograd kernels pipeline ops ir opt transforms composite
                          lower/loop lower/rows kernels/ir transforms/taylor transforms/jvp
                          transforms/vmap)
    if(sanitizer)
      set(options -O0 ${sanitizer})
    elseif(folder MATCHES "transforms|composite|/")
      set(options -O1) # These are long, and little time is spent in them.
    else()
      set(options -O2)
    endif()
    string(MAKE_C_IDENTIFIER ${core}_${folder} target)
    anf_add_objects(${target} csrc/${folder}
                    EXCLUDE "csrc/${folder}/(cpu/isa|loop|rows|ir|taylor|jvp|vmap)/"
                    OPTIONS ${options})
    list(APPEND targets ${target})
  endforeach()

  foreach(isa IN LISTS INSTRUCTION_SETS)
    # No contraction: a recomputed value must have the bits that it had before. Arithmetic on the
    # bits of a float wraps in the lanes whose results are thrown away.
    set(options -fno-math-errno -ffp-contract=off -fwrapv ${${isa}_OPTIONS})
    list(APPEND options -DCPU_CAPABILITY=${isa} -DCPU_CAPABILITY_${isa})
    set(target core_${isa})
    if(NOT sanitizer)
      anf_add_objects(${target} csrc/kernels/cpu/isa OPTIONS -O3 ${options})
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
