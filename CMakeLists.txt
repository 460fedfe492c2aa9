# Builds the CPU kernels: a plain shared library that jaxinfer/native/library.py loads with ctypes.
# Where they cannot be built, the package installs without them and says so when it runs.
cmake_minimum_required(VERSION 3.20)
project(jaxinfer LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No GCC or Clang was found: jaxinfer will have no native CPU kernels.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options(-Wall -ffp-contract=fast)

# Plainest first: of an inline function that several objects define, the linker keeps the first.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(instruction_sets avx2 avx512 avx512_vnni)
  set(avx2_flags -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_vnni_flags ${avx512_flags} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(instruction_sets neon neon_dotprod)
  set(neon_flags -march=armv8-a)
  set(neon_dotprod_flags -march=armv8.2-a+dotprod)
else()
  message(WARNING "jaxinfer has no native CPU kernels for ${CMAKE_SYSTEM_PROCESSOR}.")
  return()
endif()

set(src ${CMAKE_CURRENT_SOURCE_DIR}/jaxinfer/native/src)
add_library(drivers OBJECT ${src}/attention.cc ${src}/choosing.cc ${src}/dispatch.cc ${src}/matmul.cc
                           ${src}/recurrence.cc ${src}/thread_pool.cc)
target_compile_options(drivers PRIVATE -O3)
foreach(name IN LISTS instruction_sets)
  add_library(${name} OBJECT ${src}/simd/loops.cc)
  target_compile_definitions(${name} PRIVATE JAXINFER_ISA=${name})
  # GCC 12 takes the undefined vectors in its own AVX-512 header for a mistake.
  target_compile_options(${name} PRIVATE ${${name}_flags} -Wno-uninitialized)
endforeach()
find_package(Threads REQUIRED)
set(kernel_objects drivers ${instruction_sets} Threads::Threads)

# The kernels without XLA, as a program that the tests run under an emulator.
if(JAXINFER_REPLAY)
  add_executable(replay tests/native/replay.cc)
  target_include_directories(replay PRIVATE ${src})
  target_link_libraries(replay PRIVATE ${kernel_objects} -static)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(jaxinfer_kernels MODULE ${src}/exports.cc)
set_target_properties(jaxinfer_kernels PROPERTIES SUFFIX .so)
target_include_directories(jaxinfer_kernels SYSTEM PRIVATE ${jaxlib}/include)
target_link_libraries(jaxinfer_kernels PRIVATE ${kernel_objects})
install(TARGETS jaxinfer_kernels LIBRARY DESTINATION jaxinfer/native)
