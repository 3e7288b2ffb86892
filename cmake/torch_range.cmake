# Refuses a TORCH_VERSION outside the range that pyproject.toml gives.
file(READ "${CMAKE_CURRENT_LIST_DIR}/../pyproject.toml" metadata)
string(REGEX MATCH "torch>=([0-9.]+),<([0-9.]+)" range "${metadata}")
set(oldest "${CMAKE_MATCH_1}")
set(too_new "${CMAKE_MATCH_2}")
if(TORCH_VERSION VERSION_LESS oldest OR NOT TORCH_VERSION VERSION_LESS too_new)
  message(FATAL_ERROR " torch_anf needs ${range}, but this Python has torch ${TORCH_VERSION}.")
endif()
