# Refuses a TORCH_VERSION that is not supported.
if(TORCH_VERSION VERSION_LESS 2.11 OR NOT TORCH_VERSION VERSION_LESS 2.15)
  message(FATAL_ERROR " torch_anf needs torch 2.11 to 2.14, but this Python has torch ${TORCH_VERSION}.")
endif()
