mekong_test(front SOURCES http_server_test.cc reply_test.cc DEPS mekong_front)
