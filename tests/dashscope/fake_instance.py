"""Stands in for the program that hosts a processor class, so that pools can be tested without the SDK.

It does what a request's ground truth says, and scores it with its own pid.
"""

import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

kind, classpath, port, _ = sys.argv[1:]
if classpath.endswith("Broken"):
    sys.exit(f"cannot import {classpath} with {os.environ['JUDGE_API_KEY']}")
lock, holding = threading.Lock(), []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"status": "healthy"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with lock:
            holding.append(self)
            held = len(holding)
        Path(f"{os.getpid()}.pid").touch()
        if body["ground_truth"] == "crash":
            while Path("company").exists() and len(holding) < int(Path("company").read_text()):
                time.sleep(0.02)
            Path("company").unlink(missing_ok=True)
            print("out of luck", flush=True)
            os._exit(3)
        while body["ground_truth"] == "hang" or (
            body["ground_truth"] == "wait for a second instance" and len(list(Path().glob("*.pid"))) < 2
        ):
            time.sleep(0.02)
        if body["ground_truth"] == "keep company":
            time.sleep(60 if Path("company").exists() else 0.05)
        with lock:
            holding.remove(self)
        messages = [{"role": "assistant", "content": os.environ.get("WORD", "")}]
        self.reply(
            {
                "status": "success",
                "reward": {"reward_score": os.getpid(), "reward_metrics": {"held": held}},
                "agent_output": {
                    "messages": messages,
                    "reward_score": os.getpid(),
                    "rollout_metrics": {"held": held},
                },
            }
        )

    def reply(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
