"""Runs a gRPC service that streams both ways. Given an address and a token, runs its client."""

import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc


def shout(words, context):
    yield from (word.upper() for word in words)
    context.abort(grpc.StatusCode.OUT_OF_RANGE, "hoarse")


def serve():
    server = grpc.server(ThreadPoolExecutor(4))
    methods = {"Shout": grpc.stream_stream_rpc_method_handler(shout)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Voice", methods)])
    server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
    server.start()
    server.wait_for_termination()


def call(address, token):
    words, later = queue.Queue(), [None, b"two"]
    words.put(b"one")
    method = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]).stream_stream("/Voice/Shout")
    try:
        for answer in method(
            iter(words.get, None), metadata=[("allot-workload", "default/voice"), ("authorization", token)]
        ):
            print(answer.decode())
            words.put(later.pop())
    except grpc.RpcError as error:
        print(error.code().name)
        words.put(None)


if sys.argv[1:]:
    call(*sys.argv[1:])
else:
    serve()
