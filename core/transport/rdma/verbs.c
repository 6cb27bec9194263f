//go:build rdma

#include "verbs.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>

/* Posting, polling and arming are inline in the header, and go through the device's own table. */
#define FUNCTIONS(X)                                                                                          \
  X(fork_init) X(get_device_list) X(free_device_list) X(open_device) X(query_port) X(alloc_pd) X(dealloc_pd)  \
  X(reg_mr) X(dereg_mr) X(create_comp_channel) X(destroy_comp_channel) X(create_cq) X(destroy_cq)             \
  X(create_qp) X(modify_qp) X(destroy_qp) X(get_cq_event) X(ack_cq_events) X(wc_status_str)

#define DECLARE(name) __typeof__(&ibv_##name) name;
static struct { FUNCTIONS(DECLARE) } ibv;

const char *verbs_load(void) {
  void *library = dlopen("libibverbs.so.1", RTLD_NOW);
  if (library == NULL) return dlerror();
#define FIND(name) if ((ibv.name = dlsym(library, "ibv_" #name)) == NULL) return "it lacks ibv_" #name;
  FUNCTIONS(FIND)
  return NULL;
}

int verbs_fork_init(void) { return ibv.fork_init(); }
struct ibv_device **verbs_list(int *count) { return ibv.get_device_list(count); }
void verbs_free_list(struct ibv_device **list) { ibv.free_device_list(list); }
struct ibv_context *verbs_open(struct ibv_device *device) { return ibv.open_device(device); }
const char *verbs_status_text(uint32_t status) { return ibv.wc_status_str(status); }

static int last_error(void) { return errno != 0 ? errno : EIO; }

/* A receive has no buffer: it only takes a write's immediate. */
static int post_receive(struct pair *pair) {
  struct ibv_recv_wr request = {0}, *refused;
  return ibv_post_recv(pair->queues, &request, &refused);
}

int pair_open(struct pair *pair, struct ibv_context *context, uint8_t port, int depth) {
  int error = ibv.query_port(context, port, (void *)&pair->port);
  if (error != 0) return error;
  if ((pair->domain = ibv.alloc_pd(context)) == NULL || (pair->channel = ibv.create_comp_channel(context)) == NULL ||
      fcntl(pair->channel->fd, F_SETFL, O_NONBLOCK) != 0 ||
      (pair->completions = ibv.create_cq(context, 2 * depth, NULL, pair->channel, 0)) == NULL) {
    return last_error();
  }
  struct ibv_qp_init_attr shape = {
      .send_cq = pair->completions, .recv_cq = pair->completions, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
      .cap = {.max_send_wr = depth, .max_recv_wr = depth, .max_send_sge = 1, .max_recv_sge = 1},
  };
  if ((pair->queues = ibv.create_qp(pair->domain, &shape)) == NULL) return last_error();
  struct ibv_qp_attr initial = {.qp_state = IBV_QPS_INIT, .port_num = port, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE};
  error = ibv.modify_qp(pair->queues, &initial, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  for (int i = 0; i < depth && error == 0; i++) error = post_receive(pair);
  return error;
}

int pair_register(struct pair *pair, void *outgoing, void *incoming, size_t ring_bytes) {
  if ((pair->outgoing = ibv.reg_mr(pair->domain, outgoing, ring_bytes, IBV_ACCESS_LOCAL_WRITE)) == NULL) return last_error();
  pair->incoming = ibv.reg_mr(pair->domain, incoming, ring_bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  return pair->incoming == NULL ? last_error() : 0;
}

int pair_connect(struct pair *pair, const struct route *route) {
  struct ibv_qp_attr receiving = {
      .qp_state = IBV_QPS_RTR, .path_mtu = route->mtu, .dest_qp_num = route->peer_number, .rq_psn = route->peer_sequence,
      .max_dest_rd_atomic = 1, .min_rnr_timer = 12,
      .ah_attr = {.dlid = route->peer_lid, .port_num = route->port, .is_global = route->global,
                  .grh = {.sgid_index = route->gid_index, .hop_limit = 255}},
  };
  memcpy(receiving.ah_attr.grh.dgid.raw, route->peer_gid, sizeof route->peer_gid);
  int error = ibv.modify_qp(pair->queues, &receiving,
                            IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  if (error != 0) return error;
  /* Credits keep a receive posted for every write, so running out is an error and is not retried. */
  struct ibv_qp_attr sending = {
      .qp_state = IBV_QPS_RTS, .sq_psn = route->sequence, .timeout = route->timeout, .retry_cnt = 7, .rnr_retry = 0,
      .max_rd_atomic = 1,
  };
  return ibv.modify_qp(pair->queues, &sending,
                       IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_MAX_QP_RD_ATOMIC);
}

void pair_close(struct pair *pair) {
  if (pair->queues != NULL) ibv.destroy_qp(pair->queues);
  if (pair->completions != NULL) ibv.destroy_cq(pair->completions);
  if (pair->channel != NULL) ibv.destroy_comp_channel(pair->channel);
  if (pair->outgoing != NULL) ibv.dereg_mr(pair->outgoing);
  if (pair->incoming != NULL) ibv.dereg_mr(pair->incoming);
  if (pair->domain != NULL) ibv.dealloc_pd(pair->domain);
}

int pair_write(struct pair *pair, uint32_t offset, uint32_t bytes, uint32_t immediate) {
  struct ibv_sge part = {.addr = (uintptr_t)pair->outgoing->addr + offset, .length = bytes, .lkey = pair->outgoing->lkey};
  struct ibv_send_wr *refused, request = {
      .sg_list = &part, .num_sge = bytes > 0, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .send_flags = IBV_SEND_SOLICITED,
      .imm_data = htonl(immediate), .wr.rdma = {.remote_addr = pair->peer_ring + offset, .rkey = pair->peer_key},
  };
  return ibv_post_send(pair->queues, &request, &refused);
}

int pair_poll(struct pair *pair, struct completion *out) {
  struct ibv_wc found[POLL_BATCH];
  int count = ibv_poll_cq(pair->completions, POLL_BATCH, found);
  for (int i = 0; i < count; i++) {
    int arrived = found[i].status == IBV_WC_SUCCESS && (found[i].opcode & IBV_WC_RECV) != 0;
    out[i] = (struct completion){found[i].status, arrived, arrived ? ntohl(found[i].imm_data) : 0};
    if (arrived) (void)post_receive(pair); /* only a failed pair refuses, and its completions say so */
  }
  return count < 0 ? -EIO : count;
}

int pair_arm(struct pair *pair, int writes_too) { return ibv_req_notify_cq(pair->completions, !writes_too); }

void pair_take_signals(struct pair *pair) {
  struct ibv_cq *completions;
  void *context;
  while (ibv.get_cq_event(pair->channel, &completions, &context) == 0) ibv.ack_cq_events(completions, 1);
}
