"""Serves a language model: POST a prompt, and the answer streams back a word at a time."""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

torch.set_num_threads(1)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
one_at_a_time = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        prompt = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Version", os.environ["VERSION"])
        self.end_headers()
        streamer = TextStreamer(tokenizer, skip_prompt=True)
        streamer.on_finalized_text = lambda text, **_: text and self.send_chunk(text.encode())
        with one_at_a_time:
            model.generate(
                **tokenizer(prompt, return_tensors="pt"), max_new_tokens=6, do_sample=False, streamer=streamer
            )
        self.send_chunk(b"")

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
