# Builds the CPU kernel. If this fails, pyproject.toml makes a pure-Python wheel instead.
cmake_minimum_required(VERSION 3.20)
project(divax LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(SOURCE src/divax/kernels/cpu)

add_library(divax_cpu MODULE ${SOURCE}/handler.cc)
target_include_directories(divax_cpu SYSTEM PRIVATE "${JAXLIB}/include")
set_target_properties(divax_cpu PROPERTIES PREFIX lib SUFFIX .so)

# No -march=native, which ties a wheel to one processor, and no -ffast-math.
function(add_variant name)
  add_library(${name} OBJECT ${SOURCE}/rows.cc)
  target_compile_definitions(${name} PRIVATE DIVAX_VARIANT=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast ${ARGN})
  # GCC interleaves independent chains only if asked; Clang does by default.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fschedule-insns -fsched-pressure>)
  target_link_libraries(divax_cpu PRIVATE ${name})
endfunction()

add_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_variant(avx2 -mavx2 -mfma)
  add_variant(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
  target_compile_definitions(divax_cpu PRIVATE DIVAX_X86)
endif()

install(TARGETS divax_cpu DESTINATION divax/kernels/cpu)
