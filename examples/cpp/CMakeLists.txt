# cmake -S . -B build -DCMAKE_PREFIX_PATH=<the PREFIX of make install> && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(gradwire_example CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(gradwire 0.1 REQUIRED)
find_package(ZLIB REQUIRED)

add_executable(logistic_regression logistic_regression.cpp)
target_link_libraries(logistic_regression PRIVATE gradwire::gradwire ZLIB::ZLIB)
