# Exports the CuTe DSL kernels. Driven by builder/stage.py, which passes the upper-case variables.
cmake_minimum_required(VERSION 3.26)
project(export NONE)

foreach(batch IN LISTS BATCHES)
  string(REPLACE "," ";" names ${batch})
  list(GET names 0 first)
  set(outputs)
  foreach(instance IN LISTS names)
    set(stem ${CMAKE_CURRENT_BINARY_DIR}/${instance})
    list(APPEND outputs ${stem}.o ${stem}.json ${stem}.cubin ${stem}.ptx)
  endforeach()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND ${PYTHON} -m builder.export ${CUDA_MAJOR} ${CMAKE_CURRENT_BINARY_DIR} ${names}
    DEPENDS ${ROOT}/builder/export.py
    DEPFILE ${CMAKE_CURRENT_BINARY_DIR}/${first}.d
    WORKING_DIRECTORY ${ROOT}
    COMMENT "Exporting ${first} and its batch"
    VERBATIM)
  list(APPEND instances ${names})
endforeach()

foreach(instance IN LISTS instances)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${instance})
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
