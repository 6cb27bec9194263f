"""Calls the Go library through include/gradwire.h, for the store and for every framework's adapter.

The C extension in python/extension makes every call. It borrows plain arrays by itself, and the modules here prepare
all others. Memory that a request borrows stays alive until the request has completed, however its caller leaves. Every
wait returns to Python often enough for Ctrl-C. Nothing here imports a framework: it uses torch or MXNet only once the
caller has.
"""
