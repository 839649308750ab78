mekong_test(membership SOURCES membership_test.cc DEPS mekong_membership)
# The test stands in for the link and the runner.
mekong_test(member SOURCES member_test.cc ${PROJECT_SOURCE_DIR}/worker/member.cc
  DEPS mekong_checkpoint mekong_cluster_protocol mekong_locate mekong_process)
