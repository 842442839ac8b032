# The tests need only libllama and its RPC backend, on tiny models. This builds them in a fraction of the default time.
set(LLAMA_BUILD_COMMON OFF)
set(GGML_RPC ON CACHE BOOL "" FORCE)
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
set(CMAKE_C_FLAGS_RELEASE "-O0 -DNDEBUG")
