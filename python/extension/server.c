/* Server programs, and the commands that workers send them. */
#include "extension.h"

/* ---- Programs ---- */

FUNCTION(gw_server_open) {
  Loan loan = NULL;
  PyObject *given, *result = NULL;
  int32_t events;
  Handle *server;
  gw_options options;
  if (PyArg_ParseTuple(args, "OiO!", &given, &events, handle_type, &server) && read_options(&loan, given, &options)) {
    result = none_or_raise(WITHOUT_GIL(gw_server_open(&options, events, &server->value)));
  }
  loan_end(&loan);
  return result;
}

/* Another thread may close the server at any time, so this follows none of the event's pointers. They go into `raw`. */
FUNCTION(gw_server_next) {
  gw_server server;
  double seconds;
  gw_event event = {.struct_size = sizeof event};
  if (!PyArg_ParseTuple(args, "Kd", &server, &seconds)) return NULL;
  gw_status status = WITHOUT_GIL(gw_server_next(server, seconds, &event));
  if (status == GW_PENDING) return Py_NewRef(Py_None);
  if (status != GW_OK) return raise_status(status);
  return Py_BuildValue("KLiiLiy#", (unsigned long long)event.id, (long long)event.customer_id, event.kind, event.sender,
                       (long long)event.offset, event.head, (const char *)&event, (Py_ssize_t)sizeof event);
}

static int raw_event(PyObject *raw, void *out) {
  if (!PyBytes_Check(raw) || PyBytes_Size(raw) != sizeof(gw_event)) return PyErr_BadArgument();
  memcpy(out, PyBytes_AsString(raw), sizeof(gw_event));
  return true;
}

FUNCTION(read_update) {
  gw_event event;
  if (!PyArg_ParseTuple(args, "O&", raw_event, &event)) return NULL;
  const char *name = event.key.name;
  PyObject *key = name == NULL ? PyLong_FromLongLong(event.key.number)
                               : PyUnicode_DecodeUTF8(name, (Py_ssize_t)strlen(name), "surrogateescape");
  return Py_BuildValue("NiLNN", key, event.value.dtype, (long long)event.value.shape[0],
                       PyLong_FromVoidPtr(event.gradient.data), PyLong_FromVoidPtr(event.value.data));
}

FUNCTION(read_command) {
  gw_event event;
  if (!PyArg_ParseTuple(args, "O&", raw_event, &event)) return NULL;
  return PyBytes_FromStringAndSize(event.body, (Py_ssize_t)event.body_size);
}

/* It fails only once the server has stopped, and closing tells why. */
FUNCTION(gw_server_answer) {
  gw_server server;
  uint64_t event;
  const char *reply, *failure;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(args, "KKy#O&", &server, &event, &reply, &size, optional_bytes, &failure)) return NULL;
  WITHOUT_GIL(gw_server_answer(server, event, reply, (size_t)size, failure));
  return Py_NewRef(Py_None);
}

FUNCTION(gw_server_rank) {
  gw_server server;
  int32_t rank = GW_UNSET;
  if (!PyArg_ParseTuple(args, "K", &server)) return NULL;
  WITHOUT_GIL(gw_server_rank(server, &rank));
  return PyLong_FromLong(rank);
}

FUNCTION(gw_server_close) {
  gw_server server;
  if (!PyArg_ParseTuple(args, "K", &server)) return NULL;
  gw_status status = WITHOUT_GIL(gw_server_close(server));
  return status == GW_OK ? Py_NewRef(Py_None) : new_error(status);
}

/* ---- Commands ---- */

typedef struct Reply {
  gw_request request;
  int32_t server;
} Reply;

static gw_status fill_reply(const void *context, char *buffer, size_t capacity, size_t *size) {
  const Reply *reply = context;
  return gw_command_reply(reply->request, reply->server, buffer, capacity, size);
}

static PyObject *read_replies(gw_request request, int32_t first, int32_t count) {
  PyObject *replies = PyList_New(count);
  for (int32_t i = 0; replies != NULL && i < count; i++) {
    PyObject *reply = read_bytes(fill_reply, &(Reply){request, first + i}, TEXT_BYTES);
    if (reply == NULL || PyList_SetItem(replies, i, reply) != 0) Py_CLEAR(replies);
  }
  return replies;
}

FUNCTION(gw_send_command) {
  gw_store store;
  int32_t server, head, count = 1;
  const char *body;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(args, "Kiiy#", &store, &server, &head, &body, &size)) return NULL;
  gw_request request = 0;
  gw_status status = server == GW_ALL_SERVERS ? WITHOUT_GIL(gw_num_servers(store, &count)) : GW_OK;
  if (status == GW_OK) status = WITHOUT_GIL(gw_send_command(store, server, head, body, (size_t)size, &request));
  if (status != GW_OK) return raise_status(status);
  int32_t first = server == GW_ALL_SERVERS ? 0 : server;
  PyObject *replies = await_request(request, GW_PENDING) ? read_replies(request, first, count) : NULL;
  gw_release(request);
  return replies;
}

PyMethodDef server_functions[] = {ENTRY(gw_server_open),  ENTRY(gw_server_next),   ENTRY(read_update),
                                  ENTRY(read_command),    ENTRY(gw_server_answer), ENTRY(gw_server_rank),
                                  ENTRY(gw_server_close), ENTRY(gw_send_command),  {0}};
