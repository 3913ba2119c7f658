# Named in the environment, this brings same-paths.cmake into a command that must stay as it is.
set(CMAKE_PROJECT_pagedkv_INCLUDE ${CMAKE_CURRENT_LIST_DIR}/same-paths.cmake)
set(GGML_CCACHE OFF)  # Its own call of ccache would turn ours off.
