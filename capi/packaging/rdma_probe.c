/* The RDMA transport is built in if this compiles. It is not linked: libibverbs is opened at run time. */
#include <infiniband/verbs.h>

int probe(struct ibv_qp *queue_pair, struct ibv_send_wr *request) {
  request->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  return ibv_post_send(queue_pair, request, &request);
}
