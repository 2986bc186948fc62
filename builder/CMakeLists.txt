# Driven by builder/extension.py, which passes the upper-case variables from build.toml.
cmake_minimum_required(VERSION 3.26)
project(attention CXX)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/..)
set(exported ${CMAKE_CURRENT_BINARY_DIR}/kernels)
file(MAKE_DIRECTORY ${exported})

foreach(instance IN LISTS INSTANCES)
  add_custom_command(
    OUTPUT ${exported}/${instance}.o ${exported}/${instance}.json ${exported}/${instance}.cubin
      ${exported}/${instance}.ptx
    COMMAND ${PYTHON} -m builder.export ${instance} ${exported}
    DEPENDS export.py
    DEPFILE ${exported}/${instance}.d
    WORKING_DIRECTORY ${root}
    COMMENT "Exporting ${instance}"
    VERBATIM)
  list(APPEND objects ${exported}/${instance}.o)
  list(APPEND rows ${exported}/${instance}.json)
endforeach()

add_custom_command(
  OUTPUT ${exported}/kernel_table.cpp
  COMMAND ${PYTHON} -m builder.table ${exported}/kernel_table.cpp ${rows}
  DEPENDS table.py ${rows}
  WORKING_DIRECTORY ${root}
  COMMENT "Writing the kernel table"
  VERBATIM)

# CMake's own CUDA support does not take NVIDIA's wheels, whose runtime library has no unversioned name.
list(TRANSFORM INCLUDES PREPEND -I OUTPUT_VARIABLE include_flags)
foreach(source flags IN ZIP_LISTS CUDA_SOURCES CUDA_FLAGS)
  file(RELATIVE_PATH name ${root}/csrc ${source})
  string(REPLACE / _ object ${name}.o)
  separate_arguments(flags)
  add_custom_command(
    OUTPUT ${exported}/${object}
    COMMAND ${NVCC} ${flags} ${include_flags} -Xcompiler=-fPIC,-fvisibility=hidden
      -MMD -MF ${exported}/${object}.d -c ${source} -o ${exported}/${object}
    DEPENDS ${source}
    DEPFILE ${exported}/${object}.d
    COMMENT "Compiling ${name}"
    VERBATIM)
  list(APPEND objects ${exported}/${object})
endforeach()

add_library(extension MODULE ${SOURCES} ${objects} ${exported}/kernel_table.cpp)
set_target_properties(extension PROPERTIES PREFIX "" SKIP_BUILD_RPATH ON)
target_include_directories(extension PRIVATE ${INCLUDES})
target_include_directories(extension SYSTEM PRIVATE ${SYSTEM_INCLUDES})
target_compile_options(extension PRIVATE ${CXX_FLAGS} -Wall)
target_compile_definitions(extension PRIVATE USE_CUDA Py_LIMITED_API=0x03090000 TORCH_TARGET_VERSION=${TORCH_ABI})
# The name changes with every edit, so only the file that needs it gets it.
set_source_files_properties(${root}/torch-ext/torch_binding.cpp
  PROPERTIES COMPILE_DEFINITIONS TORCH_EXTENSION_NAME=${EXTENSION_NAME})
target_link_libraries(extension PRIVATE ${LIBRARIES})
# Export nothing but the module, so that two builds can share a process.
file(GENERATE OUTPUT exports.map CONTENT "{ global: PyInit_*; local: *; };\n")
target_link_options(extension PRIVATE LINKER:--version-script=exports.map LINKER:-s)
