# The C++ tests and benchmarks, and the builds with sanitizers. None is built unless it is named.

# In a conda environment, torch's folder has only links to its libraries. What those need lies
# beside the real files.
find_library(TORCH_CPU torch_cpu PATHS ${TORCH_LIBRARIES} NO_DEFAULT_PATH NO_CACHE REQUIRED)
file(REAL_PATH "${TORCH_CPU}" real_torch_cpu)
cmake_path(GET real_torch_cpu PARENT_PATH real_torch_folder)
# at::vec calls Sleef, which a wheel has inside torch_cpu.
find_library(SLEEF sleef PATHS "${real_torch_folder}" NO_DEFAULT_PATH NO_CACHE)

function(anf_add_program name)
  add_executable(${name} EXCLUDE_FROM_ALL)
  target_link_libraries(${name} PRIVATE ${ARGN} $<$<BOOL:${SLEEF}>:${SLEEF}>)
  target_link_directories(${name} BEFORE PRIVATE "${real_torch_folder}")
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()

anf_add_objects(benchmark_objects benchmarks/cpp OPTIONS -O2)
anf_add_program(anf_benchmarks benchmark_objects ${core})

# The checks of pointers, which ASan largely repeats, would double the time of the build.
set(address -fsanitize=address,undefined -fno-sanitize-recover=all
            -fno-sanitize=vptr,null,alignment,pointer-overflow,object-size,nonnull-attribute)

anf_add_core(thread_core -fsanitize=thread)
anf_add_objects(thread_bindings csrc/python OPTIONS -O0 -fsanitize=thread)
anf_add_extension(thread_extension "${PROJECT_BINARY_DIR}/thread/torch_anf" thread_bindings
                  ${thread_core})
target_link_options(thread_extension PRIVATE -fsanitize=thread)

if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  set(fuzzer ${address} -fsanitize=fuzzer)
  anf_add_objects(fuzz_ir csrc/ir OPTIONS -O1 ${fuzzer})
  anf_add_objects(fuzz_ops csrc/ops OPTIONS -O1 ${fuzzer})
  anf_add_objects(fuzz_main tests/libfuzzer OPTIONS -O1 ${fuzzer})
  anf_add_program(fuzz_parser fuzz_main fuzz_ir fuzz_ops)
  target_link_options(fuzz_parser PRIVATE ${fuzzer})
else()
  list(APPEND address --param=asan-instrumentation-with-call-threshold=0) # It compiles faster.
endif()

# scripts/get_googletest.sh puts the sources there.
set(googletest "${PROJECT_SOURCE_DIR}/build/googletest/googletest")
file(GLOB googletest_main CONFIGURE_DEPENDS "${googletest}/src/gtest_main.cc")
if(NOT googletest_main)
  return()
endif()
add_library(googletest OBJECT EXCLUDE_FROM_ALL "${googletest}/src/gtest-all.cc" ${googletest_main})
target_include_directories(googletest SYSTEM PUBLIC "${googletest}/include" PRIVATE "${googletest}")

anf_add_objects(test_objects tests/cpp BATCH 12 OPTIONS -O0)
target_link_libraries(test_objects PUBLIC googletest)
# It declares CUDA's own names, which clash with ours.
set_source_files_properties(tests/cpp/mock_cuda.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
anf_add_program(anf_tests test_objects googletest ${core})

anf_add_core(address_core ${address})
anf_add_program(anf_tests_address test_objects googletest ${address_core})
target_link_options(anf_tests_address PRIVATE ${address})
