//go:build ignore

/*
 * The verbs agent of goroce: it does with libibverbs what lines of text say.
 *
 *     cc -O2 -o roce-agent agent.c -libverbs
 *
 * A line is a command and KEY=VALUE words. The answer is one line: "ok" and
 * such words, or "error ERRNO TEXT". Numbers are decimal or 0x hex, and 0 if
 * left out; flags, opcodes, states and statuses have the values of verbs.h.
 * Whatever makes an object answers with its id. No command blocks.
 *
 *   open [device=NAME] [port]            name, mtu, limits, and gidN for each RoCEv2 GID
 *   buffer length                        addr of zeroed memory
 *   fill addr length seed                write addr hex
 *   read addr length                     sum addr length (its CRC-32)
 *   pd                                   mr pd addr length access
 *   mw pd type                           ah pd ADDRESS
 *   cq depth                             poll cq [exact] (at most one completion)
 *   arm cq solicited                     notified cq (events since the last call)
 *   srq pd depth sges                    limit srq limit
 *   qp pd type send_cq recv_cq [srq] send_depth recv_depth sges inline
 *   modify qp [state access qkey mtu dest_qpn rq_psn sq_psn timeout retry rnr_retry
 *              rnr_timer max_rd_atomic max_dest_rd_atomic notify_drained port ADDRESS]
 *   query qp                             attach qp gid, detach qp gid
 *   recv qp|srq wr sgl                   sgl=ADDR:LENGTH:LKEY,...
 *   send qp wr opcode flags sgl [imm invalidate raddr rkey compare swap ah dest_qpn qkey]
 *   bind qp wr flags mw mr addr length access [rkey, for type 2]
 *   event (at most one)                  destroy id, reset (destroys everything)
 *
 * ADDRESS is gid=32_HEX_DIGITS gid_index hop_limit traffic_class flow_label.
 *
 * Built with -DCM and -lrdmacm, it also has RDMA-CM. A cm is one connection, or
 * a listener and the first connection that it is asked for; hex is private data.
 *
 *   cm                                   cm_event cm (at most one: type, status, hex)
 *   cm_listen cm local port              cm_resolve cm local gid port (ends in an event)
 *   cm_connect cm hex                    cm_accept cm hex, cm_reject cm hex
 *   cm_send cm (a SEND of no bytes)      cm_disconnect cm
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef CM
#include <rdma/rdma_verbs.h>
#endif

#define COUNT(array) (sizeof(array) / sizeof *(array))
enum { MAX_OBJECTS = 16384, MAX_WORDS = 32, MAX_SGES = 32, MAX_HEX_BYTES = 1 << 16, MAX_GROUPS = 8 };

/* In the order in which they can be destroyed. */
enum kind { NONE, CONNECTION, QP, MW, AH, SRQ, MR, CQ, PD, BUFFER, KINDS };

static struct object {
	enum kind kind;
	void *it;
	size_t length;                      /* of a buffer */
	int count;                          /* a CQ's events; a QP's multicast groups */
	union ibv_gid *groups;
} objects[MAX_OBJECTS];
static unsigned used = 1; /* id 0 names nothing */

static struct ibv_context *device;
static struct ibv_comp_channel *channel;
static uint8_t port;
static int is_rxe;

static char *words[MAX_WORDS];
static int word_count;
static jmp_buf next_line;

/* ---- Lines ---- */

static _Noreturn void fail(int code, const char *what)
{
	printf("error %d %s: %s\n", code, what, strerror(code));
	longjmp(next_line, 1);
}

/* Verbs return the errno, its negative, or -1 with errno set. */
static void must(int result, const char *what)
{
	if (result)
		fail(result == -1 ? errno : abs(result), what);
}

static char *text(const char *key)
{
	size_t n = strlen(key);
	for (int i = 1; i < word_count; i++)
		if (!strncmp(words[i], key, n) && words[i][n] == '=')
			return words[i] + n + 1;
	return NULL;
}

static uint64_t number(const char *key)
{
	char *value = text(key), *end;
	if (!value)
		return 0;
	uint64_t n = strtoull(value, &end, 0);
	if (*end || end == value)
		fail(EINVAL, key);
	return n;
}

static void unhex(const char *key, uint8_t *to, size_t length)
{
	const char *from = text(key);
	if (!from || strlen(from) != 2 * length || from[strspn(from, "0123456789abcdefABCDEF")])
		fail(EINVAL, key);
	for (size_t i = 0; i < length; i++)
		to[i] = strtoul((char[]){from[2 * i], from[2 * i + 1], 0}, NULL, 16);
}

static void print_hex(const uint8_t *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++) {
		putchar("0123456789abcdef"[bytes[i] >> 4]);
		putchar("0123456789abcdef"[bytes[i] & 15]);
	}
}

/* ---- Objects ---- */

static struct object *object(const char *key, enum kind kind)
{
	uint64_t id = number(key);
	if (id >= used || !objects[id].kind || (kind && objects[id].kind != kind))
		fail(ENOENT, key);
	return &objects[id];
}

static void *get(const char *key, enum kind kind) { return object(key, kind)->it; }

/* The slot that the next keep fills. */
static struct object *vacancy(void)
{
	unsigned id = 1;
	while (id < used && objects[id].kind)
		id++;
	if (id == MAX_OBJECTS)
		fail(ENOSPC, "objects");
	return &objects[id];
}

static struct object *keep(enum kind kind, void *it)
{
	if (!it)
		fail(errno, words[0]);
	struct object *o = vacancy();
	*o = (struct object){.kind = kind, .it = it};
	used += o == objects + used;
	printf("ok id=%td", o - objects);
	return o;
}

#ifdef CM
struct connection {
	struct rdma_event_channel *channel;
	struct rdma_cm_id *own, *id; /* the same, but for a listener */
};

static void release_connection(struct connection *c)
{
	if (c->id && c->id->qp)
		rdma_destroy_qp(c->id);
	if (c->id && c->id != c->own)
		rdma_destroy_id(c->id);
	if (c->own)
		rdma_destroy_id(c->own);
	if (c->channel)
		rdma_destroy_event_channel(c->channel);
	free(c);
}
#endif

static int release(struct object *o)
{
	int result = 0;
	switch (o->kind) {
#ifdef CM
	case CONNECTION: release_connection(o->it); break;
#endif
	case QP:
		while (o->count)
			ibv_detach_mcast(o->it, &o->groups[--o->count], 0);
		result = ibv_destroy_qp(o->it);
		break;
	case MW: result = ibv_dealloc_mw(o->it); break;
	case AH: result = ibv_destroy_ah(o->it); break;
	case SRQ: result = ibv_destroy_srq(o->it); break;
	case MR: result = ibv_dereg_mr(o->it); break;
	case CQ: result = ibv_destroy_cq(o->it); break;
	case PD: result = ibv_dealloc_pd(o->it); break;
	default: result = munmap(o->it, o->length);
	}
	if (!result) {
		free(o->groups);
		*o = (struct object){0};
	}
	return result;
}

static void do_destroy(void)
{
	must(release(object("id", NONE)), "destroy");
	printf("ok");
}

static void do_reset(void)
{
	struct ibv_async_event event;
	for (enum kind kind = NONE + 1; kind < KINDS; kind++)
		for (unsigned id = 1; id < used; id++)
			if (objects[id].kind == kind)
				must(release(&objects[id]), "reset");
	used = 1;
	while (!ibv_get_async_event(device, &event))
		ibv_ack_async_event(&event);
	printf("ok");
}

/* ---- The device ---- */

static void open_device(const char *name)
{
	struct ibv_device **list = ibv_get_device_list(NULL), **at = list;
	while (at && *at && name && strcmp(ibv_get_device_name(*at), name))
		at++;
	if (!at || !*at)
		fail(ENODEV, "no such RDMA device (see ibv_devices)");
	struct ibv_context *opened = ibv_open_device(*at);
	if (!opened || !(channel = ibv_create_comp_channel(opened)))
		fail(errno, "open");
	ibv_free_device_list(list);
	device = opened;
	fcntl(device->async_fd, F_SETFL, O_NONBLOCK);
	fcntl(channel->fd, F_SETFL, O_NONBLOCK);
}

static void do_open(void)
{
	struct ibv_device_attr_ex all = {0};
	struct ibv_port_attr state;
	struct ibv_gid_entry entry;
	if (!device)
		open_device(text("device"));
	port = text("port") ? number("port") : 1;
	must(ibv_query_device_ex(device, NULL, &all), "query device");
	struct ibv_device_attr limits = all.orig_attr;
	is_rxe = limits.vendor_id == 0xFFFFFF;
	must(ibv_query_port(device, port, &state), "query port");
	printf("ok name=%s mtu=%d max_rd_atomic=%d max_dest_rd_atomic=%d max_sges=%d atomics=%d flags=%" PRIu64,
	       ibv_get_device_name(device->device), state.active_mtu, limits.max_qp_init_rd_atom,
	       limits.max_qp_rd_atom, limits.max_sge, limits.atomic_cap, limits.device_cap_flags | all.device_cap_flags_ex);
	for (int i = 0; i < state.gid_tbl_len && i < 256; i++)
		if (!ibv_query_gid_ex(device, port, i, &entry, 0) && entry.gid_type == IBV_GID_TYPE_ROCE_V2) {
			printf(" gid%d=", i);
			print_hex(entry.gid.raw, sizeof entry.gid.raw);
		}
}

static void do_event(void)
{
	struct ibv_async_event event;
	unsigned id = used - 1;
	printf("ok");
	if (ibv_get_async_event(device, &event))
		return;
	while (id && (!objects[id].kind || objects[id].it != (void *)event.element.qp))
		id--;
	printf(" type=%d id=%u", event.event_type, id);
	ibv_ack_async_event(&event);
}

/* ---- Memory ---- */

static void do_buffer(void)
{
	size_t length = number("length") ? number("length") : 1;
	void *at = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	keep(BUFFER, at == MAP_FAILED ? NULL : at)->length = length;
	printf(" addr=%p", at);
}

static uint8_t *memory(uint64_t addr, uint64_t length)
{
	for (struct object *o = objects; o < objects + used; o++) {
		uint64_t offset = addr - (uintptr_t)o->it;
		if (o->kind == BUFFER && offset <= o->length && length <= o->length - offset)
			return (uint8_t *)o->it + offset;
	}
	fail(EFAULT, "not inside a buffer");
}

/* The top bytes of a linear congruential generator: shifted data never matches. */
static void do_fill(void)
{
	uint64_t length = number("length");
	uint32_t state = number("seed");
	for (uint8_t *at = memory(number("addr"), length); length--;)
		*at++ = (state = state * 1664525 + 1013904223) >> 24;
	printf("ok");
}

static void do_write(void)
{
	size_t length = text("hex") ? strlen(text("hex")) / 2 : 0;
	unhex("hex", memory(number("addr"), length), length);
	printf("ok");
}

static void do_read(void)
{
	uint64_t length = number("length");
	uint8_t *at = memory(number("addr"), length);
	if (length > MAX_HEX_BYTES)
		fail(EMSGSIZE, "length");
	printf("ok hex=");
	print_hex(at, length);
}

static void do_sum(void)
{
	static uint32_t table[256];
	uint64_t length = number("length");
	uint32_t crc = ~0u;
	for (unsigned i = 0; i < 256 && !table[255]; i++) {
		uint32_t entry = i;
		for (int bit = 0; bit < 8; bit++)
			entry = entry >> 1 ^ (entry & 1 ? 0xEDB88320 : 0);
		table[i] = entry;
	}
	for (uint8_t *at = memory(number("addr"), length); length--;)
		crc = crc >> 8 ^ table[(crc ^ *at++) & 255];
	printf("ok sum=%" PRIu32, ~crc);
}

static void do_pd(void) { keep(PD, ibv_alloc_pd(device)); }

static void do_mr(void)
{
	uint64_t length = number("length");
	uint8_t *at = memory(number("addr"), length);
	struct ibv_mr *mr = keep(MR, ibv_reg_mr(get("pd", PD), at, length, number("access")))->it;
	printf(" lkey=%u rkey=%u", mr->lkey, mr->rkey);
}

static void do_mw(void)
{
	struct ibv_mw *mw = keep(MW, ibv_alloc_mw(get("pd", PD), number("type")))->it;
	printf(" rkey=%u", mw->rkey);
}

/* ---- Completion queues ---- */

static void do_cq(void) { keep(CQ, ibv_create_cq(device, number("depth"), vacancy(), channel, 0)); }

static void do_poll(void)
{
	struct ibv_wc wc = {0};
	int n = ibv_poll_cq(get("cq", CQ), 1, &wc);
	if (n < 0)
		fail(EIO, "poll");
	/* rxe hands over the kernel's own flag for an invalidation, which is another one here. */
	if (is_rxe && !number("exact") && wc.wc_flags & IBV_WC_IP_CSUM_OK)
		wc.wc_flags ^= IBV_WC_IP_CSUM_OK | IBV_WC_WITH_INV;
	printf("ok");
	if (n)
		printf(" wr=%" PRIu64 " status=%d qpn=%u", wc.wr_id, wc.status, wc.qp_num);
	if (n && wc.status == IBV_WC_SUCCESS) /* otherwise the rest means nothing */
		printf(" opcode=%d length=%u flags=%u src_qpn=%u imm=%u invalidated=%u", wc.opcode, wc.byte_len,
		       wc.wc_flags, wc.src_qp, wc.wc_flags & IBV_WC_WITH_IMM ? ntohl(wc.imm_data) : 0,
		       wc.wc_flags & IBV_WC_WITH_INV ? wc.invalidated_rkey : 0);
}

static void do_arm(void)
{
	must(ibv_req_notify_cq(get("cq", CQ), number("solicited")), "arm");
	printf("ok");
}

static void do_notified(void)
{
	struct object *o = object("cq", CQ);
	struct ibv_cq *cq;
	void *owner;
	while (!ibv_get_cq_event(channel, &cq, &owner)) {
		((struct object *)owner)->count++;
		ibv_ack_cq_events(cq, 1);
	}
	printf("ok count=%d", o->count);
	o->count = 0;
}

/* ---- Queue pairs ---- */

static void do_srq(void)
{
	struct ibv_srq_init_attr init = {.attr = {.max_wr = number("depth"), .max_sge = number("sges")}};
	keep(SRQ, ibv_create_srq(get("pd", PD), &init));
}

static void do_limit(void)
{
	struct ibv_srq_attr attr = {.srq_limit = number("limit")};
	must(ibv_modify_srq(get("srq", SRQ), &attr, IBV_SRQ_LIMIT), "limit");
	printf("ok");
}

static void do_qp(void)
{
	struct ibv_qp_init_attr init = {
		.qp_type = number("type"), .send_cq = get("send_cq", CQ), .recv_cq = get("recv_cq", CQ),
		.srq = number("srq") ? get("srq", SRQ) : NULL,
		.cap = {number("send_depth"), number("recv_depth"), number("sges"), number("sges"), number("inline")},
	};
	struct ibv_qp *qp = keep(QP, ibv_create_qp(get("pd", PD), &init))->it;
	printf(" qpn=%u", qp->qp_num);
}

static struct ibv_ah_attr address(void)
{
	struct ibv_ah_attr a = {.is_global = 1, .port_num = port, .grh = {
		.sgid_index = number("gid_index"), .hop_limit = number("hop_limit"),
		.traffic_class = number("traffic_class"), .flow_label = number("flow_label"),
	}};
	unhex("gid", a.grh.dgid.raw, sizeof a.grh.dgid.raw);
	return a;
}

static void do_ah(void)
{
	struct ibv_ah_attr a = address();
	keep(AH, ibv_create_ah(get("pd", PD), &a));
}

static void do_modify(void)
{
	struct ibv_qp_attr attr = {.port_num = port};
	int mask = text("port") ? IBV_QP_PORT | IBV_QP_PKEY_INDEX : 0;
#define TAKE(key, field, bit) if (text(key)) attr.field = number(key), mask |= bit
	TAKE("state", qp_state, IBV_QP_STATE);
	TAKE("access", qp_access_flags, IBV_QP_ACCESS_FLAGS);
	TAKE("qkey", qkey, IBV_QP_QKEY);
	TAKE("mtu", path_mtu, IBV_QP_PATH_MTU);
	TAKE("dest_qpn", dest_qp_num, IBV_QP_DEST_QPN);
	TAKE("rq_psn", rq_psn, IBV_QP_RQ_PSN);
	TAKE("sq_psn", sq_psn, IBV_QP_SQ_PSN);
	TAKE("timeout", timeout, IBV_QP_TIMEOUT);
	TAKE("retry", retry_cnt, IBV_QP_RETRY_CNT);
	TAKE("rnr_retry", rnr_retry, IBV_QP_RNR_RETRY);
	TAKE("rnr_timer", min_rnr_timer, IBV_QP_MIN_RNR_TIMER);
	TAKE("max_rd_atomic", max_rd_atomic, IBV_QP_MAX_QP_RD_ATOMIC);
	TAKE("max_dest_rd_atomic", max_dest_rd_atomic, IBV_QP_MAX_DEST_RD_ATOMIC);
	TAKE("notify_drained", en_sqd_async_notify, IBV_QP_EN_SQD_ASYNC_NOTIFY);
	if (text("gid"))
		attr.ah_attr = address(), mask |= IBV_QP_AV;
	must(ibv_modify_qp(get("qp", QP), &attr, mask), "modify");
	printf("ok");
}

static void do_query(void)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	must(ibv_query_qp(get("qp", QP), &attr, IBV_QP_STATE, &init), "query");
	printf("ok state=%d", attr.qp_state);
}

static void do_attach(void)
{
	struct object *o = object("qp", QP);
	if (o->count == MAX_GROUPS || (!o->groups && !(o->groups = calloc(MAX_GROUPS, sizeof *o->groups))))
		fail(ENOSPC, "groups");
	unhex("gid", o->groups[o->count].raw, sizeof *o->groups);
	must(ibv_attach_mcast(o->it, &o->groups[o->count], 0), "attach");
	o->count++;
	printf("ok");
}

static void do_detach(void)
{
	struct object *o = object("qp", QP);
	union ibv_gid gid;
	unhex("gid", gid.raw, sizeof gid.raw);
	must(ibv_detach_mcast(o->it, &gid, 0), "detach");
	for (int i = o->count; i--;)
		if (!memcmp(&o->groups[i], &gid, sizeof gid))
			o->groups[i] = o->groups[--o->count];
	printf("ok");
}

/* ---- Work requests ---- */

static struct ibv_sge sges[MAX_SGES];

static int take_sgl(void)
{
	int n = 0, taken;
	for (char *at = text("sgl"); at && *at; at += taken + (at[taken] == ','), n++)
		if (n == MAX_SGES || sscanf(at, "%" SCNu64 ":%" SCNu32 ":%" SCNu32 "%n",
					    &sges[n].addr, &sges[n].length, &sges[n].lkey, &taken) != 3)
			fail(EINVAL, "sgl");
	return n;
}

static void do_recv(void)
{
	struct ibv_recv_wr wr = {.wr_id = number("wr"), .sg_list = sges, .num_sge = take_sgl()}, *bad;
	must(text("srq") ? ibv_post_srq_recv(get("srq", SRQ), &wr, &bad) : ibv_post_recv(get("qp", QP), &wr, &bad), "recv");
	printf("ok");
}

static void do_send(void)
{
	struct ibv_qp *qp = get("qp", QP);
	struct ibv_send_wr *bad, wr = {
		.wr_id = number("wr"), .opcode = number("opcode"), .send_flags = number("flags"),
		.sg_list = sges, .num_sge = take_sgl(), .imm_data = htonl(number("imm")),
	};
	if (wr.opcode == IBV_WR_SEND_WITH_INV || wr.opcode == IBV_WR_LOCAL_INV)
		wr.invalidate_rkey = number("invalidate");
	for (int i = 0; i < wr.num_sge && wr.send_flags & IBV_SEND_INLINE; i++)
		memory(sges[i].addr, sges[i].length); /* the library itself copies these */
	if (qp->qp_type == IBV_QPT_UD) {
		wr.wr.ud.ah = get("ah", AH);
		wr.wr.ud.remote_qpn = number("dest_qpn");
		wr.wr.ud.remote_qkey = number("qkey");
	} else if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = number("raddr");
		wr.wr.atomic.rkey = number("rkey");
		wr.wr.atomic.compare_add = number("compare");
		wr.wr.atomic.swap = number("swap");
	} else if (wr.opcode == IBV_WR_BIND_MW) {
		fail(EINVAL, "use bind");
	} else {
		wr.wr.rdma.remote_addr = number("raddr");
		wr.wr.rdma.rkey = number("rkey");
	}
	must(ibv_post_send(qp, &wr, &bad), "send");
	printf("ok");
}

static void do_bind(void)
{
	struct ibv_mw *mw = get("mw", MW);
	struct ibv_mw_bind bind = {
		number("wr"), number("flags"), {get("mr", MR), number("addr"), number("length"), number("access")},
	};
	if (mw->type == IBV_MW_TYPE_1) {
		must(ibv_bind_mw(get("qp", QP), mw, &bind), "bind");
	} else {
		uint32_t rkey = text("rkey") ? number("rkey") : ibv_inc_rkey(mw->rkey);
		struct ibv_send_wr *bad, wr = {
			.wr_id = bind.wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = bind.send_flags,
			.bind_mw = {mw, rkey, bind.bind_info},
		};
		must(ibv_post_send(get("qp", QP), &wr, &bad), "bind");
		mw->rkey = rkey;
	}
	printf("ok rkey=%u", mw->rkey);
}

/* ---- RDMA-CM ---- */

#ifdef CM
static void do_cm(void)
{
	struct connection *c = calloc(1, sizeof *c);
	if (c && (!(c->channel = rdma_create_event_channel()) || rdma_create_id(c->channel, &c->own, NULL, RDMA_PS_TCP))) {
		int cause = errno;
		release_connection(c);
		fail(cause, "cm");
	}
	keep(CONNECTION, c);
	fcntl(c->channel->fd, F_SETFL, O_NONBLOCK);
}

static struct sockaddr *socket_address(struct sockaddr_in6 *room, const char *key, uint16_t service)
{
	*room = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(service)};
	unhex(key, room->sin6_addr.s6_addr, sizeof room->sin6_addr);
	if (IN6_IS_ADDR_V4MAPPED(&room->sin6_addr)) {
		struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(service)};
		memcpy(&v4.sin_addr, room->sin6_addr.s6_addr + 12, sizeof v4.sin_addr);
		memcpy(room, &v4, sizeof v4);
	}
	return (struct sockaddr *)room;
}

static void do_cm_listen(void)
{
	struct connection *c = get("cm", CONNECTION);
	struct sockaddr_in6 local;
	must(rdma_bind_addr(c->own, socket_address(&local, "local", number("port"))), "bind");
	must(rdma_listen(c->own, 8), "listen");
	printf("ok");
}

static void do_cm_resolve(void)
{
	struct connection *c = get("cm", CONNECTION);
	struct sockaddr_in6 local, remote;
	must(rdma_resolve_addr(c->own, socket_address(&local, "local", 0), socket_address(&remote, "gid", number("port")), 10000), "resolve");
	c->id = c->own;
	printf("ok");
}

static void do_cm_event(void)
{
	struct connection *c = get("cm", CONNECTION);
	struct rdma_cm_event *event;
	struct rdma_cm_id *unwanted = NULL;
	printf("ok");
	if (rdma_get_cm_event(c->channel, &event))
		return;
	if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED && rdma_resolve_route(event->id, 10000))
		event->event = RDMA_CM_EVENT_ROUTE_ERROR;
	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		*(c->id ? &unwanted : &c->id) = event->id;
	printf(" type=%d status=%d hex=", event->event, event->status);
	print_hex(event->param.conn.private_data, event->param.conn.private_data_len);
	rdma_ack_cm_event(event);
	if (unwanted)
		rdma_destroy_id(unwanted);
}

static struct rdma_cm_id *connection_id(void)
{
	struct connection *c = get("cm", CONNECTION);
	if (!c->id)
		fail(ENOTCONN, "cm");
	return c->id;
}

static struct rdma_conn_param *parameters(void)
{
	static uint8_t private_data[UINT8_MAX];
	static struct rdma_conn_param p = {
		.private_data = private_data, .responder_resources = 1, .initiator_depth = 1, .retry_count = 6, .rnr_retry_count = 7,
	};
	p.private_data_len = text("hex") ? strlen(text("hex")) / 2 : 0;
	unhex("hex", private_data, p.private_data_len);
	return &p;
}

static struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC, .cap = {8, 8, 1, 1, 0}};
	must(rdma_create_qp(id, NULL, &init), "qp");
	return id;
}

#define CM_COMMAND(name, call) static void do_cm_##name(void) { must(call, #name); printf("ok"); }
CM_COMMAND(connect, rdma_connect(with_qp(connection_id()), parameters()))
CM_COMMAND(accept, rdma_accept(with_qp(connection_id()), parameters()))
CM_COMMAND(reject, rdma_reject(connection_id(), parameters()->private_data, parameters()->private_data_len))
CM_COMMAND(send, connection_id()->qp ? rdma_post_sendv(connection_id(), NULL, NULL, 0, IBV_SEND_SIGNALED) : ENOTCONN)
CM_COMMAND(disconnect, rdma_disconnect(connection_id()))
#endif

/* ---- The loop ---- */

#define COMMAND(name) {#name, do_##name}
static const struct { const char *name; void (*run)(void); } commands[] = {
	COMMAND(open), COMMAND(event), COMMAND(destroy), COMMAND(reset),
	COMMAND(buffer), COMMAND(fill), COMMAND(write), COMMAND(read), COMMAND(sum),
	COMMAND(pd), COMMAND(mr), COMMAND(mw), COMMAND(ah),
	COMMAND(cq), COMMAND(poll), COMMAND(arm), COMMAND(notified), COMMAND(srq), COMMAND(limit),
	COMMAND(qp), COMMAND(modify), COMMAND(query), COMMAND(attach), COMMAND(detach),
	COMMAND(recv), COMMAND(send), COMMAND(bind),
#ifdef CM
	COMMAND(cm), COMMAND(cm_listen), COMMAND(cm_resolve), COMMAND(cm_event), COMMAND(cm_connect),
	COMMAND(cm_accept), COMMAND(cm_reject), COMMAND(cm_send), COMMAND(cm_disconnect),
#endif
};

static void obey(char *line)
{
	word_count = 0;
	for (char *word = strtok(line, " \t\r\n"); word; word = strtok(NULL, " \t\r\n")) {
		if (word_count == MAX_WORDS)
			fail(E2BIG, "line");
		words[word_count++] = word;
	}
	for (size_t i = 0; word_count && i < COUNT(commands); i++)
		if (!strcmp(words[0], commands[i].name)) {
			if (!device && commands[i].run != do_open)
				fail(ENODEV, "open comes first");
			commands[i].run();
			putchar('\n');
			return;
		}
	fail(ENOSYS, "unknown command");
}

int main(void)
{
	static char *line;
	static size_t size;
	setjmp(next_line);
	while (fflush(stdout) == 0 && getline(&line, &size, stdin) > 0)
		obey(line);
	return 0;
}
