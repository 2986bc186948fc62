# Exports the CuTe DSL kernels. Driven by builder/stage.py, which passes the upper-case variables.
cmake_minimum_required(VERSION 3.26)
project(export NONE)

foreach(instance IN LISTS INSTANCES)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${instance})
  add_custom_command(
    OUTPUT ${stem}.o ${stem}.json ${stem}.cubin ${stem}.ptx
    COMMAND ${PYTHON} -m builder.export ${instance} ${CUDA_MAJOR} ${CMAKE_CURRENT_BINARY_DIR}
    DEPENDS ${ROOT}/builder/export.py
    DEPFILE ${stem}.d
    WORKING_DIRECTORY ${ROOT}
    COMMENT "Exporting ${instance}"
    VERBATIM)
  set(compressed ${CMAKE_CURRENT_BINARY_DIR}/compressed/${instance}.o)
  add_custom_command(
    OUTPUT ${compressed}
    COMMAND ${PYTHON} -m builder.compress ${instance} ${FATBINARY} ${CMAKE_CURRENT_BINARY_DIR}
    DEPENDS ${stem}.o ${stem}.cubin ${ROOT}/builder/compress.py
    WORKING_DIRECTORY ${ROOT}
    COMMENT "Compressing ${instance}"
    VERBATIM)
  list(APPEND objects ${compressed})
endforeach()

add_custom_target(objects ALL DEPENDS ${objects})
