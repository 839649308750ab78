add_subdirectory(text)
add_subdirectory(engine)
add_subdirectory(cluster)
add_subdirectory(front)
